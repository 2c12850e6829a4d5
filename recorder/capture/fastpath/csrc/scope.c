#include "scope.h"

void scope_open(Scope *s) {
    s->failed = false;
    s->count = 0;
    s->room = SCOPE_INLINE_OBJECTS;
    s->objects = s->inline_objects;
}

Object scope_close(Scope *s, Object result) {
    result = s->failed ? NULL : Py_NewRef(result);
    while (s->count) Py_DECREF(s->objects[--s->count]);
    if (s->objects != s->inline_objects) PyMem_Free(s->objects);
    return result;
}

static Object fail(Scope *s, Object error_type, const char *message) {
    if (!s->failed) PyErr_SetString(error_type, message);
    s->failed = true;
    return NULL;
}

static bool grow(Scope *s) {
    Object *objects = PyMem_Malloc(2 * (size_t)s->room * sizeof(Object));
    if (!objects) return false;
    memcpy(objects, s->objects, (size_t)s->count * sizeof(Object));
    if (s->objects != s->inline_objects) PyMem_Free(s->objects);
    s->objects = objects;
    s->room *= 2;
    return true;
}

Object own_rarely(Scope *s, Object new_reference) {
    if (!new_reference) {
        s->failed = true;
        return NULL;
    }
    if (s->count == s->room && !grow(s)) {
        Py_DECREF(new_reference);
        return fail(s, PyExc_MemoryError, "no memory left");
    }
    return s->objects[s->count++] = new_reference;
}

bool forgive(Scope *s, Object error_type) {
    if (!s->failed || !PyErr_ExceptionMatches(error_type)) return false;
    PyErr_Clear();
    s->failed = false;
    return true;
}

Object take_error(Scope *s) {
    if (!s->failed) return NULL;
    Object type, error, traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    s->failed = false;
    return own(s, error);
}

void raise_again(Scope *s, Object error) {
    PyErr_Restore(Py_NewRef(Py_TYPE(error)), Py_NewRef(error), PyException_GetTraceback(error));
    s->failed = true;
}

static bool can_use(Scope *s, Object name) {
    if (!name) s->failed = true;
    return !s->failed;
}

Object call_function(Scope *s, Object function, const Object *arguments, size_t count) {
    return s->failed ? NULL : own(s, PyObject_Vectorcall(function, arguments, count, NULL));
}

Object call_method(Scope *s, Object name, const Object *self_and_arguments, size_t count) {
    return can_use(s, name) ? own(s, PyObject_VectorcallMethod(name, self_and_arguments, count, NULL)) : NULL;
}

Object call_definition(Scope *s, Object name, const Object *self_and_arguments, size_t count) {
    if (!can_use(s, name)) return NULL;
    Object function = own(s, PyObject_GetAttr((Object)Py_TYPE(self_and_arguments[0]), name));
    return call_function(s, function, self_and_arguments, count);
}

bool truth(Scope *s, Object object) {
    if (s->failed || object == Py_False || object == Py_None) return false;
    int answer = object == Py_True ? 1 : PyObject_IsTrue(object);
    if (answer < 0) s->failed = true;
    return answer > 0;
}

int64_t integer(Scope *s, Object object) {
    int64_t number = s->failed ? 0 : PyLong_AsLongLong(object);
    if (number == -1 && PyErr_Occurred()) s->failed = true;
    return s->failed ? 0 : number;
}

double real(Scope *s, Object object) {
    double number = s->failed ? 0 : PyFloat_AsDouble(object);
    if (number == -1 && PyErr_Occurred()) s->failed = true;
    return s->failed ? 0 : number;
}

Object boxed(Scope *s, int64_t number) { return s->failed ? NULL : own(s, PyLong_FromLongLong(number)); }

Py_ssize_t length(Scope *s, Object list_or_tuple) {
    if (!s->failed && (PyList_Check(list_or_tuple) || PyTuple_Check(list_or_tuple))) return Py_SIZE(list_or_tuple);
    fail(s, PyExc_TypeError, "expected a list or a tuple");
    return 0;
}

Object item(Scope *s, Object list_or_tuple, Py_ssize_t index) {
    if (index < 0 || index >= length(s, list_or_tuple)) return fail(s, PyExc_IndexError, "index out of range");
    return hold(s, PySequence_Fast_GET_ITEM(list_or_tuple, index));
}

Object new_tuple(Scope *s, const Object *items, size_t count) {
    Object tuple = s->failed ? NULL : own(s, PyTuple_New((Py_ssize_t)count));
    for (size_t index = 0; tuple && index < count; index++) PyTuple_SET_ITEM(tuple, index, Py_NewRef(items[index]));
    return tuple;
}

Object new_list(Scope *s, const Object *items, size_t count) {
    Object list = s->failed ? NULL : own(s, PyList_New((Py_ssize_t)count));
    for (size_t index = 0; list && index < count; index++) PyList_SET_ITEM(list, index, Py_NewRef(items[index]));
    return list;
}

Object new_dict(Scope *s) { return s->failed ? NULL : own(s, PyDict_New()); }

void append(Scope *s, Object list, Object object) {
    if (!s->failed && PyList_Append(list, object) < 0) s->failed = true;
}

Object find(Scope *s, Object dict, Object key) {
    Object found = s->failed ? NULL : PyDict_GetItemWithError(dict, key);
    return found || PyErr_Occurred() ? hold(s, found) : NULL;
}

void store(Scope *s, Object dict, Object key, Object value) {
    if (!s->failed && PyDict_SetItem(dict, key, value) < 0) s->failed = true;
}

void extend(Scope *s, Object bytearray, const void *bytes, size_t size) {
    if (!s->failed && !PyByteArray_Check(bytearray)) fail(s, PyExc_TypeError, "expected a bytearray");
    if (s->failed || !size) return;
    Py_ssize_t end = PyByteArray_GET_SIZE(bytearray);
    if (PyByteArray_Resize(bytearray, end + (Py_ssize_t)size) < 0) s->failed = true;
    else memcpy(PyByteArray_AS_STRING(bytearray) + end, bytes, size);
}
