#include "internal.h"

#define USE_AVX2 0
#include "chunk.h"

void stats_chunk_portable(const char *data, stats_dtype dtype, int64_t start, int count, totals *result) {
    any_chunk(data, dtype, start, count, result);
}
