/* Counts complex numbers whole, from parts that have just been summarised and so are still in the cache. */

/* 32 bits that are a nan, an inf or a zero when the part is, and have its sign. A half's are in the upper 16. */
INLINE int32_t top_of(const char *data, int place, int size) {
    if (size == 2) return LOAD(int16_t, data + place * 2) * 0x10000;
    if (size == 4) return LOAD(int32_t, data + place * 4);
    return LOAD(int32_t, data + place * 8 + 4) | (LOAD(int32_t, data + place * 8) != 0);
}

INLINE void count_whole_of(const char *data, int size, int32_t inf, int count, totals *result) {
    int64_t bad_parts = result->nan + result->pos_inf + result->neg_inf;
    int nan = 0, pos_inf = 0, bad = 0, zero = 0;
    for (int pair = 0, pairs = bad_parts ? count / 2 : 0; pair < pairs; pair++) {
        int32_t a = top_of(data, 2 * pair, size), b = top_of(data, 2 * pair + 1, size);
        int32_t larger = GREATER(a & INT32_MAX, b & INT32_MAX);
        nan += larger > inf;
        pos_inf += (larger == inf) & ((a == inf) | (b == inf));
        bad += larger >= inf;
    }
    for (int pair = 0, pairs = result->zero ? count / 2 : 0; pair < pairs; pair++)
        zero += !((top_of(data, 2 * pair, size) | top_of(data, 2 * pair + 1, size)) & INT32_MAX);
    result->nan = nan;
    result->pos_inf = pos_inf;
    result->neg_inf = bad - nan - pos_inf;
    result->zero = zero;
    result->twice_bad = bad_parts - bad;
}

static void count_whole(const char *data, stats_dtype dtype, int count, totals *result) {
    switch (dtype) {
    case STATS_FLOAT16: count_whole_of(data, 2, 0x7C000000, count, result); break;
    case STATS_FLOAT32: count_whole_of(data, 4, 0x7F800000, count, result); break;
    default: count_whole_of(data, 8, 0x7FF00000, count, result); break;
    }
}
