/* recorder.capture.fastpath._twins: the twins as Python sees them. Each but `cpu_norms` and `still_hold` takes first the object that it is a method of. */
#include "twins.h"

struct Bound bound;

typedef Object (*Twin)(Scope *s, const Object *a);

enum { MOST_ARGUMENTS = 6 };

static Object handle(Scope *s, const Object *a) { return observer_handle(s, a[0], a[1], a[2], a[3]); }

static Object _write_row(Scope *s, const Object *a) {
    char *rows;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(a[2], &rows, &size) < 0) return own(s, NULL);
    return writer_write_row(s, a[0], a[1], rows, (size_t)size, (int)integer(s, a[3]));
}

static Object site_of(Scope *s, const Object *a) { return sites_site_of(s, a[0], a[1]); }

static Object read_value(Scope *s, const Object *a) { return values_read(s, a[0], a[1], !a[2] || truth(s, a[2])); }

static Object written(Scope *s, const Object *a) {
    return a[2] ? DEFINITION(s, "written", a[0], a[1], a[2]) : values_written(s, a[0], a[1]);
}

static Object returned(Scope *s, const Object *a) {
    bool is_made;
    Object value = values_returned(s, a[0], a[1], a[2], a[3], a[4], &is_made);
    return TUPLE(s, value, as_bool(is_made));
}

static Object _locate(Scope *s, const Object *a) {
    Location at;
    if (!values_locate(s, a[0], a[1], &at)) return DEFINITION(s, "_locate", a[0], a[1]);
    return TUPLE(s, at.tensor, at.memory, at.storage, at.layout, at.offset);
}

static Object _run_unobserved(Scope *s, const Object *a) { return gate_run_unobserved(s, a[0], a[1], a[2]); }

static Object add(Scope *s, const Object *a) {
    return marks_add(s, a[0], a[1], a[2], a[3], a[4] ? (int)integer(s, a[4]) : 0, a[5] ? integer(s, a[5]) : NO_TEXT);
}

static Object _add_gradients(Scope *s, const Object *a) { return autograd_add_gradients(s, a[0], a[1], a[2], a[3]); }

/* The method's name, its twin, and its least and most arguments. */
#define TWINS(X)                                                                                              \
    X("handle", handle, 4, 4) X("_write_row", _write_row, 4, 4) X("site_of", site_of, 2, 2)                   \
    X("read", read_value, 2, 3) X("written", written, 2, 3) X("returned", returned, 5, 5) X("add", add, 4, 6) \
    X("_locate", _locate, 2, 2) X("_add_gradients", _add_gradients, 4, 4) X("_run_unobserved", _run_unobserved, 3, 3)

static Object run(Twin twin, const Object *given, Py_ssize_t count) {
    Object arguments[MOST_ARGUMENTS] = {NULL}; /* one that was left out stays NULL */
    memcpy(arguments, given, (size_t)count * sizeof(Object));
    Scope scope;
    scope_open(&scope);
    return scope_close(&scope, twin(&scope, arguments));
}

/* For a call with keywords, or with other arguments than the twin knows. */
static Object run_definition(const char *name, const Object *given, Py_ssize_t count, Object keywords) {
    if (!count) return PyErr_Format(PyExc_TypeError, "%s needs the object that it is a method of", name);
    Object definition = PyObject_GetAttrString((Object)Py_TYPE(given[0]), name);
    Object result = definition ? PyObject_Vectorcall(definition, given, (size_t)count, keywords) : NULL;
    Py_XDECREF(definition);
    return result;
}

#define ENTRY_POINT(name, twin, least, most)                                                                   \
    static Object enter_##twin(Object Py_UNUSED(module), const Object *given, Py_ssize_t count, Object keywords) { \
        bool is_usual = bound.measure && !keywords && least <= count && count <= most;                         \
        return is_usual ? run(twin, given, count) : run_definition(name, given, count, keywords);              \
    }
TWINS(ENTRY_POINT)

static Object bind(Object Py_UNUSED(module), Object objects) {
#define TAKE(name) if (!(bound.name = PyMapping_GetItemString(objects, #name))) return NULL;
    BOUND_OBJECTS(TAKE)
    bool has_exchange = PyCapsule_IsValid(bound.exchange, DLPACK_CAPSULE);
    const Exchange *exchange = has_exchange ? PyCapsule_GetPointer(bound.exchange, DLPACK_CAPSULE) : NULL;
    bound.describe = exchange && exchange->major_version == DLPACK_MAJOR_VERSION ? exchange->describe : NULL;
    bound.measure = (stats_measure_function)PyCapsule_Import(STATS_MEASURE_CAPSULE, 0);
    return bound.measure ? Py_NewRef(Py_None) : NULL;
}

#define LISTED(name, twin, least, most) {name, (PyCFunction)(void (*)(void))enter_##twin, METH_FASTCALL | METH_KEYWORDS, NULL},
static PyMethodDef FUNCTIONS[] = {
    TWINS(LISTED){"bind", bind, METH_O, NULL}, {"cpu_norms", measuring_cpu_norms, METH_O, NULL},
    {"still_hold", tables_still_hold, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL},
};

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "recorder.capture.fastpath._twins", .m_size = -1, .m_methods = FUNCTIONS};

PyMODINIT_FUNC PyInit__twins(void) { return PyModule_Create(&MODULE); }
