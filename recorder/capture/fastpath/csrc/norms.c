/* The twin of `norms` in watching/measuring.py, for contiguous float32 tensors on the CPU. */
#include <math.h>

#include "twins.h"

/* Enough lanes to keep up with memory. A lane adds few terms before it joins the sum in double. */
enum { LANES = 4, VECTORS = 4, ROW = LANES * VECTORS, ROWS_PER_BLOCK = 128 };

typedef float floats __attribute__((vector_size(LANES * sizeof(float))));

typedef struct {
    const char *data; /* NULL for a tensor that is left to torch */
    int64_t count;
    double norm;
} Span;

static double squares_of_rows(const char *left, const char *right, int64_t rows) {
    floats sums[2 * VECTORS] = {{0}}, x, y;
    for (int64_t row = 0; row < rows; row++)
#pragma GCC unroll 4
        for (int vector = 0; vector < VECTORS; vector++, left += sizeof x, right += sizeof y) {
            memcpy(&x, left, sizeof x); /* a tensor need not be aligned */
            memcpy(&y, right, sizeof y);
            sums[vector] += x * x;
            sums[VECTORS + vector] += y * y;
        }
    for (int vector = 1; vector < 2 * VECTORS; vector++) sums[0] += sums[vector];
    return (double)sums[0][0] + sums[0][1] + sums[0][2] + sums[0][3];
}

/* Reads both halves side by side, since memory serves two streams faster than one. */
static double norm_of(const char *data, int64_t count) {
    const int64_t row_size = ROW * sizeof(float), rows = count / (2 * ROW);
    double sum = 0;
    for (int64_t row = 0; row < rows; row += ROWS_PER_BLOCK) {
        int64_t block = rows - row < ROWS_PER_BLOCK ? rows - row : ROWS_PER_BLOCK;
        sum += squares_of_rows(data + row * row_size, data + (rows + row) * row_size, block);
    }
    float rest[2][ROW] = {{0}};
    memcpy(rest, data + 2 * rows * row_size, (size_t)(count % (2 * ROW)) * sizeof(float));
    return sqrt(sum + squares_of_rows((const char *)rest[0], (const char *)rest[1], 1));
}

/* Empty for any other tensor, and for one whose storage has been freed. */
static Span contiguous_floats(Scope *s, Object tensor) {
    if (!is_plain(tensor) || !truth(s, get_described(s, tensor, bound.is_cpu))) return (Span){0};
    if (get_described(s, tensor, bound.dtype) != bound.float32) return (Span){0};
    Object memory = CALL(s, bound.untyped_storage, tensor);
    int64_t address = integer(s, CALL(s, bound.data_ptr, memory));
    int64_t offset = integer(s, CALL(s, bound.storage_offset, tensor));
    int64_t count = integer(s, CALL(s, bound.numel, tensor));
    bool fits = count <= integer(s, CALL(s, bound.nbytes, memory)) / (int64_t)sizeof(float) - offset;
    bool is_contiguous = truth(s, CALL(s, bound.is_contiguous, tensor));
    if (forgive(s, PyExc_RuntimeError) || s->failed || !address || !fits || !is_contiguous) return (Span){0};
    return (Span){.data = (const char *)(uintptr_t)address + offset * (int64_t)sizeof(float), .count = count};
}

/* All tensors are located before any is read, since reading a large one drives torch's code out of the cache. */
static Object cpu_norms(Scope *s, Object tensors) {
    Py_ssize_t count = length(s, tensors);
    Span *spans = PyMem_Calloc((size_t)count, sizeof(Span));
    if (!spans) return own(s, PyErr_NoMemory());
    int64_t elements = 0;
    for (Py_ssize_t place = 0; place < count; place++) {
        spans[place] = contiguous_floats(s, item(s, tensors, place));
        elements += spans[place].count;
    }
    PyThreadState *state = elements < RELEASE_GIL_ELEMENTS ? NULL : PyEval_SaveThread();
    /* Backwards, since an optimizer goes forwards: so the two meet in the cache. */
    for (Span *span = spans + count; span != spans;)
        if ((--span)->data) span->norm = norm_of(span->data, span->count);
    if (state) PyEval_RestoreThread(state);
    Object norms = new_list(s, NULL, 0);
    for (Span *span = spans; span != spans + count && !s->failed; span++)
        append(s, norms, span->data ? own(s, PyFloat_FromDouble(span->norm)) : Py_None);
    PyMem_Free(spans);
    return norms;
}

Object measuring_cpu_norms(Object Py_UNUSED(module), Object tensors) {
    if (!bound.measure) return PyErr_Format(PyExc_RuntimeError, "`bind` has not been called");
    Scope scope;
    scope_open(&scope);
    return scope_close(&scope, cpu_norms(&scope, tensors));
}
