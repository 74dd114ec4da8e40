/* A strided memory copy, split over the team. */

enum { MAX_AXES = 64, LEAST_PART = 16 << 10, BLOCK = 512, BLOCKS_AHEAD = 4 };

typedef struct {
    char *target;
    const char *source;
    int64_t run, total, part;
    int axes, bypass_cache;
    struct { long long count, target_step, source_step; } axis[MAX_AXES];
} Copy;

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

static void copy_run(const Copy *job, char *to, const char *from, size_t n) {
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

static void copy_runs(const Copy *job, char *to, const char *from, int64_t n) {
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
static void copy_range(const Copy *job, int64_t at, int64_t end) {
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

static void copy_part(void *argument, int part) {
    const Copy *job = argument;
    copy_range(job, part * job->part, Py_MIN((part + 1) * job->part, job->total));
}

static void run_copy(Copy *job, int threads, int spin) {
    /* Threads that do not spin must be woken for each copy, which only a larger part repays. */
    int64_t parts = job->total / (spin ? LEAST_PART : 8 * LEAST_PART);
    if (threads >= 2 && parts >= 4) {
        threads = (int)Py_MIN(parts, threads);
        parts = parts >= 8 * PARTS_EACH * threads ? PARTS_EACH * threads : threads;
        job->part = ((job->total + parts - 1) / parts + 63) & ~63LL;
        if (try_team(copy_part, job, (int)parts, threads, spin)) return;
    }
    copy_range(job, 0, job->total);
}

/* A copy as a stream's task, whose units are bytes. */
static void copy_rows(const void *data, int64_t first, int64_t last, void *scratch) {
    struct { int64_t target, source, width, rows, target_pitch, source_pitch; } given;
    memcpy(&given, data, sizeof given);
    Copy job;
    job.target = (char *)(uintptr_t)given.target;
    job.source = (const char *)(uintptr_t)given.source;
    job.run = given.width, job.axes = 1, job.bypass_cache = 0;
    job.axis[0].count = given.rows;
    job.axis[0].target_step = given.target_pitch;
    job.axis[0].source_step = given.source_pitch;
    copy_range(&job, first, last);
}
