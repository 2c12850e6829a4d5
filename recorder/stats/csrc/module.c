/* recorder.stats._kernel: the kernel as Python sees it. _kernel.pyi describes the functions. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "capsule.h"

enum { MOST_GIVEN_DIMS = 64 };

static int thread_limit = 1;

static const char *const DTYPE_NAMES[STATS_DTYPE_COUNT] = {
    [STATS_FLOAT32] = "float32", [STATS_FLOAT16] = "float16", [STATS_BFLOAT16] = "bfloat16",
    [STATS_UINT8] = "uint8", [STATS_INT8] = "int8", [STATS_UINT16] = "uint16",
    [STATS_INT16] = "int16", [STATS_UINT32] = "uint32", [STATS_INT32] = "int32",
    [STATS_UINT64] = "uint64", [STATS_INT64] = "int64", [STATS_FLOAT64] = "float64",
};

static const char *const COMPLEX_NAMES[STATS_DTYPE_COUNT] = {
    [STATS_FLOAT16] = "complex32", [STATS_FLOAT32] = "complex64", [STATS_FLOAT64] = "complex128",
};

/* STATS_DTYPE_COUNT if it is not among them. */
static stats_dtype dtype_named(const char *name, const char *const *names) {
    int dtype = 0;
    while (dtype < STATS_DTYPE_COUNT && !(names[dtype] && strcmp(name, names[dtype]) == 0)) dtype++;
    return (stats_dtype)dtype;
}

static bool measure(const void *data, const stats_plan *plan, stats_measurement *result) {
    int threads = thread_limit;
    if (plan->numel < RELEASE_GIL_ELEMENTS) return stats_measure(data, plan, threads, result);
    PyThreadState *state = PyEval_SaveThread();
    bool complete = stats_measure(data, plan, threads, result);
    PyEval_RestoreThread(state);
    return complete;
}

static bool set_item(PyObject *tuple, Py_ssize_t index, PyObject *item) {
    PyTuple_SET_ITEM(tuple, index, item);
    return item != NULL;
}

static PyObject *as_tuple(const stats_measurement *result) {
    PyObject *tuple = PyTuple_New(4);
    if (tuple && !(set_item(tuple, 0, PyBytes_FromStringAndSize((char *)&result->summary, sizeof result->summary)) &&
                   set_item(tuple, 1, PyLong_FromLong(result->kinds)) &&
                   set_item(tuple, 2, PyFloat_FromDouble(result->peak)) &&
                   set_item(tuple, 3, PyFloat_FromDouble(result->floor))))
        Py_CLEAR(tuple);
    return tuple;
}

static PyObject *measure_dense(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyCapsule_IsValid(args[1], STATS_PLAN_CAPSULE))
        return PyErr_Format(PyExc_TypeError, "measure_dense takes an address and a plan from plan_for");
    const stats_plan *plan = PyCapsule_GetPointer(args[1], STATS_PLAN_CAPSULE);
    const void *data = PyLong_AsVoidPtr(args[0]);
    if (!data && PyErr_Occurred()) return NULL;
    if (!data && plan->numel) return PyErr_Format(PyExc_ValueError, "the tensor has no memory: its address is 0");
    stats_measurement result;
    return measure(data, plan, &result) ? as_tuple(&result) : PyErr_NoMemory();
}

static void free_plan(PyObject *capsule) { PyMem_Free(PyCapsule_GetPointer(capsule, STATS_PLAN_CAPSULE)); }

static bool read_numbers(PyObject *tuple, int64_t *numbers) {
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(tuple); index++) {
        numbers[index] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, index));
        if (numbers[index] == -1 && PyErr_Occurred()) return false;
    }
    return true;
}

static PyObject *plan_for(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    PyObject *sizes, *steps;
    int is_conjugated = 0;
    if (!PyArg_ParseTuple(args, "sO!O!|p", &name, &PyTuple_Type, &sizes, &PyTuple_Type, &steps, &is_conjugated))
        return NULL;
    Py_ssize_t ndim = PyTuple_GET_SIZE(sizes);
    if (ndim != PyTuple_GET_SIZE(steps)) return PyErr_Format(PyExc_ValueError, "shape and strides differ in length");
    if (ndim > MOST_GIVEN_DIMS) Py_RETURN_NONE;
    int64_t shape[MOST_GIVEN_DIMS], strides[MOST_GIVEN_DIMS];
    if (!read_numbers(sizes, shape) || !read_numbers(steps, strides)) return NULL;
    stats_plan plan;
    if (!stats_plan_for(dtype_named(name, DTYPE_NAMES), (int)ndim, shape, strides, &plan) &&
        !stats_complex_plan_for(dtype_named(name, COMPLEX_NAMES), is_conjugated, (int)ndim, shape, strides, &plan))
        Py_RETURN_NONE;
    stats_plan *kept = PyMem_Malloc(sizeof plan);
    if (!kept) return PyErr_NoMemory();
    *kept = plan;
    PyObject *capsule = PyCapsule_New(kept, STATS_PLAN_CAPSULE, free_plan);
    if (!capsule) PyMem_Free(kept);
    return capsule;
}

