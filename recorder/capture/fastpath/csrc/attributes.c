/* Attributes by where they were last found, which takes a fraction of the time of looking up their name. */
#include "scope.h"

#include <structmember.h>

static void learn(Scope *s, Attribute *attribute, PyTypeObject *type) {
    if (!attribute->name && !(attribute->name = PyUnicode_InternFromString(attribute->text))) {
        s->failed = true;
        return;
    }
    Object in_class = own(s, PyObject_GetAttr((Object)type, attribute->name));
    if (!in_class && !forgive(s, PyExc_AttributeError)) return;
    bool is_member = in_class && Py_IS_TYPE(in_class, &PyMemberDescr_Type);
    PyMemberDef *member = is_member ? ((PyMemberDescrObject *)in_class)->d_member : NULL;
    bool has_plain_dict = type->tp_dictoffset && type->tp_getattro == PyObject_GenericGetAttr;
    attribute->home = member && member->type == T_OBJECT_EX ? IN_SLOT : !in_class && has_plain_dict ? IN_DICT : ELSEWHERE;
    attribute->place = attribute->home == IN_SLOT ? member->offset : 0;
    Py_INCREF(type);
    Py_XSETREF(attribute->type, type);
}

static inline bool knows(Scope *s, Object object, Attribute *attribute) {
    if (!s->failed && Py_TYPE(object) != attribute->type) learn(s, attribute, Py_TYPE(object));
    return !s->failed;
}

static inline Object *slot_of(Object object, const Attribute *attribute) {
    return (Object *)((char *)object + attribute->place);
}

/* Instances of one class fill their dicts in one order, so the search seldom takes a second step. */
static Object from_dict(Object object, Attribute *attribute) {
    Object dict = PyObject_GenericGetDict(object, NULL), key, value;
    if (!dict) return PyErr_Clear(), NULL;
    Py_DECREF(dict); /* the object holds it */
    Py_ssize_t next = attribute->place;
    if (PyDict_Next(dict, &next, &key, &value) && key == attribute->name) return value;
    for (attribute->place = next = 0; PyDict_Next(dict, &next, &key, &value); attribute->place = next)
        if (key == attribute->name) return value;
    return NULL;
}

/* Borrowed, so only for a number or a truth value that is taken at once. */
static inline Object peek(Scope *s, Object object, Attribute *attribute) {
    if (!knows(s, object, attribute)) return NULL;
    Object found = attribute->home == IN_SLOT   ? *slot_of(object, attribute)
                   : attribute->home == IN_DICT ? from_dict(object, attribute)
                                                : NULL;
    return found ?: own(s, PyObject_GetAttr(object, attribute->name));
}

Object get_attribute(Scope *s, Object object, Attribute *attribute) { return hold(s, peek(s, object, attribute)); }

int64_t get_integer(Scope *s, Object object, Attribute *attribute) { return integer(s, peek(s, object, attribute)); }

bool get_truth(Scope *s, Object object, Attribute *attribute) { return truth(s, peek(s, object, attribute)); }

void set_attribute(Scope *s, Object object, Attribute *attribute, Object value) {
    if (!knows(s, object, attribute)) return;
    if (attribute->home == IN_SLOT) Py_XSETREF(*slot_of(object, attribute), Py_NewRef(value));
    else if (PyObject_SetAttr(object, attribute->name, value) < 0) s->failed = true;
}

Object new_object(Scope *s, Object type) {
    return s->failed ? NULL : own(s, ((PyTypeObject *)type)->tp_alloc((PyTypeObject *)type, 0));
}

Object get_described(Scope *s, Object object, Object descriptor) {
    return s->failed ? NULL : own(s, Py_TYPE(descriptor)->tp_descr_get(descriptor, object, (Object)Py_TYPE(object)));
}
