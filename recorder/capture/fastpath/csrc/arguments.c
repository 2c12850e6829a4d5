/* The twin of `split` in arguments.py. */
#include "twins.h"

static Object key_of(Scope *s, Object argument, Object tensors, Object scalars) {
    if (s->failed) return NULL;
    if (is_plain(argument)) {
        append(s, tensors, argument);
        return bound.tensor_key;
    }
    if (PyFloat_CheckExact(argument)) {
        append(s, scalars, argument);
        return bound.float_key;
    }
    if (PyBool_Check(argument)) return argument == Py_True ? bound.true_key : bound.false_key;
    if (PyList_CheckExact(argument) || PyTuple_CheckExact(argument)) return split(s, argument, tensors, scalars);
    if (find(s, bound.own_keys, (Object)Py_TYPE(argument))) return argument;
    return item(s, CALL(s, bound.split, TUPLE(s, argument), tensors, scalars), 0);
}

Object split(Scope *s, Object arguments, Object tensors, Object scalars) {
    if (s->failed || Py_EnterRecursiveCall(" in an op's arguments")) return own(s, NULL);
    Py_ssize_t count = length(s, arguments);
    Object key = s->failed ? NULL : own(s, PyTuple_New(count));
    for (Py_ssize_t place = 0; key && place < count; place++)
        PyTuple_SET_ITEM(key, place, Py_XNewRef(key_of(s, item(s, arguments, place), tensors, scalars)));
    Py_LeaveRecursiveCall();
    return s->failed ? NULL : key;
}
