/* Chooses the instruction set, and shares a tensor's chunks among threads. */
#include <stdatomic.h>
#include <stdlib.h>

#include "float_state.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

/* A thread must have enough to read to pay for starting it. */
enum { ELEMENTS_PER_THREAD = 1 << 20, MOST_THREADS = 64, STACK_SCRATCH_BYTES = 4096 };

pattern_tables stats_patterns;
const loops *stats_loops = &stats_portable_loops;

#ifdef __x86_64__
static bool has_avx2(void) {
    unsigned a, b, c, d;
    bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif

static void index_signs_by_place(void) {
    for (int place = 0; place < BLOCK; place++) {
        const float *signs = stats_patterns.signs + place / GROUP * PAIR_DISTANCE + place % PAIR_DISTANCE;
        for (int k = 0; k < STATS_PROJECTIONS; k++) {
            uint32_t bits = 0;
            for (int window = 0; window < WINDOWS; window++)
                bits |= (uint32_t)(signs[(window * STATS_PROJECTIONS + k) * PAIR_DISTANCE] < 0) << window;
            if (k & place / PAIR_DISTANCE & 1) bits = ~bits;
            stats_patterns.by_place[place][k] = stats_patterns.by_projection[k][place] = bits;
        }
    }
}

const char *stats_init(bool allow_avx2) {
    for (int index = 0; index < SIGN_COUNT; index++) {
        uint64_t hash = mix(((uint64_t)1 << 32) + index);
        stats_patterns.signs[index] = hash >> 63 ? -1 : 1;
        if (index < BLOCK) stats_patterns.keys[index] = (uint32_t)hash | 1;
    }
    memcpy(stats_patterns.next_keys, stats_patterns.keys + 1, (BLOCK - 1) * sizeof(uint32_t));
    index_signs_by_place();
    stats_loops = &stats_portable_loops;
#ifdef __x86_64__
    if (allow_avx2 && has_avx2()) stats_loops = &stats_avx2_loops;
#endif
    (void)allow_avx2;
    return stats_loops == &stats_portable_loops ? "portable" : "avx2";
}

static void complex_totals(const char *data, stats_dtype dtype, int64_t start, int count, totals *result) {
    *result = no_totals();
    for (int done = 0; done < count; done += CHUNK) {
        const char *from = data + done * itemsize_of(dtype);
        int size = LESSER(CHUNK, count - done);
        totals chunk;
        stats_loops->chunk(from, dtype, start + done, size, &chunk);
        stats_loops->count_whole(from, dtype, size, &chunk);
        stats_merge(result, &chunk);
    }
}

/* Of at most CHUNK adjacent elements. */
INLINE void chunk_totals(const char *data, const stats_plan *plan, int64_t start, int count, totals *result) {
    if (plan->is_complex) complex_totals(data, plan->dtype, 2 * start, 2 * count, result);
    else stats_loops->chunk(data, plan->dtype, start, count, result);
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
        chunk_totals(elements + (start - first) * plan->itemsize, plan, start, count, &chunk);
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

static void finish(const totals *all, const char *data, const stats_plan *plan, stats_measurement *result) {
    int64_t reals = reals_in(plan, plan->numel);
    double samples[STATS_SAMPLES] = {0};
    for (int index = 0; index < STATS_SAMPLES && reals; index++) {
        samples[index] = stats_real_at(data + plan->sample_offsets[index], plan->dtype);
        if (plan->is_conjugated && sample_position(reals, index) % 2) samples[index] = -samples[index];
    }
    stats_finish(all, plan->dtype, reals, samples, result);
}

bool stats_measure(const void *data, const stats_plan *plan, int threads, stats_measurement *result) {
    float_state state = use_own_float_state(plan->dtype);
    totals all;
    bool complete = true;
    if (plan->contiguous && plan->numel <= CHUNK) chunk_totals(data, plan, 0, (int)plan->numel, &all);
    else complete = read_all(data, plan, threads, &all);
    if (complete) finish(&all, data, plan, result);
    restore_float_state(state);
    return complete;
}
