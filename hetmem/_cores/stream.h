/* Streams of tasks for the team.
 *
 * A bounded task that was brief last time starts on the calling thread, if its stream is idle. Any
 * other goes to the stream's own thread, as does the rest of one that turns out to be long. */

typedef void (*Work)(const void *data, int64_t first, int64_t last, void *scratch);

/* All are nanoseconds. */
enum {
    BRIEF = 2000000,     /* the longest task that is started on the calling thread */
    OVERDUE = 4 * BRIEF, /* when the calling thread hands on the rest */
    KEEPS_GIL = 5000,    /* a shorter task is not worth giving up the GIL for */
    LEAST_SHARE = 4000,  /* the least work that repays one more thread */
    PIECE = 16000,       /* how much work a thread takes at once, at least */
    SPIN = 300000,       /* how long a thread looks out for more work before it sleeps */
};
enum { MOST_PIECES = 64 };

/* A thread works through its own share of the units, and then helps with the others'. */
typedef struct {
    Counter next;
    int64_t end;
    char apart[112];
} Share;

/* A task; or, with `after`, a wait until `count` commands of that stream have ended. */
typedef struct Command {
    Work work;
    const void *data;
    int64_t count, scratch_each;
    char *scratch;
    Counter *picoseconds; /* what a unit took one thread last time, or 0 */
    int bounded;          /* whether it is sure to end, and so may hold up the calling thread */
    struct Stream *after;
    PyObject *held[2];
    struct Command *next;
    int threads; /* 0 until the task has begun */
    int64_t piece, deadline;
    Counter spent;
    Share *shares;
} Command;

/* The queue is oldest, ... waiting, ... newest. Those before `waiting` have ended, and only need
 * their references dropped, which takes the GIL. */
typedef struct Stream {
    Lock lock; /* guards `waiting`, `closed`, each command's `next`, and changes of `ended` */
    Condition more, progress;
    Command *oldest, *waiting, *newest;
    int64_t given, dropped;
    Counter ended, offered; /* the second is `given`, for the stream's thread to watch */
    int threads, serving, closed, generation;
    Share shares[];
} Stream;

static int generation; /* changes at a fork, which no thread and no held lock survives */

/* For threads that feed a GPU meanwhile. One more busy thread than cores stalls another for
 * milliseconds, and the whole task waits for that one's piece. */
static Atomic cores_aside;

/* One task */

/* A piece is a power of two, so that vector loops are cut only where they would turn anyway. */
static void divide(Command *task, Stream *stream) {
    double expected = (double)counted(task->picoseconds) * 1e-3 * (double)task->count;
    int cores = Py_MAX(1, stream->threads - load(&cores_aside));
    double threads = (double)Py_MIN(cores, task->count), pieces = MOST_PIECES;
    if (expected) {
        threads = Py_MAX(1, Py_MIN(threads, expected / LEAST_SHARE));
        pieces = Py_MAX(2, Py_MIN(pieces, expected / threads / PIECE));
    }
    int n = task->threads = (int)threads;
    int64_t piece = 1, most = task->count / n / (int)pieces;
    while (2 * piece <= most) piece *= 2;
    int64_t total = (task->count + piece - 1) / piece;
    task->piece = piece, task->shares = stream->shares;
    for (int k = 0; k < n; k++) {
        set_count(&task->shares[k].next, (total / n * k + Py_MIN(k, total % n)) * piece);
        if (k) task->shares[k - 1].end = Py_MIN(counted(&task->shares[k].next), task->count);
    }
    task->shares[n - 1].end = task->count;
}

static int is_open(Share *share) { return counted(&share->next) < share->end; }

static int unfinished(Command *task) {
    for (int k = 0; k < task->threads; k++)
        if (is_open(&task->shares[k])) return 1;
    return 0;
}

static void work_until(Command *task, int me, int64_t deadline) {
    char *scratch = task->scratch_each ? task->scratch + me * task->scratch_each : NULL;
    int64_t began = nanoseconds(), now = began;
    for (int step = 0; step < task->threads; step++) {
        Share *share = &task->shares[(me + step) % task->threads];
        while (now < deadline && is_open(share)) {
            int64_t first = count_on(&share->next, task->piece);
            if (first >= share->end) break;
            task->work(task->data, first, Py_MIN(first + task->piece, share->end), scratch);
            now = nanoseconds();
        }
    }
    if (now != began) count_on(&task->spent, now - began);
}

static void work_part(void *task, int me) { work_until(task, me, ((Command *)task)->deadline); }

