/* Blocks of the dtypes that fit a float, summed in floats on the bet that they are finite and of ordinary size.
 * A block that loses the bet is read again, from the cache, as doubles. */

typedef struct {
    floats min, max, sum, squares, projections[STATS_PROJECTIONS];
    ints zero;
    hashes products;
} float_lanes;

INLINE float_lanes no_lanes(void) {
    return (float_lanes){.min = (floats){0} + INFINITY, .max = (floats){0} - INFINITY};
}

INLINE ints load_bits(const char *from, stats_dtype dtype) {
    return itemsize_of(dtype) == 4 ? LOAD(ints, from) : itemsize_of(dtype) == 2 ? load_shorts(from) : load_bytes(from);
}

INLINE floats load_values(const char *from, stats_dtype dtype) {
    typedef uint32_t words __attribute__((vector_size(VECTOR)));
    ints bits = load_bits(from, dtype);
    if (dtype == STATS_FLOAT32) return (floats)bits;
    if (dtype == STATS_BFLOAT16) return (floats)((words)bits << 16);
    if (dtype == STATS_FLOAT16) return load_halves(from);
    int sign_bit = dtype == STATS_INT8 ? 0x80 : dtype == STATS_INT16 ? 0x8000 : 0;
    /* Put the integer in the mantissa of 2**23, then take that away. */
    return (floats)((bits ^ sign_bit) | 0x4B000000) - (0x1p23f + (float)sign_bit);
}

/* All but the sums, for the vector at `offset` in a group of which only `count` elements are real. */
INLINE floats add_vector(float_lanes *lanes, const char *group, stats_dtype dtype, size_t place, size_t offset,
                         int count) {
    static const int32_t offsets[GROUP] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const char *from = group + offset * itemsize_of(dtype);
    floats x = load_values(from, dtype);
    floats real_or_nan = count == GROUP ? x : (floats)((ints)x | (LOAD(ints, offsets + offset) >= count));
    lanes->min = lower(real_or_nan, lanes->min);
    lanes->max = higher(real_or_nan, lanes->max);
    lanes->zero -= real_or_nan == 0;
    lanes->products = add_products(lanes->products, load_bits(from, dtype), place + offset);
    return x;
}

INLINE void add_group(float_lanes *lanes, const char *group, stats_dtype dtype, size_t place, int count,
                      uint64_t hash) {
    for (size_t lane = 0; lane < PAIR_DISTANCE; lane += LANES) {
        floats a = add_vector(lanes, group, dtype, place, lane, count);
        floats b = add_vector(lanes, group, dtype, place, lane + PAIR_DISTANCE, count);
        lanes->sum += a + b;
        lanes->squares += a * a + b * b;
        for (int k = 0; k < STATS_PROJECTIONS; k++)
            lanes->projections[k] += (k % 2 ? a - b : a + b) * LOAD(floats, window_of(hash, k) + place / 2 + lane);
    }
}

INLINE float_lanes read_block_of(const char *data, stats_dtype dtype, size_t count, uint64_t hash) {
    enum { READ_AHEAD = 2048 };
    float_lanes lanes = no_lanes();
    size_t whole = count - count % GROUP, size = itemsize_of(dtype);
    for (size_t group = 0; group < whole / GROUP; group++) {
        size_t place = group * GROUP;
        __builtin_prefetch((const void *)((uintptr_t)data + place * size + READ_AHEAD));
        add_group(&lanes, data + place * size, dtype, place, GROUP, hash);
    }
    if (whole < count) {
        char padded[GROUP * sizeof(float)] = {0};
        memcpy(padded, data + whole * size, (count - whole) * size);
        add_group(&lanes, padded, dtype, whole, (int)(count - whole), hash);
    }
    return lanes;
}

