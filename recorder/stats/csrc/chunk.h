/* The body of a `chunk_function`, compiled once for each instruction set. */
#include "vectors.h"

#include "careful_block.h"
#include "fast_block.h"

/* Each case passes a constant, so that every wide dtype gets a loop of its own. */
INLINE void any_chunk(const char *data, stats_dtype dtype, int64_t start, int count, totals *result) {
    *result = no_totals();
    switch (dtype) {
    case STATS_UINT32: wide_chunk(data, STATS_UINT32, start, count, result); break;
    case STATS_INT32: wide_chunk(data, STATS_INT32, start, count, result); break;
    case STATS_UINT64: wide_chunk(data, STATS_UINT64, start, count, result); break;
    case STATS_INT64: wide_chunk(data, STATS_INT64, start, count, result); break;
    case STATS_FLOAT64: wide_chunk(data, STATS_FLOAT64, start, count, result); break;
    default: narrow_chunk(data, dtype, start, count, result); break;
    }
}
