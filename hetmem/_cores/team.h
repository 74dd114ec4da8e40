/* The one team of threads, which host copies and host kernels take in turn.
 *
 * Each thread has parts of its own, so that it meets the same cache lines next time;
 * the caller takes whatever is still open, so a sleeping or descheduled thread delays nobody.
 * A cache line takes 0.1 us or more to pass between cores, so none is written by all in turn. */

enum { MAX_THREADS = 256, PARTS_EACH = 4, PATIENCE = 2000 /* us */ };
enum { DONE, OPEN, TAKEN };

typedef void (*Part)(void *job, int part);

static struct {
    Lock busy; /* held for a whole job; guards `job`, `run` and `started` */
    Lock bed;  /* guards going to sleep */
    int started;
    ALIGNED(64) Atomic round;
    Part run;
    void *job;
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
    team.run(team.job, part);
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
        for (int part = me; part < parts; part += threads) try_part(part);
        if (parts > threads)
            for (int step = 1; step < threads; step++)
                try_anothers_part(parts - 1 - (me + step) % threads);
        bedtime = microseconds() + load(&team.spin);
    }
    return 0;
}

/* Run all parts, on the caller and `threads - 1` others. If the team is busy, run none and give 0. */
static int try_team(Part run, void *job, int parts, int threads, int spin) {
    if (!lock_try(&team.busy)) return 0;
    while (team.started + 1 < threads && start_thread(serve, (void *)(intptr_t)(team.started + 1)))
        team.started++;
    team.run = run, team.job = job;
    for (int part = 0; part < parts; part++) store_release(&team.part[part].state, OPEN);
    announce(&team.threads, threads);
    announce(&team.parts, parts);
    announce(&team.spin, spin);
    increment(&team.round);
    for (int thread = 1; thread < threads; thread++) {
        if (!load(&team.asleep[thread])) continue;
        lock_acquire(&team.bed);
        lock_release(&team.bed);
        condition_signal(&team.wake[thread]);
    }
    for (int part = 0; part < parts; part += threads) try_part(part);
    for (int part = parts - 1; part > 0; part--) try_anothers_part(part);
    int64_t bedtime = 0;
    for (unsigned turn = 1;; turn++) {
        int unfinished = 0; /* with no branch between them, the loads overlap */
        for (int part = 0; part < parts; part++) unfinished |= load(&team.part[part].state);
        if (!unfinished) break;
        relax();
        if (turn % 512) continue;
        /* One work-item may go on for minutes. */
        if (!bedtime) bedtime = microseconds() + PATIENCE;
        if (microseconds() < bedtime)
            yield_core();
        else
            nap(), turn--;
    }
    lock_release(&team.busy);
    return 1;
}
