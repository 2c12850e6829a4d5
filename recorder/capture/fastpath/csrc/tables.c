/* The twin of `still_hold` in twins.py. It compares addresses, and so touches none of the objects. */
#include "twins.h"

Object tables_still_hold(Object Py_UNUSED(module), Object arguments) {
    Object tables, members, member;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyList_Type, &tables, &PyList_Type, &members)) return NULL;
    Py_ssize_t next = 0, count = PyList_GET_SIZE(members);
    for (Py_ssize_t place = 0; place < PyList_GET_SIZE(tables); place++) {
        Object table = PyList_GET_ITEM(tables, place);
        if (!PyDict_Check(table)) return PyErr_Format(PyExc_TypeError, "a table must be a dict");
        for (Py_ssize_t position = 0; PyDict_Next(table, &position, NULL, &member); next++)
            if (next == count || member != PyList_GET_ITEM(members, next)) Py_RETURN_FALSE;
    }
    return PyBool_FromLong(next == count);
}
