/* The members of `loops`, compiled once for each instruction set. */
#include "vectors.h"

#include "careful_block.h"
#include "fast_block.h"
#include "scattered_block.h"
#include "whole_numbers.h"

/* Each case passes a constant, so that every wide dtype gets a loop of its own. */
static void any_chunk(const char *data, stats_dtype dtype, int64_t start, int count, totals *result) {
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

static void any_scattered(const char *data, stats_dtype dtype, int count, runs where, totals *result) {
    any_chunk(data, dtype, 0, count, result);
    weigh_by_position(data, dtype, count, where, result);
}
