/* A strided memory copy, split over a team of threads. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "_hostcopy_system.h"

enum { MAX_AXES = 64, MAX_THREADS = 64, PARTS_EACH = 4, LEAST_PART = 16 << 10 };
enum { BLOCK = 512, BLOCKS_AHEAD = 4 };

typedef struct {
    char *target;
    const char *source;
    int64_t run, total, part;
    int axes, bypass_cache;
    struct { long long count, target_step, source_step; } axis[MAX_AXES];
} Job;

/* Copying */

#ifdef X86
/* Stores that skip the cache save reading each line of the target before it is overwritten. */
WITH_AVX2 static void stream_run(char *to, const char *from, size_t n) {
    size_t head = (0 - (uintptr_t)to) & 63;
    memcpy(to, from, head);
    for (to += head, from += head, n -= head; n >= 64; to += 64, from += 64, n -= 64) {
        _mm_prefetch(from + 1024, _MM_HINT_T1);
        __m256i low = _mm256_loadu_si256((const __m256i *)from);
        __m256i high = _mm256_loadu_si256((const __m256i *)(from + 32));
        _mm256_stream_si256((__m256i *)to, low);
        _mm256_stream_si256((__m256i *)(to + 32), high);
    }
    memcpy(to, from, n);
}
#endif

static void copy_run(const Job *job, char *to, const char *from, size_t n) {
#ifdef X86
    if (job->bypass_cache && n >= 512) {
        stream_run(to, from, n);
        return;
    }
#endif
    memcpy(to, from, n);
}

/* Hardware prefetchers stop at each page, and run too little ahead to fill a server's memory bus. */
static void prefetch_runs(const char *at, int64_t step, int64_t n) {
    int64_t reach = step < 0 ? -step : step, skip = reach && reach < 64 ? 64 / reach : 1;
    for (int64_t k = 0; reach && k < n; k += skip) PREFETCH_AHEAD(at + k * step);
}

/* A size known when compiling makes each small run one load and one store. */
#define SMALL_RUNS(size)                                                                           \
    case size:                                                                                     \
        UNROLLED for (int64_t k = 0; k < n; k++)                                                   \
            memcpy(to + k * to_step, from + k * from_step, size);                                  \
        break;

static void copy_small_runs(char *to, int64_t to_step, const char *from, int64_t from_step,
                            int64_t run, int64_t n) {
    switch (run) {
        SMALL_RUNS(1) SMALL_RUNS(2) SMALL_RUNS(4) SMALL_RUNS(8) SMALL_RUNS(16)
    default:
        for (int64_t k = 0; k < n; k++) memcpy(to + k * to_step, from + k * from_step, run);
    }
}

static void copy_runs(const Job *job, char *to, const char *from, int64_t n) {
    int64_t to_step = job->axis[job->axes - 1].target_step;
    int64_t from_step = job->axis[job->axes - 1].source_step;
    int64_t run = job->run;
    if (run > 64) {
        for (; n--; to += to_step, from += from_step) copy_run(job, to, from, run);
        return;
    }
    ALIGNED(64) char packed[BLOCK];
    int packs = job->bypass_cache && to_step == run;
    while (n) {
        /* A block that is packed ends on a cache line, so that whole lines skip the cache. */
        int64_t some = Py_MIN(n, (BLOCK - (packs ? (int64_t)((uintptr_t)to & 63) : 0)) / run);
        int64_t ahead = BLOCKS_AHEAD * (BLOCK / run), next = Py_MIN(some, n - ahead);
        prefetch_runs(from + ahead * from_step, from_step, next);
        if (packs) {
            copy_small_runs(packed, run, from, from_step, run, some);
            copy_run(job, to, packed, some * run);
        } else {
            prefetch_runs(to + ahead * to_step, to_step, next);
            copy_small_runs(to, to_step, from, from_step, run, some);
        }
        n -= some, to += some * to_step, from += some * from_step;
    }
}

