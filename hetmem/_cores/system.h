/* What the team needs from the compiler and the system, on POSIX and on Windows. */

#include <stdint.h>

/* The compiler */

/* In MSVC's mode, older versions of clang hide AVX2 from a file that is not wholly built for it. */
#if (defined(__x86_64__) && defined(__GNUC__)) ||                                                  \
    (defined(_M_X64) && !defined(_M_ARM64EC) && !defined(__clang__))
#include <immintrin.h>
#define X86 1
#endif

#if defined(__GNUC__) || defined(__clang__)
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define WITH_AVX2 __attribute__((target("avx2")))
#define UNROLLED _Pragma("GCC unroll 8")
#define PREFETCH_AHEAD(at) __builtin_prefetch(at, 0, 2)
#else
#define ALIGNED(bytes) __declspec(align(bytes))
#define WITH_AVX2
#define UNROLLED
#define PREFETCH_AHEAD(at) PreFetchCacheLine(PF_TEMPORAL_LEVEL_2, (const char *)(at))
#endif

/* The system. Operations on an `Atomic` are sequentially consistent, unless their name says less. */

enum { STACK_BYTES = 8 << 20 };

#ifdef _WIN32

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <process.h>

/* MSVC has C11's atomics only behind an experimental flag. */
typedef volatile LONG Atomic;
typedef volatile LONG64 Counter;
typedef SRWLOCK Lock;
typedef CONDITION_VARIABLE Condition;

static inline int load(Atomic *atomic) {
#ifdef _MSC_VER
    return ReadAcquire(atomic); /* Every store below is a full barrier, so this is enough. */
#else
    return __atomic_load_n(atomic, __ATOMIC_SEQ_CST);
#endif
}
static inline void store(Atomic *atomic, int value) { InterlockedExchange(atomic, value); }
static inline void store_release(Atomic *atomic, int value) { store(atomic, value); }
static inline void store_relaxed(Atomic *atomic, int value) { store(atomic, value); }
static inline void increment(Atomic *atomic) { InterlockedIncrement(atomic); }
static inline int replace(Atomic *atomic, int old, int value) {
    return InterlockedCompareExchange(atomic, value, old) == old;
}

static inline int64_t counted(Counter *counter) { return InterlockedOr64(counter, 0); }
static inline void set_count(Counter *counter, int64_t n) { InterlockedExchange64(counter, n); }
static inline int64_t count_on(Counter *counter, int64_t n) {
    return InterlockedExchangeAdd64(counter, n);
}

static inline void lock_init(Lock *lock) { InitializeSRWLock(lock); }
static inline void lock_acquire(Lock *lock) { AcquireSRWLockExclusive(lock); }
static inline int lock_try(Lock *lock) { return TryAcquireSRWLockExclusive(lock); }
static inline void lock_release(Lock *lock) { ReleaseSRWLockExclusive(lock); }
static inline void condition_init(Condition *condition) { InitializeConditionVariable(condition); }
static inline void condition_signal(Condition *condition) { WakeConditionVariable(condition); }
static inline void condition_signal_all(Condition *condition) { WakeAllConditionVariable(condition); }
static inline void condition_wait(Condition *condition, Lock *lock) {
    SleepConditionVariableSRW(condition, lock, INFINITE, 0);
}

static inline void relax(void) { YieldProcessor(); }
static inline void yield_core(void) { SwitchToThread(); }
static inline void nap(void) { Sleep(1); }

static inline int64_t nanoseconds(void) {
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    return (int64_t)((double)now.QuadPart * 1e9 / (double)rate.QuadPart);
}

typedef unsigned ThreadResult;
#define THREAD_CALL __stdcall

static inline int start_thread(ThreadResult(THREAD_CALL *function)(void *), void *argument) {
    uintptr_t thread = _beginthreadex(NULL, STACK_BYTES, function, argument,
                                      STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (thread) CloseHandle((HANDLE)thread);
    return thread != 0;
}

static inline void call_after_fork(void (*function)(void)) { (void)function; }

#ifdef X86
/* Older SDKs lack the name of feature 40, PF_AVX2_INSTRUCTIONS_AVAILABLE. */
static inline int has_avx2(void) { return IsProcessorFeaturePresent(40); }
#endif

#else

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

typedef atomic_int Atomic;
typedef _Atomic int64_t Counter;
typedef pthread_mutex_t Lock;
typedef pthread_cond_t Condition;

static inline int load(Atomic *atomic) { return atomic_load(atomic); }
static inline void store(Atomic *atomic, int value) { atomic_store(atomic, value); }
static inline void store_release(Atomic *atomic, int value) {
    atomic_store_explicit(atomic, value, memory_order_release);
}
static inline void store_relaxed(Atomic *atomic, int value) {
    atomic_store_explicit(atomic, value, memory_order_relaxed);
}
static inline void increment(Atomic *atomic) { atomic_fetch_add(atomic, 1); }
static inline int replace(Atomic *atomic, int old, int value) {
    return atomic_compare_exchange_strong(atomic, &old, value);
}

static inline int64_t counted(Counter *counter) { return atomic_load(counter); }
static inline void set_count(Counter *counter, int64_t n) {
    atomic_store_explicit(counter, n, memory_order_release);
}
static inline int64_t count_on(Counter *counter, int64_t n) { return atomic_fetch_add(counter, n); }

static inline void lock_init(Lock *lock) { pthread_mutex_init(lock, NULL); }
static inline void lock_acquire(Lock *lock) { pthread_mutex_lock(lock); }
static inline int lock_try(Lock *lock) { return !pthread_mutex_trylock(lock); }
static inline void lock_release(Lock *lock) { pthread_mutex_unlock(lock); }
static inline void condition_init(Condition *condition) { pthread_cond_init(condition, NULL); }
static inline void condition_signal(Condition *condition) { pthread_cond_signal(condition); }
static inline void condition_signal_all(Condition *condition) { pthread_cond_broadcast(condition); }
static inline void condition_wait(Condition *condition, Lock *lock) {
    pthread_cond_wait(condition, lock);
}

static inline void relax(void) {
#ifdef X86
    _mm_pause();
#endif
}
static inline void yield_core(void) { sched_yield(); }
static inline void nap(void) { nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL); }

static inline int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

typedef void *ThreadResult;
#define THREAD_CALL

static inline int start_thread(ThreadResult (*function)(void *), void *argument) {
    sigset_t all, before; /* signals belong to the interpreter's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    pthread_attr_t attributes; /* the default stack is small on macOS, and with musl */
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int started = !pthread_create(&thread, &attributes, function, argument);
    pthread_attr_destroy(&attributes);
    if (started) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

static inline void call_after_fork(void (*function)(void)) { pthread_atfork(NULL, NULL, function); }

#ifdef X86
static inline int has_avx2(void) { return __builtin_cpu_supports("avx2"); }
#endif

#endif

static inline int64_t microseconds(void) { return nanoseconds() / 1000; }
