/* Only this file may use AVX2, and `stats_init` asks the processor before it calls in. */
#ifndef __clang__
#pragma GCC optimize("no-tree-reassoc") /* reordering the integer sums takes more registers than there are */
#endif

#include "internal.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define USE_AVX2 1
#include "chunk.h"

void stats_chunk_avx2(const char *data, stats_dtype dtype, int64_t start, int count, totals *result) {
    any_chunk(data, dtype, start, count, result);
}

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