/* Copy the bytes from `at` to `end`, numbered as if the runs lay end to end. */
static void copy_range(const Job *job, int64_t at, int64_t end) {
    while (at < end) {
        int64_t index = at / job->run, within = at % job->run, in_row = 0;
        char *to = job->target + within;
        const char *from = job->source + within;
        for (int axis = job->axes - 1; axis >= 0; axis--) {
            int64_t count = job->axis[axis].count, digit = index % count;
            if (axis == job->axes - 1) in_row = count - digit;
            to += digit * job->axis[axis].target_step;
            from += digit * job->axis[axis].source_step;
            index /= count;
        }
        int64_t runs = within ? 0 : Py_MIN(in_row, (end - at) / job->run);
        int64_t bytes = runs ? runs * job->run : Py_MIN(job->run - within, end - at);
        if (runs)
            copy_runs(job, to, from, runs);
        else
            copy_run(job, to, from, bytes);
        at += bytes;
    }
#ifdef X86
    if (job->bypass_cache) _mm_sfence();
#endif
}

/* The team. Each thread has parts of its own, so that it meets the same cache lines next time;
 * the caller takes whatever is still open, so a sleeping or descheduled thread delays nobody.
 * A cache line takes 0.1 us or more to pass between cores, so none is written by all in turn. */

enum { DONE, OPEN, TAKEN };

static struct {
    Lock busy; /* held for a whole job; guards `job` and `started` */
    Lock bed;  /* guards going to sleep */
    int started;
    ALIGNED(64) Job job;
    ALIGNED(64) Atomic round;
    Atomic threads, parts, spin;
    ALIGNED(64) Atomic asleep[MAX_THREADS];
    Condition wake[MAX_THREADS];
    struct { ALIGNED(128) Atomic state; } part[MAX_THREADS * PARTS_EACH];
} team;

static void reset_team(void) {
    memset(&team, 0, sizeof team);
    lock_init(&team.busy);
    lock_init(&team.bed);
    for (int thread = 0; thread < MAX_THREADS; thread++) condition_init(&team.wake[thread]);
}

/* `team.job` is read only after winning a part, which keeps the job from being replaced. */
static void try_part(int part) {
    if (!replace(&team.part[part].state, OPEN, TAKEN)) return;
    const Job *job = &team.job;
    copy_range(job, part * job->part, Py_MIN((part + 1) * job->part, job->total));
    store_release(&team.part[part].state, DONE);
}

static void try_anothers_part(int part) {
    if (load(&team.part[part].state) == OPEN) try_part(part);
}

/* The team is reading this line, so a store that changes nothing would still cost. */
static void announce(Atomic *setting, int value) {
    if (load(setting) != value) store_relaxed(setting, value);
}

static ThreadResult THREAD_CALL serve(void *argument) {
    int me = (int)(intptr_t)argument;
    int64_t bedtime = 0;
    for (int seen = 0;;) {
        for (int turn = 1; load(&team.round) == seen; turn++) {
            relax();
            if (turn % 512 == 0) yield_core(); /* in case it was woken on a teammate's core */
            if (turn % 32 || microseconds() < bedtime) continue;
            lock_acquire(&team.bed);
            store(&team.asleep[me], 1);
            while (load(&team.round) == seen) condition_wait(&team.wake[me], &team.bed);
            store(&team.asleep[me], 0);
            lock_release(&team.bed);
        }
        seen = load(&team.round);
        int threads = load(&team.threads), parts = load(&team.parts);
        if (me >= threads) continue;
        PREFETCH(&team.job);
        for (int part = me; part < parts; part += threads) try_part(part);
        if (parts > threads)
            for (int step = 1; step < threads; step++)
                try_anothers_part(parts - 1 - (me + step) % threads);
        bedtime = microseconds() + load(&team.spin);
    }
    return 0;
}