static int to_address(PyObject *number, void *address) {
    *(const char **)address = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

static int to_number(PyObject *number, void *to) {
    *(int64_t *)to = PyLong_AsLongLong(number);
    if (*(int64_t *)to < 0 && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "a size or a step is negative");
    return !PyErr_Occurred();
}

static bool is_readable(const stats_entries *e) {
    if (e->plan->is_complex && e->numel > INT64_MAX / 2) return false;
    if (!e->plan->numel) return true;
    if (!e->values || !e->count || !e->run || e->plan->numel % e->count) return false;
    if (e->line_starts && (!e->batches || !e->lines || e->count % e->batches)) return false;
    return (e->indices || !e->ndim) && (e->index_size == 4 || e->index_size == 8);
}

static bool read_entries(PyObject *args, stats_entries *e, int *merge) {
    PyObject *plan, *sizes, *steps;
    int is_bool;
#define NUMBER(field) to_number, &e->field
    if (!PyArg_ParseTuple(args, "(O&Op)(O&iO&O&)(O&O&O&O&)(O!O!)(O&O&O&O&)p", to_address, &e->values, &plan, &is_bool,
                          to_address, &e->indices, &e->index_size, NUMBER(index_strides[0]), NUMBER(index_strides[1]),
                          NUMBER(numel), NUMBER(count), NUMBER(run), NUMBER(run_step),
                          &PyTuple_Type, &sizes, &PyTuple_Type, &steps,
                          to_address, &e->line_starts, NUMBER(batches), NUMBER(lines), NUMBER(line_step), merge))
        return false;
#undef NUMBER
    if (!(e->plan = PyCapsule_GetPointer(plan, STATS_PLAN_CAPSULE))) return false;
    e->is_bool = is_bool;
    e->ndim = (int)Py_MIN(PyTuple_GET_SIZE(sizes), STATS_MAX_SPARSE_DIMS);
    if (PyTuple_GET_SIZE(sizes) == e->ndim && PyTuple_GET_SIZE(steps) == e->ndim && is_readable(e))
        return read_numbers(sizes, e->sizes) && read_numbers(steps, e->steps);
    PyErr_SetString(PyExc_ValueError, "the sparse tensor is too large, or its parts do not fit together");
    return false;
}

static PyObject *measure_sparse(PyObject *Py_UNUSED(module), PyObject *args) {
    stats_entries entries;
    stats_measurement result;
    int merge;
    if (!read_entries(args, &entries, &merge)) return NULL;
    /* An entry takes some ten times as long as a dense element. */
    bool is_long = Py_MAX(entries.plan->numel / 10, entries.count) >= RELEASE_GIL_ELEMENTS / 10;
    PyThreadState *state = is_long ? PyEval_SaveThread() : NULL;
    stats_outcome outcome = stats_measure_sparse(&entries, merge, &result);
    if (state) PyEval_RestoreThread(state);
    switch (outcome) {
    case STATS_DONE: return as_tuple(&result);
    case STATS_OUT_OF_ORDER: Py_RETURN_NONE;
    case STATS_BAD_INDEX: return PyErr_Format(PyExc_IndexError, "a sparse tensor's indices do not fit its shape");
    default: return PyErr_NoMemory();
    }
}

static PyObject *set_threads(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "i", &thread_limit)) return NULL;
    Py_RETURN_NONE;
}

static PyObject *choose_instructions(PyObject *Py_UNUSED(module), PyObject *args) {
    int allow_avx2;
    return PyArg_ParseTuple(args, "p", &allow_avx2) ? PyUnicode_FromString(stats_init(allow_avx2)) : NULL;
}

static PyMethodDef FUNCTIONS[] = {
    {"measure_dense", (PyCFunction)(void (*)(void))measure_dense, METH_FASTCALL, NULL},
    {"measure_sparse", measure_sparse, METH_VARARGS, NULL},
    {"plan_for", plan_for, METH_VARARGS, NULL},
    {"set_threads", set_threads, METH_VARARGS, NULL},
    {"choose_instructions", choose_instructions, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef MODULE = {
    PyModuleDef_HEAD_INIT, .m_name = "recorder.stats._kernel", .m_size = -1, .m_methods = FUNCTIONS,
};

PyMODINIT_FUNC PyInit__kernel(void) {
    stats_measure_function exported = measure;
    stats_init(true);
    PyObject *module = PyModule_Create(&MODULE);
    PyObject *capsule = module ? PyCapsule_New((void *)exported, STATS_MEASURE_CAPSULE, NULL) : NULL;
    if (!capsule || PyModule_AddObjectRef(module, "MEASURE", capsule) < 0) Py_CLEAR(module);
    Py_XDECREF(capsule);
    return module;
}
