/* A block of doubles, which may hold anything. It serves the wide dtypes, and the blocks that floats cannot sum. */

typedef struct {
    longs finite, pos_inf, neg_inf, zero;
    doubles min, max, sum, squares, projections[STATS_PROJECTIONS];
} wide_lanes;

/* Count and bound x, and return it with 0 for what is not finite. */
INLINE doubles classify(wide_lanes *lanes, doubles x) {
    longs finite = (longs)((doubles)((longs)x & INT64_MAX) < (double)INFINITY);
    lanes->finite -= finite;
    lanes->pos_inf -= (longs)(x == (double)INFINITY);
    lanes->neg_inf -= (longs)(x == -(double)INFINITY);
    lanes->zero -= (longs)(x == 0.0);
    doubles finite_or_nan = (doubles)((longs)x | ~finite);
    lanes->min = lower_wide(finite_or_nan, lanes->min);
    lanes->max = higher_wide(finite_or_nan, lanes->max);
    return (doubles)((longs)x & finite);
}

/* `values` is padded with nan to a whole GROUP. */
INLINE totals scaled_totals(const double *values, int count, uint64_t hash, int exponent) {
    double scale = exponent ? ldexp(1, -exponent) : 1;
    wide_lanes lanes = {.min = (doubles){0} + (double)INFINITY, .max = (doubles){0} - (double)INFINITY};
    for (size_t group = 0; group < (size_t)count; group += GROUP) {
        for (size_t lane = 0; lane < PAIR_DISTANCE; lane += WIDE_LANES) {
            doubles a = classify(&lanes, LOAD(doubles, values + group + lane)) * scale;
            doubles b = classify(&lanes, LOAD(doubles, values + group + lane + PAIR_DISTANCE)) * scale;
            lanes.sum += a + b;
            lanes.squares += a * a + b * b;
            for (int k = 0; k < STATS_PROJECTIONS; k++) {
                doubles signs = load_as_doubles(window_of(hash, k) + group / 2 + lane);
                lanes.projections[k] += (k % 2 ? a - b : a + b) * signs;
            }
        }
    }
    totals block = no_totals();
    block.nan = count;
    block.exponent = exponent;
    for (int lane = 0; lane < WIDE_LANES; lane++) {
        block.nan -= lanes.finite[lane] + lanes.pos_inf[lane] + lanes.neg_inf[lane];
        block.pos_inf += lanes.pos_inf[lane];
        block.neg_inf += lanes.neg_inf[lane];
        block.zero += lanes.zero[lane];
        block.min = LESSER(block.min, lanes.min[lane]);
        block.max = GREATER(block.max, lanes.max[lane]);
        block.sum += lanes.sum[lane];
        block.squares += lanes.squares[lane];
        for (int k = 0; k < STATS_PROJECTIONS; k++)
            block.projections[k] += lanes.projections[k][lane] * flip_of(hash, k);
    }
    return block;
}

/* Adds all but the fingerprint. `values` has room for a whole BLOCK. */
static void add_careful_block(double *values, int count, uint64_t hash, totals *into) {
    for (int place = count; place % GROUP; place++) values[place] = NAN;
    totals block = scaled_totals(values, count, hash, 0);
    double peak = GREATER(-block.min, block.max);
    if (peak > 0x1p400 || (peak > 0 && peak < 0x1p-400))
        block = scaled_totals(values, count, hash, peak > 1 ? 600 : -600);
    stats_merge(into, &block);
}

INLINE double load_wide(const char *from, stats_dtype dtype) {
    return dtype == STATS_FLOAT64  ? LOAD(double, from)
           : dtype == STATS_INT64  ? (double)LOAD(int64_t, from)
           : dtype == STATS_UINT64 ? (double)LOAD(uint64_t, from)
           : dtype == STATS_INT32  ? (double)LOAD(int32_t, from)
                                   : (double)LOAD(uint32_t, from);
}

INLINE void wide_chunk(const char *data, stats_dtype dtype, int64_t start, int count, totals *result) {
    double values[BLOCK];
    for (int done = 0; done < count; done += BLOCK) {
        int size = LESSER(BLOCK, count - done);
        uint64_t hash = mix((uint64_t)(start + done) / BLOCK), products = 0;
        for (int place = 0; place < size; place++) {
            const char *from = data + (done + place) * itemsize_of(dtype);
            uint64_t word = itemsize_of(dtype) == 8 ? fold(LOAD(uint64_t, from)) : LOAD(uint32_t, from);
            products += word * stats_patterns.keys[place];
            values[place] = load_wide(from, dtype);
        }
        result->fingerprint += products * (hash | 1);
        add_careful_block(values, size, hash, result);
    }
}
