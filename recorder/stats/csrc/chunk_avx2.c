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

const loops stats_avx2_loops = {any_chunk, any_scattered, count_whole};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
