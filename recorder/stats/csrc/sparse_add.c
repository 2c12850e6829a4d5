/* Addition in each dtype, rounded after every step as in `to_dense`. */
#include "sparse.h"

typedef union {
    float real;
    uint32_t bits;
} single;

INLINE float from_half(uint16_t half) {
    uint32_t size = half & 0x7FFF;
    single x = {.bits = size << 13};
    x.real *= 0x1p112f;
    x.bits |= (size >= 0x7C00 ? 0x7F800000 : 0) | (uint32_t)(half >> 15) << 31;
    return x.real;
}

/* `dropped` low bits go, to the nearest even. */
INLINE uint32_t rounded(uint32_t bits, int dropped) {
    return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

/* A sum of halves that is too small for a normal half is exact, so only normal ones are rounded. */
INLINE uint16_t add_halves(uint16_t a, uint16_t b) {
    single sum = {from_half(a) + from_half(b)}, scaled = {fabsf(sum.real) * 0x1p-112f};
    uint32_t size = isnan(sum.real) ? 0x7E00 | (sum.bits >> 13 & 0x3FF) : LESSER(rounded(scaled.bits, 13), 0x7C00);
    return (uint16_t)(size | sum.bits >> 31 << 15);
}

INLINE uint16_t add_bfloats(uint16_t a, uint16_t b) {
    single x = {.bits = (uint32_t)a << 16}, y = {.bits = (uint32_t)b << 16}, sum = {x.real + y.real};
    return isnan(sum.real) ? 0x7FC0 : (uint16_t)rounded(sum.bits, 16);
}

/* Through memcpy, since a tensor need not be aligned. */
#define ADD_EACH(type, sum_of_a_and_b)                      \
    for (int i = 0; i < count; i++) {                       \
        type a, b;                                          \
        memcpy(&a, to + i * sizeof a, sizeof a);            \
        memcpy(&b, from + i * sizeof b, sizeof b);          \
        a = (type)(sum_of_a_and_b);                         \
        memcpy(to + i * sizeof a, &a, sizeof a);            \
    }

void stats_add_values(char *restrict to, const char *restrict from, int count, stats_dtype dtype, bool is_bool) {
    switch (dtype) {
    case STATS_FLOAT32: ADD_EACH(float, a + b) break;
    case STATS_FLOAT64: ADD_EACH(double, a + b) break;
    case STATS_FLOAT16: ADD_EACH(uint16_t, add_halves(a, b)) break;
    case STATS_BFLOAT16: ADD_EACH(uint16_t, add_bfloats(a, b)) break;
    case STATS_UINT8: case STATS_INT8: ADD_EACH(uint8_t, is_bool ? a || b : a + b) break;
    case STATS_UINT16: case STATS_INT16: ADD_EACH(uint16_t, a + b) break;
    case STATS_UINT32: case STATS_INT32: ADD_EACH(uint32_t, a + b) break;
    default: ADD_EACH(uint64_t, a + b) break;
    }
}