/* Says whether the task has ended. While another job has the team, this thread works alone. */
static int advance(Command *task, Stream *stream, int64_t deadline) {
    if (!task->threads) divide(task, stream);
    int n = task->threads;
    task->deadline = deadline;
    for (;;) {
        if (n == 1)
            work_until(task, 0, deadline);
        else if (!try_team(work_part, task, n, n, SPIN / 1000))
            work_until(task, 0, Py_MIN(deadline, nanoseconds() + PIECE));
        if (!unfinished(task)) break;
        if (nanoseconds() >= deadline) return 0;
    }
    double each = (double)counted(&task->spent) * 1e3 / (double)task->count;
    set_count(task->picoseconds, (int64_t)Py_MAX(1, Py_MIN(each, 1e18)));
    return 1;
}

/* The stream's thread */

static void await_ended(Stream *stream, int64_t number) {
    lock_acquire(&stream->lock);
    while (counted(&stream->ended) < number) condition_wait(&stream->progress, &stream->lock);
    lock_release(&stream->lock);
}

static void carry_out(Command *command, Stream *stream) {
    if (command->after)
        await_ended(command->after, command->count);
    else
        advance(command, stream, INT64_MAX);
}

/* Waking a thread takes longer than a small task does, and a loop will soon give another. */
static void look_out(Stream *stream, int64_t ended) {
    for (int64_t bedtime = nanoseconds() + SPIN; nanoseconds() < bedtime;)
        for (int turn = 0; turn < 32; turn++, relax())
            if (counted(&stream->offered) != ended) return;
}

static ThreadResult THREAD_CALL lead(void *argument) {
    Stream *stream = argument;
    lock_acquire(&stream->lock);
    while (stream->waiting || !stream->closed) {
        Command *command = stream->waiting;
        if (!command) {
            condition_wait(&stream->more, &stream->lock);
            continue;
        }
        lock_release(&stream->lock);
        carry_out(command, stream);
        int spare_core = command->threads < stream->threads && stream->threads > 1;
        lock_acquire(&stream->lock);
        stream->waiting = command->next;
        int64_t ended = count_on(&stream->ended, 1) + 1;
        condition_signal_all(&stream->progress);
        if (spare_core && !stream->waiting) {
            lock_release(&stream->lock);
            look_out(stream, ended);
            lock_acquire(&stream->lock);
        }
    }
    lock_release(&stream->lock);
    free(stream);
    return 0;
}

/* The caller's side. All of it is called with the GIL. */

static Stream *open_stream(int threads) {
    Stream *stream = calloc(1, sizeof *stream + threads * sizeof(Share));
    if (!stream) return NULL;
    lock_init(&stream->lock);
    condition_init(&stream->more);
    condition_init(&stream->progress);
    stream->threads = threads, stream->generation = generation;
    return stream;
}

/* Dropping a reference can run any Python code, so the queue is in order before each. */
static void drop_ended(Stream *stream) {
    while (stream->dropped < counted(&stream->ended)) {
        Command *command = stream->oldest;
        stream->dropped++;
        if (!(stream->oldest = command->next)) stream->newest = NULL;
        Py_XDECREF(command->held[0]);
        Py_XDECREF(command->held[1]);
        free(command);
    }
}

/* Commands that have not ended still run, and what they hold is never released. */
static void close_stream(Stream *stream) {
    if (stream->generation != generation) return;
    drop_ended(stream);
    if (!stream->serving) {
        free(stream);
        return;
    }
    lock_acquire(&stream->lock);
    stream->closed = 1;
    condition_signal(&stream->more);
    lock_release(&stream->lock);
}

/* Gives 0; or, for lack of memory, -1 with nothing run. */
static int give(Stream *stream, const Command *given) {
    drop_ended(stream);
    Command *command = malloc(sizeof *command);
    if (!command) return -1;
    *command = *given;
    int ended = 0;
    if (command->bounded && counted(&stream->ended) == stream->given) {
        double expected = (double)counted(command->picoseconds) * 1e-3 * (double)command->count;
        if (expected && expected < (double)BRIEF * (double)Py_MIN(stream->threads, command->count)) {
            int quick = expected < KEEPS_GIL;
            ended = quick && advance(command, stream, nanoseconds() + 16 * KEEPS_GIL);
            if (!ended) {
                Py_BEGIN_ALLOW_THREADS
                ended = advance(command, stream, nanoseconds() + OVERDUE);
                Py_END_ALLOW_THREADS
            }
        }
    }
    if (!ended && !stream->serving && !(stream->serving = start_thread(lead, stream))) {
        Py_BEGIN_ALLOW_THREADS
        carry_out(command, stream);
        Py_END_ALLOW_THREADS
        ended = 1;
    }
    if (ended) {
        free(command);
        return 0;
    }
    Py_XINCREF(command->held[0]);
    Py_XINCREF(command->held[1]);
    lock_acquire(&stream->lock);
    *(stream->newest ? &stream->newest->next : &stream->oldest) = command;
    stream->newest = command, stream->given++;
    if (!stream->waiting) stream->waiting = command;
    lock_release(&stream->lock);
    set_count(&stream->offered, stream->given);
    condition_signal(&stream->more);
    return 0;
}
