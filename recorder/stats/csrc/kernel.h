/* One-pass summaries of strided memory. Needs neither Python nor torch. docs/summaries.md defines the numbers. */
#ifndef NANANALYZE_KERNEL_H
#define NANANALYZE_KERNEL_H

#include <stdbool.h>
#include <stdint.h>

enum { STATS_MAX_DIMS = 16, STATS_MAX_SPARSE_DIMS = 64, STATS_PROJECTIONS = 4, STATS_SAMPLES = 3 };

/* Up to STATS_INT16, a float holds every value exactly. */
typedef enum {
    STATS_FLOAT32, STATS_FLOAT16, STATS_BFLOAT16, STATS_UINT8, STATS_INT8, STATS_UINT16, STATS_INT16,
    STATS_UINT32, STATS_INT32, STATS_UINT64, STATS_INT64, STATS_FLOAT64, STATS_DTYPE_COUNT
} stats_dtype;

/* A row of schema.SUMMARY. */
typedef struct {
    int64_t nan, pos_inf, neg_inf, zero;
    double min, max, mean, rms;
    uint64_t fingerprint;
    double projections[STATS_PROJECTIONS];
    double samples[STATS_SAMPLES];
} stats_summary;

typedef struct {
    stats_summary summary;
    int kinds; /* schema.Kind */
    double peak, floor;
} stats_measurement;

/* What depends only on dtype, shape and strides. It owns nothing and is never written after `stats_plan_for`. */
typedef struct {
    stats_dtype dtype;   /* of each part, if the elements are complex */
    int itemsize;
    int ndim;            /* at least 1, with neighbours merged where they can be */
    int transposed_dim;  /* a dimension before the last whose elements are adjacent, or -1 */
    bool contiguous;     /* whether the elements can be read where they lie */
    bool is_complex, is_conjugated;
    int64_t numel;
    int64_t span;        /* how many elements a thread takes at a time */
    int64_t granule;     /* a gathered range starts and ends at multiples of this */
    int64_t shape[STATS_MAX_DIMS];
    int64_t strides[STATS_MAX_DIMS]; /* in bytes */
    int64_t inner[STATS_MAX_DIMS];   /* the product of the later sizes */
    int64_t sample_offsets[STATS_SAMPLES];
} stats_plan;

/* Call once, before anything else. Returns the name of the instruction set chosen. */
const char *stats_init(bool allow_avx2);

/* Strides count elements. False for a layout that is negative, too large or has too many dimensions. */
bool stats_plan_for(stats_dtype dtype, int ndim, const int64_t *shape, const int64_t *strides, stats_plan *plan);

/* The same for complex elements, whose parts are floats of the dtype `part`. */
bool stats_complex_plan_for(stats_dtype part, bool is_conjugated, int ndim, const int64_t *shape,
                            const int64_t *strides, stats_plan *plan);

/* The result does not depend on `threads`, which is an upper limit. False if memory ran out. */
bool stats_measure(const void *data, const stats_plan *plan, int threads, stats_measurement *result);

/* A sparse tensor of any layout. `Entries` in entries.py says what the fields mean. */
typedef struct {
    const char *values, *indices, *line_starts; /* the last is NULL unless the layout is compressed */
    const stats_plan *plan;                     /* of the values */
    bool is_bool;
    int index_size;
    int64_t index_strides[2]; /* in bytes: to the next dimension, and to the next entry */
    int64_t numel, count, run, run_step;
    int ndim;
    int64_t sizes[STATS_MAX_SPARSE_DIMS], steps[STATS_MAX_SPARSE_DIMS];
    int64_t batches, lines, line_step;
} stats_entries;

typedef enum { STATS_DONE, STATS_OUT_OF_ORDER, STATS_BAD_INDEX, STATS_NO_MEMORY } stats_outcome;

/* Entries that are out of order may share a place. With `merge` they are added up first, and without it refused. */
stats_outcome stats_measure_sparse(const stats_entries *entries, bool merge, stats_measurement *result);

#endif
