/* What goes round a kernel's source to make it a task: a function of a range of its work-items.
 *
 * Items are numbered group by group. Without barriers they are loops. With them each item of a
 * group is a fiber, and a barrier passes the turn to the next one. */

typedef unsigned long long mc_size;
typedef struct { mc_size global[3], group[3], local[3]; } mc_where;
typedef struct { mc_size groups[3], size[3], unit, places[MC_PLACES]; } mc_launch;

#if MC_BARRIERS

typedef struct mc_fiber {
    void *pc, *sp, *fp;
    struct mc_fiber *next, *previous;
    mc_where at;
} mc_fiber;

static _Thread_local struct {
    mc_fiber *running, caller;
    const mc_launch *launch;
    char *scratch;
} mc_thread;

/* Every register is named as lost, so the compiler saves just those that are in use. */
static inline __attribute__((always_inline)) void mc_switch(mc_fiber *from, mc_fiber *to) {
#ifdef __x86_64__
    __asm__ volatile(
        "leaq 1f(%%rip), %%rax; movq %%rax, (%0); movq %%rsp, 8(%0); movq %%rbp, 16(%0)\n"
        "movq 8(%1), %%rsp; movq 16(%1), %%rbp; notrack jmpq *(%1)\n1:"
        : "+S"(from), "+D"(to)
        :
        : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
          "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10",
          "xmm11", "xmm12", "xmm13", "xmm14", "xmm15",
#ifdef __AVX512F__
          "xmm16", "xmm17", "xmm18", "xmm19", "xmm20", "xmm21", "xmm22", "xmm23", "xmm24", "xmm25",
          "xmm26", "xmm27", "xmm28", "xmm29", "xmm30", "xmm31", "k0", "k1", "k2", "k3", "k4", "k5",
          "k6", "k7",
#endif
#ifdef __APX_F__
          "r16", "r17", "r18", "r19", "r20", "r21", "r22", "r23", "r24", "r25", "r26", "r27", "r28",
          "r29", "r30", "r31",
#endif
          "cc", "memory");
#else
    register mc_fiber *x0 __asm__("x0") = from, *x1 __asm__("x1") = to;
    __asm__ volatile(
        "adr x2, 1f\nmov x3, sp\nstp x2, x3, [%0]\nstr x29, [%0, 16]\n"
        "ldp x16, x3, [%1]\nldr x29, [%1, 16]\nmov sp, x3\nbr x16\n1:"
        : "+r"(x0), "+r"(x1)
        :
        : "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15",
          "x16", "x17", "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28", "x30",
#ifdef __linux__
          "x18",
#endif
          "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12", "v13",
          "v14", "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26",
          "v27", "v28", "v29", "v30", "v31",
#ifdef __ARM_FEATURE_SVE
          "p0", "p1", "p2", "p3", "p4", "p5", "p6", "p7", "p8", "p9", "p10", "p11", "p12", "p13",
          "p14", "p15",
#endif
          "cc", "memory");
#endif
}

/* It never changes for the fiber that asks, so the compiler may keep what it gives. */
static __attribute__((noinline, const)) mc_fiber *mc_self(void) { return mc_thread.running; }

static inline __attribute__((always_inline)) void mc_barrier(void) {
    mc_fiber *me = mc_self();
    mc_switch(me, mc_thread.running = me->next);
}

#define MC_AT mc_self()->at
#define MC_WHERE
#else
#define MC_AT mc_at
#define MC_WHERE const mc_where mc_at, const long long mc_run_length,
#endif

#define MC_KERNEL static inline __attribute__((always_inline)) void

/* Of a multiple of 16 ints. A compiler's own sum across a vector takes several times as long. */
static inline __attribute__((always_inline)) int mc_count_zeros(const int *at, int length) {
    int count = 0;
#if defined(__AVX512F__)
    typedef int mc_ints __attribute__((vector_size(64), aligned(4)));
    for (int k = 0; k < length; k += 16)
        count += __builtin_popcount(
            __builtin_ia32_cmpd512_mask(*(const mc_ints *)(at + k), (mc_ints){0}, 0, 0xffff));
#elif defined(__AVX2__)
    typedef int mc_ints __attribute__((vector_size(32), aligned(4)));
    typedef float mc_floats __attribute__((vector_size(32)));
    for (int k = 0; k < length; k += 8)
        count += __builtin_popcount(
            __builtin_ia32_movmskps256((mc_floats)(*(const mc_ints *)(at + k) == 0)));
#else
    for (int k = 0; k < length; k++) count += !at[k];
#endif
    return count;
}

