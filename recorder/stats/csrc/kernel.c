/* Chooses the instruction set, and shares a tensor's chunks among threads. */
#include <stdatomic.h>
#include <stdlib.h>

#include "internal.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <xmmintrin.h>
#else
#include <fenv.h>
#endif

/* A thread must have enough to read to pay for starting it. */
enum { ELEMENTS_PER_THREAD = 1 << 20, MOST_THREADS = 64, STACK_SCRATCH_BYTES = 4096 };

pattern_tables stats_patterns;
static chunk_function *chunk_totals = stats_chunk_portable;

/* The caller may be flushing denormals or rounding its own way. That must neither change a summary nor be changed. */
#ifdef __x86_64__
typedef unsigned float_state;

static float_state use_own_float_state(stats_dtype dtype) {
    enum { DEFAULTS = 0x1F80, FLUSH_RESULTS = 0x8000 }; /* a square that underflows is slow, and is never used */
    float_state state = _mm_getcsr();
    _mm_setcsr(dtype == STATS_FLOAT64 ? DEFAULTS : DEFAULTS | FLUSH_RESULTS);
    return state;
}

static void restore_float_state(float_state state) { _mm_setcsr(state); }

static bool has_avx2(void) {
    unsigned a, b, c, d;
    bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#else
typedef fenv_t float_state;

static float_state use_own_float_state(stats_dtype dtype) {
    (void)dtype;
    float_state state;
    fegetenv(&state);
    fesetenv(FE_DFL_ENV);
    return state;
}

static void restore_float_state(float_state state) { fesetenv(&state); }
#endif

const char *stats_init(bool allow_avx2) {
    for (int index = 0; index < SIGN_COUNT; index++) {
        uint64_t hash = mix(((uint64_t)1 << 32) + index);
        stats_patterns.signs[index] = hash >> 63 ? -1 : 1;
        if (index < BLOCK) stats_patterns.keys[index] = (uint32_t)hash | 1;
    }
    memcpy(stats_patterns.next_keys, stats_patterns.keys + 1, (BLOCK - 1) * sizeof(uint32_t));
    chunk_totals = stats_chunk_portable;
#ifdef __x86_64__
    if (allow_avx2 && has_avx2()) chunk_totals = stats_chunk_avx2;
#endif
    (void)allow_avx2;
    return chunk_totals == stats_chunk_portable ? "portable" : "avx2";
}

typedef struct {
    const char *data;
    const stats_plan *plan;
    int64_t portion;      /* elements that a thread claims at once: a whole number of spans */
    _Atomic int64_t next; /* the first position that no thread has claimed */
    totals *chunks;       /* where threads leave each chunk's totals; NULL when one thread adds them to `all` */
    totals all;
} job;

static void read_span(job *work, int64_t start, char *scratch) {
    const stats_plan *plan = work->plan;
    int64_t end = LESSER(start + plan->span, plan->numel), first = 0;
    const char *elements = work->data;
    if (!plan->contiguous) {
        first = start - start % plan->granule;
        int64_t granules = (end - first + plan->granule - 1) / plan->granule;
        stats_gather(work->data, plan, first, granules * plan->granule, scratch);
        elements = scratch;
    }
    for (; start < end; start += CHUNK) {
        totals chunk;
        int count = (int)LESSER(CHUNK, end - start);
        chunk_totals(elements + (start - first) * plan->itemsize, plan->dtype, start, count, &chunk);
        if (work->chunks) work->chunks[start / CHUNK] = chunk;
        else stats_merge(&work->all, &chunk);
    }
}

/* A thread that gets no scratch memory claims nothing, and leaves the work to the others. */
static void read_portions(void *shared) {
    job *work = shared;
    const stats_plan *plan = work->plan;
    _Alignas(CACHE_LINE) char small[STACK_SCRATCH_BYTES];
    size_t size = plan->contiguous ? 0 : (size_t)LESSER(plan->span + 2 * plan->granule, plan->numel) * plan->itemsize;
    char *large = NULL, *scratch = small;
    if (size > sizeof small) {
        if (!(large = malloc(size + CACHE_LINE))) return;
        scratch = large + (-(uintptr_t)large & (CACHE_LINE - 1));
    }
    for (int64_t start; (start = atomic_fetch_add(&work->next, work->portion)) < plan->numel;)
        for (int64_t end = LESSER(start + work->portion, plan->numel); start < end; start += plan->span)
            read_span(work, start, scratch);
    free(large);
}

static bool read_all(const char *data, const stats_plan *plan, int threads, totals *all) {
    job work = {.data = data, .plan = plan, .portion = plan->numel, .all = no_totals()};
    int64_t chunks = (plan->numel + CHUNK - 1) / CHUNK;
    threads = (int)LESSER(LESSER(threads, MOST_THREADS), plan->numel / ELEMENTS_PER_THREAD);
    if (threads > 1 && (work.chunks = malloc((size_t)chunks * sizeof(totals)))) {
        work.portion = GREATER(ELEMENTS_PER_THREAD / 4 / plan->span, 1) * plan->span;
        stats_run_together(read_portions, &work, threads);
    } else {
        read_portions(&work);
    }
    bool complete = work.next >= plan->numel;
    for (int64_t chunk = 0; complete && work.chunks && chunk < chunks; chunk++)
        stats_merge(&work.all, &work.chunks[chunk]);
    free(work.chunks);
    *all = work.all;
    return complete;
}

bool stats_measure(const void *data, const stats_plan *plan, int threads, stats_measurement *result) {
    float_state state = use_own_float_state(plan->dtype);
    totals all;
    bool complete = true;
    if (plan->contiguous && plan->numel <= CHUNK) chunk_totals(data, plan->dtype, 0, (int)plan->numel, &all);
    else complete = read_all(data, plan, threads, &all);
    if (complete) stats_finish(&all, data, plan, result);
    restore_float_state(state);
    return complete;
}
