/* The twin of `norms` in watching/measuring.py, for contiguous float32 tensors on the CPU. */
#include <math.h>

#include "twins.h"

/* Enough lanes to keep up with memory. A lane adds few terms before it joins the sum in double. */
enum { LANES = 4, VECTORS = 8, ROW = LANES * VECTORS, ROWS_PER_BLOCK = 128 };

typedef float floats __attribute__((vector_size(LANES * sizeof(float))));

static double squares_of_rows(const char *data, int64_t rows) {
    floats sums[VECTORS] = {{0}}, x;
    for (int64_t row = 0; row < rows; row++)
#pragma GCC unroll 8
        for (int vector = 0; vector < VECTORS; vector++, data += sizeof x) {
            memcpy(&x, data, sizeof x); /* a tensor need not be aligned */
            sums[vector] += x * x;
        }
    for (int vector = 1; vector < VECTORS; vector++) sums[0] += sums[vector];
    return (double)sums[0][0] + sums[0][1] + sums[0][2] + sums[0][3];
}

static double norm_of(const char *data, int64_t count) {
    double sum = 0;
    while (count >= ROW) {
        int64_t rows = count / ROW < ROWS_PER_BLOCK ? count / ROW : ROWS_PER_BLOCK;
        sum += squares_of_rows(data, rows);
        data += rows * ROW * sizeof(float);
        count -= rows * ROW;
    }
    float last_row[ROW] = {0};
    memcpy(last_row, data, (size_t)count * sizeof(float));
    return sqrt(sum + squares_of_rows((const char *)last_row, 1));
}

/* NULL for any other tensor, and for one whose storage has been freed. */
static const char *contiguous_floats(Scope *s, Object tensor, int64_t *count) {
    if (!is_plain(tensor) || !truth(s, get_described(s, tensor, bound.is_cpu))) return NULL;
    if (get_described(s, tensor, bound.dtype) != bound.float32) return NULL;
    Object memory = CALL(s, bound.untyped_storage, tensor);
    int64_t address = integer(s, CALL(s, bound.data_ptr, memory));
    int64_t offset = integer(s, CALL(s, bound.storage_offset, tensor));
    *count = integer(s, CALL(s, bound.numel, tensor));
    bool fits = *count <= integer(s, CALL(s, bound.nbytes, memory)) / (int64_t)sizeof(float) - offset;
    bool is_contiguous = truth(s, CALL(s, bound.is_contiguous, tensor));
    if (forgive(s, PyExc_RuntimeError) || s->failed || !address || !fits || !is_contiguous) return NULL;
    return (const char *)(uintptr_t)address + offset * (int64_t)sizeof(float);
}

static Object cpu_norm(Scope *s, Object tensor) {
    int64_t count;
    const char *data = contiguous_floats(s, tensor, &count);
    if (!data) return Py_None;
    PyThreadState *state = count < RELEASE_GIL_ELEMENTS ? NULL : PyEval_SaveThread();
    double norm = norm_of(data, count);
    if (state) PyEval_RestoreThread(state);
    return own(s, PyFloat_FromDouble(norm));
}

Object measuring_cpu_norm(Object Py_UNUSED(module), Object tensor) {
    if (!bound.measure) Py_RETURN_NONE;
    Scope scope;
    scope_open(&scope);
    return scope_close(&scope, cpu_norm(&scope, tensor));
}