static void run_job(Job *job, int threads, int spin) {
    /* Threads that do not spin must be woken for each copy, which only a larger part repays. */
    int64_t parts = job->total / (spin ? LEAST_PART : 8 * LEAST_PART);
    if (threads < 2 || parts < 4 || !lock_try(&team.busy)) {
        copy_range(job, 0, job->total);
        return;
    }
    threads = (int)Py_MIN(parts, threads);
    while (team.started + 1 < threads && start_thread(serve, (void *)(intptr_t)(team.started + 1)))
        team.started++;
    parts = parts >= 8 * PARTS_EACH * threads ? PARTS_EACH * threads : threads;
    job->part = ((job->total + parts - 1) / parts + 63) & ~63LL;
    memcpy(&team.job, job, offsetof(Job, axis) + job->axes * sizeof *job->axis);
    for (int part = 0; part < parts; part++) store_release(&team.part[part].state, OPEN);
    announce(&team.threads, threads);
    announce(&team.parts, (int)parts);
    announce(&team.spin, spin);
    increment(&team.round);
    for (int thread = 1; thread < threads; thread++) {
        if (!load(&team.asleep[thread])) continue;
        lock_acquire(&team.bed);
        lock_release(&team.bed);
        condition_signal(&team.wake[thread]);
    }
    for (int part = 0; part < parts; part += threads) try_part(part);
    for (int part = (int)parts - 1; part > 0; part--) try_anothers_part(part);
    for (int turn = 1;; turn++) {
        int unfinished = 0; /* with no branch between them, the loads overlap */
        for (int part = 0; part < parts; part++) unfinished |= load(&team.part[part].state);
        if (!unfinished) break;
        relax();
        if (turn % 512 == 0) yield_core();
    }
    lock_release(&team.busy);
}

/* Python */

static PyObject *copy(PyObject *module, PyObject *const *arguments, Py_ssize_t given) {
    if (given != 7 || !PyTuple_Check(arguments[3]))
        return PyErr_Format(PyExc_TypeError, "copy takes 7 arguments, with the axes as a tuple");
    PyObject *axes = arguments[3];
    if (PyTuple_GET_SIZE(axes) > MAX_AXES) return PyErr_Format(PyExc_ValueError, "too many axes");
    long long number[7];
    for (int k = 0; k < 7; k++)
        if (k != 3 && (number[k] = PyLong_AsLongLong(arguments[k])) == -1 && PyErr_Occurred())
            return NULL;
    Job job;
    job.target = (char *)(uintptr_t)number[0];
    job.source = (const char *)(uintptr_t)number[1];
    job.total = job.run = number[2];
    job.bypass_cache = number[5] != 0;
    job.axes = (int)PyTuple_GET_SIZE(axes);
    for (int axis = 0; axis < job.axes; axis++) {
        long long count, target_step, source_step;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(axes, axis), "LLL", &count, &target_step, &source_step))
            return NULL;
        job.total *= job.axis[axis].count = count;
        job.axis[axis].target_step = target_step;
        job.axis[axis].source_step = source_step;
    }
#ifdef X86
    job.bypass_cache = job.bypass_cache && has_avx2();
#endif
    Py_BEGIN_ALLOW_THREADS
    run_job(&job, (int)Py_MIN(number[4], MAX_THREADS), (int)number[6]);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *address(PyObject *module, PyObject *array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_STRIDES)) return NULL;
    PyObject *result = PyLong_FromVoidPtr(view.buf);
    PyBuffer_Release(&view);
    return result;
}

static PyMethodDef methods[] = {
    {"copy", (PyCFunction)(void (*)(void))copy, METH_FASTCALL,
     "Copy runs of bytes along (count, target step, source step) axes."},
    {"address", address, METH_O, "The address of an array's first element."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_hostcopy", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__hostcopy(void) {
    reset_team();
    call_after_fork(reset_team);
    return PyModule_Create(&definition);
}
