/* The fingerprint and the projections of a block whose runs each have a position of their own. */

typedef uint32_t unsigned_ints __attribute__((vector_size(VECTOR)));
typedef uint32_t per_projection __attribute__((vector_size(4 * STATS_PROJECTIONS)));

/* Below this mean length, a vector along a run is mostly empty. */
enum { LEAST_VECTOR_RUN = 6 };

INLINE uint64_t word_at(const char *from, int size) {
    return size == 8   ? fold(LOAD(uint64_t, from))
           : size == 4 ? LOAD(uint32_t, from)
           : size == 2 ? LOAD(uint16_t, from)
                       : LOAD(uint8_t, from);
}

/* In doubles, with a lane for each projection. */
INLINE void weigh_each(const char *data, int size, const double *values, runs where, totals *result) {
    uint64_t fingerprint = 0;
    doubles sums[STATS_PROJECTIONS / WIDE_LANES] = {{0}};
    for (int run = 0; run < where.count; run++) {
        uint64_t position = where.positions[run], hash = mix(position / BLOCK), products = 0;
        per_projection choices = ((per_projection){0} + (uint32_t)(hash >> 32)) >> (per_projection){0, 8, 16, 24};
        for (int i = 0, length = where.lengths ? where.lengths[run] : 1; i < length; i++, values++, data += size) {
            size_t place = position % BLOCK + i;
            products += word_at(data, size) * stats_patterns.keys[place];
            per_projection negative = LOAD(per_projection, stats_patterns.by_place[place]) >> (choices % WINDOWS);
            per_projection signs = (negative ^ choices >> 7) << 31 | 0x3F800000; /* 1.0f or -1.0f */
            for (int k = 0; k < STATS_PROJECTIONS; k += WIDE_LANES)
                sums[k / WIDE_LANES] += load_as_doubles((const char *)&signs + k * sizeof(float)) * *values;
        }
        fingerprint += products * (hash | 1);
    }
    result->fingerprint = fingerprint;
    for (int k = 0; k < STATS_PROJECTIONS; k++) result->projections[k] = sums[k / WIDE_LANES][k % WIDE_LANES];
}

INLINE void weigh_in_doubles(const char *data, stats_dtype dtype, int count, runs where, totals *result) {
    double values[BLOCK];
    int size = itemsize_of(dtype);
    if (dtype == STATS_FLOAT32) widen(data, STATS_FLOAT32, count, values);
    else if (dtype == STATS_FLOAT64) memcpy(values, data, (size_t)count * sizeof(double));
    else if (dtype <= STATS_INT16) widen(data, dtype, count, values);
    else for (int i = 0; i < count; i++) values[i] = load_wide(data + i * size, dtype);
    if (result->nan || result->pos_inf || result->neg_inf || result->exponent) {
        double scale = ldexp(1, -result->exponent);
        for (int i = 0; i < count; i++) values[i] = isfinite(values[i]) ? values[i] * scale : 0;
    }
    /* The common cases pass constants, and so get loops of their own. */
    if (size == 4 && !where.lengths) weigh_each(data, 4, values, (runs){where.positions, NULL, count}, result);
    else if (size == 4) weigh_each(data, 4, values, where, result);
    else if (size == 8) weigh_each(data, 8, values, where, result);
    else weigh_each(data, size, values, where, result);
}

/* In floats, with the lanes along a run. `data` can be read a vector beyond its end. */
INLINE void weigh_along(const char *data, stats_dtype dtype, runs where, totals *result) {
    static const int32_t lanes[] = {0, 1, 2, 3, 4, 5, 6, 7};
    uint64_t fingerprint = 0;
    floats sums[STATS_PROJECTIONS] = {{0}};
    for (int run = 0; run < where.count; run++) {
        uint64_t position = where.positions[run], hash = mix(position / BLOCK);
        int length = where.lengths[run];
        hashes products = {0};
        floats unflipped[STATS_PROJECTIONS] = {{0}};
        for (int i = 0; i < length; i += LANES) {
            const char *from = data + i * itemsize_of(dtype);
            size_t place = position % BLOCK + i;
            ints is_real = LOAD(ints, lanes) < length - i;
            unsigned_ints x = (unsigned_ints)((ints)load_values(from, dtype) & is_real);
            products = add_products(products, load_bits(from, dtype) & is_real, place);
            for (int k = 0; k < STATS_PROJECTIONS; k++) {
                unsigned_ints windows = LOAD(unsigned_ints, stats_patterns.by_projection[k] + place);
                unflipped[k] += (floats)(x ^ windows >> (uint32_t)(hash >> (32 + 8 * k)) % WINDOWS << 31);
            }
        }
        for (int k = 0; k < STATS_PROJECTIONS; k++)
            sums[k] += (floats)((unsigned_ints)unflipped[k] ^ (uint32_t)(hash >> (39 + 8 * k)) << 31);
        uint64_t product = 0;
        for (int lane = 0; lane < WIDE_LANES; lane++) product += products[lane];
        fingerprint += product * (hash | 1);
        data += length * itemsize_of(dtype);
    }
    result->fingerprint = fingerprint;
    for (int k = 0; k < STATS_PROJECTIONS; k++) result->projections[k] = sum_of(sums[k]);
}

INLINE void weigh_in_floats(const char *data, stats_dtype dtype, int count, runs where, totals *result) {
    char padded[BLOCK * sizeof(float) + VECTOR];
    size_t size = (size_t)count * itemsize_of(dtype);
    memcpy(padded, data, size);
    memset(padded + size, 0, VECTOR);
    if (dtype == STATS_FLOAT32) weigh_along(padded, STATS_FLOAT32, where, result);
    else if (dtype == STATS_BFLOAT16) weigh_along(padded, STATS_BFLOAT16, where, result);
    else weigh_along(padded, dtype, where, result);
}

/* Replaces those two in the block's totals. */
INLINE void weigh_by_position(const char *data, stats_dtype dtype, int count, runs where, totals *result) {
    double peak = GREATER(-result->min, result->max);
    bool is_ordinary = !(result->nan || result->pos_inf || result->neg_inf) && peak < 0x1p100 && peak > 0x1p-60;
    if (dtype <= STATS_INT16 && is_ordinary && where.lengths && count >= LEAST_VECTOR_RUN * where.count)
        weigh_in_floats(data, dtype, count, where, result);
    else weigh_in_doubles(data, dtype, count, where, result);
}
