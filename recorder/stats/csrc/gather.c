/* Brings strided elements into row-major order, a cache-sized piece at a time. */
#include "internal.h"

typedef uint8_t bytes __attribute__((vector_size(16)));
typedef uint16_t shorts __attribute__((vector_size(16)));
typedef uint32_t words __attribute__((vector_size(16)));
typedef uint64_t longs __attribute__((vector_size(16)));

#ifdef __clang__
#define SHUFFLE(type, ...) (bytes)__builtin_shufflevector((type)a, (type)b, __VA_ARGS__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define SHUFFLE(type, ...) (bytes)__builtin_shuffle((type)a, (type)b, (type){__VA_ARGS__})
#define UNROLLED _Pragma("GCC unroll 16")
#endif

/* Every `size` in this file is a constant once inlined. */
INLINE bytes zip_low(bytes a, bytes b, int size) {
    return size == 8   ? SHUFFLE(longs, 0, 2)
           : size == 4 ? SHUFFLE(words, 0, 4, 1, 5)
           : size == 2 ? SHUFFLE(shorts, 0, 8, 1, 9, 2, 10, 3, 11)
                       : SHUFFLE(bytes, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}

INLINE bytes zip_high(bytes a, bytes b, int size) {
    return size == 8   ? SHUFFLE(longs, 1, 3)
           : size == 4 ? SHUFFLE(words, 2, 6, 3, 7)
           : size == 2 ? SHUFFLE(shorts, 4, 12, 5, 13, 6, 14, 7, 15)
                       : SHUFFLE(bytes, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
}

/* A square whose side is one vector. Zipping the halves log2(side) times transposes it. */
INLINE void transpose_square(const char *from, int64_t from_stride, char *to, int64_t to_stride, int size) {
    const int side = 16 / size;
    bytes rows[16], zipped[16];
    UNROLLED for (int i = 0; i < side; i++) memcpy(&rows[i], from + i * from_stride, 16);
    UNROLLED for (int round = 0; round < __builtin_ctz(side); round++) {
        UNROLLED for (int i = 0; i < side / 2; i++) {
            zipped[2 * i] = zip_low(rows[i], rows[i + side / 2], size);
            zipped[2 * i + 1] = zip_high(rows[i], rows[i + side / 2], size);
        }
        UNROLLED for (int i = 0; i < side; i++) rows[i] = zipped[i];
    }
    UNROLLED for (int i = 0; i < side; i++) memcpy(to + i * to_stride, &rows[i], 16);
}

INLINE void copy_run(const char *from, int64_t stride, int64_t count, char *to, int size) {
    if (stride == size) {
        memcpy(to, from, (size_t)count * size);
    } else if (stride == 0) {
        bytes element;
        memcpy(&element, from, size);
        for (int64_t i = 0; i < count; i++) memcpy(to + i * size, &element, size);
    } else {
        for (int64_t i = 0; i < count; i++) memcpy(to + i * size, from + i * stride, size);
    }
}

/* to[row][column] = from[column][row]. The last square of each side overlaps the one before. */
INLINE void transpose_squares(const char *from, int64_t from_stride, char *to, int64_t to_stride, int64_t rows,
                              int64_t columns, int size) {
    const int side = 16 / size;
    for (int64_t next_row = 0; next_row < rows; next_row += side) {
        for (int64_t next_column = 0; next_column < columns; next_column += side) {
            int64_t row = LESSER(next_row, rows - side), column = LESSER(next_column, columns - side);
            transpose_square(from + column * from_stride + row * size, from_stride,
                             to + row * to_stride + column * size, to_stride, size);
        }
    }
}

/* A tile is a cache line wide both ways. Its lines are first copied side by side: at a stride that is a power of two
 * they would push each other out of the cache before they were used up. */
INLINE void transpose_tiles(const char *from, int64_t from_stride, char *to, int64_t to_stride, int64_t rows,
                            int64_t columns, int size) {
    const int side = CACHE_LINE / size;
    _Alignas(CACHE_LINE) char tile[CACHE_LINE][CACHE_LINE];
    for (int64_t next_column = 0; next_column < columns; next_column += side) {
        for (int64_t next_row = 0; next_row < rows; next_row += side) {
            int64_t row = LESSER(next_row, rows - side), column = LESSER(next_column, columns - side);
            const char *source = from + column * from_stride + row * size;
            for (int line = 0; line < side; line++) {
                __builtin_prefetch((const void *)((uintptr_t)source + (line + side) * from_stride), 0, 2);
                memcpy(tile[line], source + line * from_stride, CACHE_LINE);
            }
            transpose_squares(tile[0], CACHE_LINE, to + row * to_stride + column * size, to_stride, side, side, size);
        }
    }
}

INLINE void transpose(const char *from, int64_t from_stride, char *to, int64_t to_stride, int64_t rows, int64_t columns,
                      int size) {
    int64_t shorter = LESSER(rows, columns) * size;
    if (shorter >= CACHE_LINE) transpose_tiles(from, from_stride, to, to_stride, rows, columns, size);
    else if (shorter >= 16) transpose_squares(from, from_stride, to, to_stride, rows, columns, size);
    else for (int64_t i = 0; i < rows; i++) copy_run(from + i * size, from_stride, columns, to + i * to_stride, size);
}

static void copy_last_dimension(const char *from, const stats_plan *plan, int64_t count, char *to) {
    int64_t stride = plan->strides[plan->ndim - 1];
    switch (plan->itemsize) {
    case 1: copy_run(from, stride, count, to, 1); break;
    case 2: copy_run(from, stride, count, to, 2); break;
    case 4: copy_run(from, stride, count, to, 4); break;
    case 8: copy_run(from, stride, count, to, 8); break;
    default: copy_run(from, stride, count, to, 16); break;
    }
}

/* `rows` indices of the transposed dimension, with every index of the dimensions from `dim` on. */
static void copy_transposed(const char *from, const stats_plan *plan, int dim, int64_t rows, char *to) {
    int64_t stride = plan->strides[dim], count = plan->shape[dim];
    if (dim < plan->ndim - 1) {
        for (int64_t i = 0; i < count; i++)
            copy_transposed(from + i * stride, plan, dim + 1, rows, to + i * plan->inner[dim] * plan->itemsize);
        return;
    }
    int64_t to_stride = plan->inner[plan->transposed_dim] * plan->itemsize;
    switch (plan->itemsize) {
    case 1: transpose(from, stride, to, to_stride, rows, count, 1); break;
    case 2: transpose(from, stride, to, to_stride, rows, count, 2); break;
    case 4: transpose(from, stride, to, to_stride, rows, count, 4); break;
    case 8: transpose(from, stride, to, to_stride, rows, count, 8); break;
    default: transpose(from, stride, to, to_stride, rows, count, 16); break;
    }
}

/* `count` indices of `dim`, with every index of the later dimensions. */
static void copy_box(const char *from, const stats_plan *plan, int dim, int64_t count, char *to) {
    if (dim == plan->ndim - 1) {
        copy_last_dimension(from, plan, count, to);
    } else if (dim == plan->transposed_dim) {
        copy_transposed(from, plan, dim + 1, count, to);
    } else {
        int64_t step = plan->inner[dim] * plan->itemsize;
        for (int64_t i = 0; i < count; i++)
            copy_box(from + i * plan->strides[dim], plan, dim + 1, plan->shape[dim + 1], to + i * step);
    }
}

/* A range is the end of one index of `dim`, a box of whole ones, and the start of another. */
static void copy_range(const char *from, const stats_plan *plan, int dim, int64_t start, int64_t count, char *to) {
    int64_t inner = plan->inner[dim];
    while (count > 0) {
        const char *first = from + start / inner * plan->strides[dim];
        int64_t skipped = start % inner, taken;
        if (skipped == 0 && count >= inner) {
            taken = count - count % inner;
            copy_box(first, plan, dim, count / inner, to);
        } else {
            taken = LESSER(count, inner - skipped);
            copy_range(first, plan, dim + 1, skipped, taken, to);
        }
        start += taken;
        count -= taken;
        to += taken * plan->itemsize;
    }
}

/* The imaginary part's sign is the last bit of an element. */
static void conjugate(char *elements, int64_t count, int size) {
    bytes signs = {0}, some;
    for (int last = size - 1; last < 16; last += size) signs[last] = 0x80;
    int64_t done = 0, end = count * size;
    for (; done + 16 <= end; done += 16) {
        memcpy(&some, elements + done, 16);
        some ^= signs;
        memcpy(elements + done, &some, 16);
    }
    for (; done < end; done += size) ((uint8_t *)elements)[done + size - 1] ^= 0x80;
}

void stats_gather(const char *data, const stats_plan *plan, int64_t start, int64_t count, char *to) {
    copy_range(data, plan, 0, start, count, to);
    if (plan->is_conjugated) conjugate(to, count, plan->itemsize);
}
