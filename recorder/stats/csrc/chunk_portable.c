#include "internal.h"

#define USE_AVX2 0
#include "chunk.h"

const loops stats_portable_loops = {any_chunk, any_scattered, count_whole};
