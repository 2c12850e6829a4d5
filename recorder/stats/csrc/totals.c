/* Adding up partial totals, and the last arithmetic. rows.py does the same for the other backends. */
#include "internal.h"

static bool has_magnitude(const totals *part) { return part->min < 0 || part->max > 0; }

static totals at_exponent(totals part, int exponent) {
    int shift = part.exponent - exponent;
    part.sum = ldexp(part.sum, shift);
    part.squares = ldexp(part.squares, 2 * shift);
    for (int k = 0; k < STATS_PROJECTIONS; k++) part.projections[k] = ldexp(part.projections[k], shift);
    part.exponent = exponent;
    return part;
}

void stats_merge(totals *into, const totals *part) {
    totals shifted;
    if (part->exponent != into->exponent && has_magnitude(part)) {
        if (part->exponent > into->exponent || !has_magnitude(into)) {
            *into = at_exponent(*into, part->exponent);
        } else {
            shifted = at_exponent(*part, into->exponent);
            part = &shifted;
        }
    }
    into->nan += part->nan;
    into->pos_inf += part->pos_inf;
    into->neg_inf += part->neg_inf;
    into->zero += part->zero;
    into->twice_bad += part->twice_bad;
    into->fingerprint += part->fingerprint;
    into->min = LESSER(into->min, part->min);
    into->max = GREATER(into->max, part->max);
    into->sum += part->sum;
    into->squares += part->squares;
    for (int k = 0; k < STATS_PROJECTIONS; k++) into->projections[k] += part->projections[k];
}

static double half_to_double(uint16_t bits) {
    int exponent = bits >> 10 & 31, mantissa = bits & 1023;
    double size = exponent == 31 ? (mantissa ? NAN : INFINITY)
                  : exponent     ? (mantissa + 1024) * 0x1p-25 * (1 << exponent)
                                 : mantissa * 0x1p-24;
    return bits >> 15 ? -size : size;
}

double stats_real_at(const char *from, stats_dtype dtype) {
    union {
        uint64_t u64; int64_t i64; uint32_t u32; int32_t i32; uint16_t u16; int16_t i16; double f64; float f32;
    } as;
    switch (dtype) {
    case STATS_UINT8: return (uint8_t)*from;
    case STATS_INT8: return (int8_t)*from;
    case STATS_UINT16: memcpy(&as, from, 2); return as.u16;
    case STATS_INT16: memcpy(&as, from, 2); return as.i16;
    case STATS_FLOAT16: memcpy(&as, from, 2); return half_to_double(as.u16);
    case STATS_BFLOAT16: memcpy(&as, from, 2); as.u32 = (uint32_t)as.u16 << 16; return as.f32;
    case STATS_UINT32: memcpy(&as, from, 4); return as.u32;
    case STATS_INT32: memcpy(&as, from, 4); return as.i32;
    case STATS_FLOAT32: memcpy(&as, from, 4); return as.f32;
    case STATS_UINT64: memcpy(&as, from, 8); return (double)as.u64;
    case STATS_INT64: memcpy(&as, from, 8); return (double)as.i64;
    default: memcpy(&as, from, 8); return as.f64;
    }
}

/* Undo the scaling, drop the bits that are only noise, and undo any rounding that left [low, high]. */
INLINE double tidy(double number, int exponent, bool narrow, double low, double high) {
    union { double real; uint64_t bits; } as = {exponent ? ldexp(number, exponent) : number};
    if (narrow) as.bits = (as.bits + (1u << 28)) >> 29 << 29;
    return LESSER(GREATER(as.real, low), high) + 0.0;
}

void stats_finish(const totals *all, stats_dtype dtype, int64_t reals, const double *samples,
                  stats_measurement *result) {
    *result = (stats_measurement){
        .summary = {.nan = all->nan, .pos_inf = all->pos_inf, .neg_inf = all->neg_inf, .zero = all->zero,
                    .min = NAN, .max = NAN, .mean = NAN, .rms = NAN,
                    .fingerprint = all->fingerprint + mix(~(uint64_t)reals)},
        .kinds = (all->nan > 0) | (all->pos_inf > 0) << 1 | (all->neg_inf > 0) << 2,
    };
    stats_summary *summary = &result->summary;
    for (int index = 0; index < STATS_SAMPLES; index++)
        summary->samples[index] = !reals || isnan(samples[index]) ? NAN : samples[index];
    double finite = (double)(reals - all->nan - all->pos_inf - all->neg_inf - all->twice_bad);
    if (finite == 0) return;
    bool narrow = itemsize_of(dtype) < 8;
    double min = summary->min = all->min + 0.0, max = summary->max = all->max + 0.0; /* adding 0 turns -0 into 0 */
    double peak = result->peak = GREATER(fabs(min), fabs(max));
    result->floor = min > 0 ? min : max < 0 ? -max : 0.0;
    summary->mean = tidy(all->sum / finite, all->exponent, narrow, min, max);
    summary->rms = tidy(sqrt(all->squares / finite), all->exponent, narrow, result->floor, peak);
    for (int k = 0; k < STATS_PROJECTIONS; k++)
        summary->projections[k] = tidy(all->projections[k] / (double)reals, all->exponent, narrow, -peak, peak);
}
