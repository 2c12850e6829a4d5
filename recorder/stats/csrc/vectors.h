/* Vector types, and the few operations that the compiler's generic vectors lack or compile badly.
 * The including file defines USE_AVX2 as 0 or 1. */
#if USE_AVX2
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

enum { VECTOR = USE_AVX2 ? 32 : 16, LANES = VECTOR / 4, WIDE_LANES = VECTOR / 8 };

typedef float floats __attribute__((vector_size(VECTOR)));
typedef int32_t ints __attribute__((vector_size(VECTOR)));
typedef double doubles __attribute__((vector_size(VECTOR)));
typedef int64_t longs __attribute__((vector_size(VECTOR)));
typedef uint64_t hashes __attribute__((vector_size(VECTOR)));

/* Through memcpy, since a tensor need not be aligned. */
#define LOAD(type, address) ({ type loaded_; memcpy(&loaded_, address, sizeof loaded_); loaded_; })
#define SELECT(mask, yes, no) (((__typeof__(mask))(yes) & (mask)) | ((__typeof__(mask))(no) & ~(mask)))

/* `lower` and `higher` ignore a quiet nan in their first argument. `add_products` multiplies 32 by 32 bits into 64. */
#if USE_AVX2

INLINE floats lower(floats x, floats best) { return _mm256_min_ps(x, best); }
INLINE floats higher(floats x, floats best) { return _mm256_max_ps(x, best); }
INLINE doubles lower_wide(doubles x, doubles best) { return _mm256_min_pd(x, best); }
INLINE doubles higher_wide(doubles x, doubles best) { return _mm256_max_pd(x, best); }
INLINE bool any(ints mask) { return _mm256_movemask_ps((floats)mask) != 0; }
INLINE doubles load_as_doubles(const void *from) { return _mm256_cvtps_pd(LOAD(__m128, from)); }
INLINE ints load_bytes(const char *from) { return (ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(LOAD(int64_t, from))); }
INLINE ints load_shorts(const char *from) { return (ints)_mm256_cvtepu16_epi32(LOAD(__m128i, from)); }
INLINE floats load_halves(const char *from) { return _mm256_cvtph_ps(LOAD(__m128i, from)); }

INLINE hashes add_products(hashes sum, ints bits, size_t place) {
    __m256i even = _mm256_mul_epu32((__m256i)bits, LOAD(__m256i, stats_patterns.keys + place));
    __m256i odd = _mm256_mul_epu32((__m256i)((hashes)bits >> 32), LOAD(__m256i, stats_patterns.next_keys + place));
    return sum + ((hashes)even + (hashes)odd);
}

#elif defined(__aarch64__)

INLINE floats lower(floats x, floats best) { return vminnmq_f32(x, best); }
INLINE floats higher(floats x, floats best) { return vmaxnmq_f32(x, best); }
INLINE doubles lower_wide(doubles x, doubles best) { return vminnmq_f64(x, best); }
INLINE doubles higher_wide(doubles x, doubles best) { return vmaxnmq_f64(x, best); }
INLINE bool any(ints mask) { return vmaxvq_u32((uint32x4_t)mask) != 0; }
INLINE doubles load_as_doubles(const void *from) { return vcvt_f64_f32(LOAD(float32x2_t, from)); }
INLINE ints load_shorts(const char *from) { return (ints)vmovl_u16(LOAD(uint16x4_t, from)); }
INLINE floats load_halves(const char *from) { return vcvt_f32_f16(LOAD(float16x4_t, from)); }

INLINE ints load_bytes(const char *from) {
    return (ints)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(LOAD(uint32_t, from)))));
}

INLINE hashes add_products(hashes sum, ints bits, size_t place) {
    uint32x4_t keys = vld1q_u32(stats_patterns.keys + place), words = (uint32x4_t)bits;
    return sum + (hashes)vmlal_high_u32(vmull_u32(vget_low_u32(words), vget_low_u32(keys)), words, keys);
}

#else

INLINE floats lower(floats x, floats best) { return (floats)SELECT((ints)(x < best), x, best); }
INLINE floats higher(floats x, floats best) { return (floats)SELECT((ints)(x > best), x, best); }
INLINE doubles lower_wide(doubles x, doubles best) { return (doubles)SELECT((longs)(x < best), x, best); }
INLINE doubles higher_wide(doubles x, doubles best) { return (doubles)SELECT((longs)(x > best), x, best); }
INLINE bool any(ints mask) { return (((longs)mask)[0] | ((longs)mask)[1]) != 0; }

INLINE doubles load_as_doubles(const void *from) {
    return (doubles){LOAD(float, from), LOAD(float, (const char *)from + sizeof(float))};
}

INLINE ints load_bytes(const char *from) {
    return (ints){(uint8_t)from[0], (uint8_t)from[1], (uint8_t)from[2], (uint8_t)from[3]};
}

INLINE ints load_shorts(const char *from) {
    return (ints){LOAD(uint16_t, from), LOAD(uint16_t, from + 2), LOAD(uint16_t, from + 4), LOAD(uint16_t, from + 6)};
}

INLINE floats load_halves(const char *from) {
    ints bits = load_shorts(from), size = bits & 0x7FFF;
    ints normal = (size << 13) + ((127 - 15) << 23);
    floats denormal = (floats)(normal + (1 << 23)) - 0x1p-14f;
    ints magnitude = SELECT((ints)(size < 0x400), denormal, normal) | ((size >= 0x7C00) & 0x7F800000);
    return (floats)(magnitude | ((bits >= 0x8000) & INT32_MIN));
}

INLINE hashes add_products(hashes sum, ints bits, size_t place) {
    const uint32_t *keys = stats_patterns.keys + place;
    hashes even = (hashes)bits & UINT32_MAX, odd = (hashes)bits >> 32;
    return sum + (hashes){even[0] * keys[0] + odd[0] * keys[1], even[1] * keys[2] + odd[1] * keys[3]};
}

#endif