/* Not inlined, so that the loop has every register. Each case passes a constant, and so gets a loop of its own. */
static __attribute__((noinline)) float_lanes read_block(const char *data, stats_dtype dtype, int count, uint64_t hash) {
    switch (dtype) {
    case STATS_FLOAT32: return read_block_of(data, STATS_FLOAT32, count, hash);
    case STATS_FLOAT16: return read_block_of(data, STATS_FLOAT16, count, hash);
    case STATS_BFLOAT16: return read_block_of(data, STATS_BFLOAT16, count, hash);
    case STATS_UINT8: return read_block_of(data, STATS_UINT8, count, hash);
    case STATS_INT8: return read_block_of(data, STATS_INT8, count, hash);
    case STATS_UINT16: return read_block_of(data, STATS_UINT16, count, hash);
    default: return read_block_of(data, STATS_INT16, count, hash);
    }
}

/* A nan or an inf shows in the squares too. The upper bound leaves room to add up a chunk; above the lower one,
 * the squares that underflowed are lost in the rounding. */
INLINE bool floats_sufficed(const float_lanes *block) {
    if (any(~(block->squares < 0x1p120f))) return false;
    return any(block->squares > 0x1p-90f) || !any((block->min < 0) | (block->max > 0));
}

INLINE void widen(const char *data, stats_dtype dtype, int count, double *values) {
    int size = itemsize_of(dtype), whole = count - count % LANES;
    char padded[VECTOR] = {0};
    memcpy(padded, data + whole * size, (size_t)(count - whole) * size);
    for (int place = 0; place < count; place += LANES) {
        floats x = load_values(place < whole ? data + place * size : padded, dtype);
        doubles low = load_as_doubles(&x), high = load_as_doubles((const char *)&x + VECTOR / 2);
        memcpy(values + place, &low, VECTOR);
        memcpy(values + place + WIDE_LANES, &high, VECTOR);
    }
}

INLINE void add_lanes(float_lanes *chunk, const float_lanes *block, uint64_t hash) {
    chunk->min = lower(block->min, chunk->min);
    chunk->max = higher(block->max, chunk->max);
    chunk->zero += block->zero;
    chunk->sum += block->sum;
    chunk->squares += block->squares;
    for (int k = 0; k < STATS_PROJECTIONS; k++) chunk->projections[k] += block->projections[k] * flip_of(hash, k);
}

INLINE double sum_of(floats x) {
    doubles pairs = load_as_doubles(&x) + load_as_doubles((const char *)&x + VECTOR / 2);
    double sum = 0;
    for (int lane = 0; lane < WIDE_LANES; lane++) sum += pairs[lane];
    return sum;
}

INLINE void collapse(const float_lanes *lanes, totals *into) {
    float min = INFINITY, max = -INFINITY;
    for (int lane = 0; lane < LANES; lane++) {
        min = LESSER(min, lanes->min[lane]);
        max = GREATER(max, lanes->max[lane]);
        into->zero += lanes->zero[lane];
    }
    into->min = LESSER(into->min, min);
    into->max = GREATER(into->max, max);
    into->sum += sum_of(lanes->sum);
    into->squares += sum_of(lanes->squares);
    for (int k = 0; k < STATS_PROJECTIONS; k++) into->projections[k] += sum_of(lanes->projections[k]);
}

INLINE void narrow_chunk(const char *data, stats_dtype dtype, int64_t start, int count, totals *result) {
    float_lanes chunk = no_lanes();
    for (int done = 0; done < count; done += BLOCK) {
        const char *from = data + done * itemsize_of(dtype);
        int size = LESSER(BLOCK, count - done);
        uint64_t hash = mix((uint64_t)(start + done) / BLOCK), products = 0;
        float_lanes block = read_block(from, dtype, size, hash);
        for (int lane = 0; lane < WIDE_LANES; lane++) products += block.products[lane];
        result->fingerprint += products * (hash | 1);
        if (floats_sufficed(&block)) {
            add_lanes(&chunk, &block, hash);
        } else {
            double values[BLOCK];
            widen(from, dtype, size, values);
            add_careful_block(values, size, hash, result);
        }
    }
    collapse(&chunk, result);
}