MC_SOURCE

static inline void mc_find(const mc_size *counts, mc_size number, mc_size *place) {
    place[0] = number % counts[0], number /= counts[0];
    place[1] = number % counts[1], place[2] = number / counts[1];
}

/* Move on to the next place, from this axis up. Gives 0 on coming round to the first. */
static inline int mc_step(const mc_size *counts, int axis, mc_size *place) {
    if (axis == 0 && ++place[0] < counts[0]) return 1;
    place[0] = 0;
    if (++place[1] < counts[1]) return 1;
    place[1] = 0;
    if (++place[2] < counts[2]) return 1;
    return place[2] = 0;
}

static inline void mc_locate(const mc_size *size, mc_where *at) {
    at->global[0] = at->group[0] * size[0] + at->local[0];
    at->global[1] = at->group[1] * size[1] + at->local[1];
    at->global[2] = at->group[2] * size[2] + at->local[2];
}

#if MC_BARRIERS

static __attribute__((noinline)) void mc_live(void) {
    mc_fiber *me = mc_self();
    const mc_launch *launch = mc_thread.launch;
    char *scratch = mc_thread.scratch;
#define values (*(const hm_values *)(launch + 1))
    mc_item(MC_ARGUMENTS);
    me->previous->next = me->next, me->next->previous = me->previous;
    mc_switch(me, mc_thread.running = me->next == me ? &mc_thread.caller : me->next);
    __builtin_unreachable();
}

static inline void mc_items(const mc_launch *launch, mc_size first, mc_size last, char *scratch) {
    const mc_size *size = launch->size, items = size[0] * size[1] * size[2];
#define MC_FIBER(k) ((mc_fiber *)(scratch + ((k) + 1) * MC_FIBER_BYTES - 128))
    mc_where at = {0};
    mc_find(launch->groups, first / items, at.group);
    mc_thread.launch = launch, mc_thread.scratch = scratch;
    for (; first < last; first += items, mc_step(launch->groups, 0, at.group)) {
        for (mc_size k = 0; k < items; k++, mc_step(size, 0, at.local)) {
            mc_fiber *fiber = MC_FIBER(k);
            mc_locate(size, &at);
            fiber->at = at, fiber->pc = mc_live, fiber->fp = 0;
            /* As after a call: x86 has pushed an address, and Windows leaves 32 bytes above it. */
#ifdef __x86_64__
            fiber->sp = (char *)fiber - 40;
#else
            fiber->sp = fiber;
#endif
            fiber->next = MC_FIBER(k + 1 < items ? k + 1 : 0);
            fiber->previous = MC_FIBER((k ? k : items) - 1);
        }
        mc_switch(&mc_thread.caller, mc_thread.running = MC_FIBER(0));
    }
}

#else

static inline void mc_items(const mc_launch *launch, mc_size first, mc_size last, char *scratch) {
    const mc_launch own = *launch;
    const hm_values values = *(const hm_values *)(launch + 1);
    const mc_size *size = own.size, items = size[0] * size[1] * size[2];
    mc_where at;
    launch = &own;
    mc_find(own.groups, first / items, at.group);
    mc_find(size, first % items, at.local);
    while (first < last) {
        mc_locate(size, &at);
        mc_size run = size[0] - at.local[0];
        run = run < last - first ? run : last - first;
#if MC_ROWS
        mc_item(at, run, MC_ARGUMENTS);
#else
        for (mc_size k = 0; k < run; k++, at.local[0]++, at.global[0]++)
            mc_item(at, 1, MC_ARGUMENTS);
#endif
        first += run;
        if (!mc_step(size, 1, at.local)) mc_step(own.groups, 0, at.group);
    }
}

#endif

#ifdef _WIN32
__declspec(dllexport)
#endif
__attribute__((visibility("default")))
void mc_run(const mc_launch *launch, long long first, long long last, char *scratch) {
    mc_items(launch, first * launch->unit, last * launch->unit, scratch);
}
