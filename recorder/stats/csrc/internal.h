/* Shared by the kernel's own files.
 *
 * Elements go by row-major position into blocks, and blocks into chunks. Every sum is added up in that order whatever
 * the layout and the threads, which is why neither changes a bit of the result.
 */
#ifndef NANANALYZE_INTERNAL_H
#define NANANALYZE_INTERNAL_H

#include <math.h>
#include <string.h>

#include "kernel.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "summaries are packed little-endian"
#endif

#define INLINE static inline __attribute__((always_inline))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

enum { BLOCK = 1024, CHUNK = 16 * BLOCK, CACHE_LINE = 64 };

/* patterns.py says what these are. */
enum { PAIR_DISTANCE = 8, GROUP = 2 * PAIR_DISTANCE, WINDOWS = 32 };
enum { SIGN_COUNT = BLOCK / 2 + WINDOWS * STATS_PROJECTIONS * PAIR_DISTANCE };

/* The extra GROUP is padding, for a vector that begins near the end of a block. */
typedef struct {
    _Alignas(CACHE_LINE) uint32_t keys[BLOCK + GROUP];
    uint32_t next_keys[BLOCK + GROUP]; /* keys[i + 1], so that they too can be loaded aligned */
    float signs[SIGN_COUNT];
    /* For sparse tensors: a bit for each window, which is set where the place's sign is negative. */
    uint32_t by_place[BLOCK][STATS_PROJECTIONS], by_projection[STATS_PROJECTIONS][BLOCK + GROUP];
} pattern_tables;

extern pattern_tables stats_patterns;

INLINE uint64_t fold(uint64_t word) { return word ^ word >> 32; }

INLINE uint64_t mix(uint64_t number) { return fold(fold((number + 1) * 0x9E3779B97F4A7C15u) * 0xD6E8FEB86659FD93u); }

INLINE const float *window_of(uint64_t hash, int projection) {
    int window = (int)(hash >> (32 + 8 * projection)) & (WINDOWS - 1);
    return stats_patterns.signs + (window * STATS_PROJECTIONS + projection) * PAIR_DISTANCE;
}

INLINE float flip_of(uint64_t hash, int projection) { return 1 - 2 * (int)(hash >> (39 + 8 * projection) & 1); }

INLINE int itemsize_of(stats_dtype dtype) {
    switch (dtype) {
    case STATS_UINT8: case STATS_INT8: return 1;
    case STATS_FLOAT16: case STATS_BFLOAT16: case STATS_UINT16: case STATS_INT16: return 2;
    case STATS_FLOAT32: case STATS_UINT32: case STATS_INT32: return 4;
    default: return 8;
    }
}

/* Of real numbers: the parts, if the elements are complex. */
INLINE int64_t reals_in(const stats_plan *plan, int64_t elements) { return elements * (1 + plan->is_complex); }

/* As in schema.sample_positions, without a product that could overflow. */
INLINE int64_t sample_position(int64_t reals, int index) {
    static const int64_t shares[STATS_SAMPLES] = {131, 523, 887};
    return reals / 1009 * shares[index] + reals % 1009 * shares[index] / 1009;
}

/* The sums are of the finite elements times 2**-exponent, which is 0 unless their squares would leave a double. */
typedef struct {
    int64_t nan, pos_inf, neg_inf, zero;
    int64_t twice_bad; /* complex numbers of which neither part is finite */
    uint64_t fingerprint;
    double min, max, sum, squares, projections[STATS_PROJECTIONS];
    int exponent;
} totals;

INLINE totals no_totals(void) { return (totals){.min = INFINITY, .max = -INFINITY}; }

void stats_merge(totals *into, const totals *part);
double stats_real_at(const char *from, stats_dtype dtype);
void stats_finish(const totals *all, stats_dtype dtype, int64_t reals, const double *samples,
                  stats_measurement *result);

/* Where stored values lie in the dense tensor. No run crosses the end of a block. */
typedef struct {
    const int64_t *positions;
    const int *lengths; /* NULL if all are 1 */
    int count;
} runs;

/* What is compiled once for each instruction set. All three count in real numbers, which lie side by side. */
typedef struct {
    /* The totals of at most CHUNK, the first of which has the position `start`. */
    void (*chunk)(const char *data, stats_dtype dtype, int64_t start, int count, totals *result);
    /* The totals of at most BLOCK, which belong to the runs. */
    void (*scattered)(const char *data, stats_dtype dtype, int count, runs where, totals *result);
    /* Turn their totals' counts of parts into counts of complex numbers. */
    void (*count_whole)(const char *data, stats_dtype dtype, int count, totals *result);
} loops;

extern const loops stats_portable_loops, stats_avx2_loops, *stats_loops;

/* Copy the elements at the positions [start, start + count) next to each other. */
void stats_gather(const char *data, const stats_plan *plan, int64_t start, int64_t count, char *to);

/* Call `task(work)` here and on up to `threads - 1` other threads. Each call takes work until none is left. */
void stats_run_together(void (*task)(void *), void *work, int threads);

#endif
