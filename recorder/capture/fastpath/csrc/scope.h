/* Python's C API without reference counting or error checks at each call, so that a twin reads like its definition.
 *
 * A scope owns every object that these functions return, until the call from Python ends. After the first error they
 * all do nothing and return NULL, 0 or false, and `scope_close` raises that error.
 */
#ifndef NANANALYZE_SCOPE_H
#define NANANALYZE_SCOPE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

typedef PyObject *Object;

enum { SCOPE_INLINE_OBJECTS = 256 };

typedef struct {
    bool failed;
    Py_ssize_t count, room;
    Object *objects;
    Object inline_objects[SCOPE_INLINE_OBJECTS];
} Scope;

void scope_open(Scope *s);
Object scope_close(Scope *s, Object result); /* a new reference to the result, or NULL */
Object own_rarely(Scope *s, Object new_reference);

/* NULL is an error. */
static inline Object own(Scope *s, Object new_reference) {
    if (!new_reference || s->count == s->room) return own_rarely(s, new_reference);
    return s->objects[s->count++] = new_reference;
}

static inline Object hold(Scope *s, Object borrowed) { return s->failed ? NULL : own(s, Py_XNewRef(borrowed)); }

bool forgive(Scope *s, Object error_type); /* clears an error of that type, and says whether there was one */
Object take_error(Scope *s);               /* clears any error and returns it, or NULL */
void raise_again(Scope *s, Object error);

/* One place in the code that uses an attribute. It remembers where the last class that it met keeps it. */
typedef struct {
    const char *text;
    Object name;
    PyTypeObject *type;
    enum { ELSEWHERE, IN_SLOT, IN_DICT } home;
    Py_ssize_t place; /* the slot's offset, or the position in the dict */
} Attribute;

Object get_attribute(Scope *s, Object object, Attribute *attribute);
int64_t get_integer(Scope *s, Object object, Attribute *attribute);
bool get_truth(Scope *s, Object object, Attribute *attribute);
void set_attribute(Scope *s, Object object, Attribute *attribute, Object value);
Object new_object(Scope *s, Object type); /* with no slot set */
Object get_described(Scope *s, Object object, Object descriptor);

Object call_function(Scope *s, Object function, const Object *arguments, size_t count);
Object call_method(Scope *s, Object name, const Object *self_and_arguments, size_t count);
Object call_definition(Scope *s, Object name, const Object *self_and_arguments, size_t count);

bool truth(Scope *s, Object object);
int64_t integer(Scope *s, Object object);
double real(Scope *s, Object object);
Object boxed(Scope *s, int64_t number);

Py_ssize_t length(Scope *s, Object list_or_tuple);
Object item(Scope *s, Object list_or_tuple, Py_ssize_t index);
Object new_tuple(Scope *s, const Object *items, size_t count);
Object new_list(Scope *s, const Object *items, size_t count);
Object new_dict(Scope *s);
void append(Scope *s, Object list, Object object);
Object find(Scope *s, Object dict, Object key); /* NULL, with no error, for a missing key */
void store(Scope *s, Object dict, Object key, Object value);
void extend(Scope *s, Object bytearray, const void *bytes, size_t size);

#define NAME(text) __extension__({ static Object name_; name_ ? name_ : (name_ = PyUnicode_InternFromString(text)); })
#define OBJECTS(...) (Object[]){__VA_ARGS__}, sizeof((Object[]){__VA_ARGS__}) / sizeof(Object)

#define ATTRIBUTE(name) __extension__({ static Attribute attribute_ = {.text = name}; &attribute_; })

#define GET(s, object, name) get_attribute(s, object, ATTRIBUTE(name))
#define GET_INTEGER(s, object, name) get_integer(s, object, ATTRIBUTE(name))
#define GET_TRUTH(s, object, name) get_truth(s, object, ATTRIBUTE(name))
#define SET(s, object, name, value) set_attribute(s, object, ATTRIBUTE(name), value)
#define TUPLE(s, ...) new_tuple(s, OBJECTS(__VA_ARGS__))
#define LIST(s, ...) new_list(s, OBJECTS(__VA_ARGS__))
#define CALL(s, function, ...) call_function(s, function, OBJECTS(__VA_ARGS__))
#define METHOD(s, name, ...) call_method(s, NAME(name), OBJECTS(__VA_ARGS__))
/* The method as the object's class defines it, in Python: how a twin hands back a case that is not its own. */
#define DEFINITION(s, name, ...) call_definition(s, NAME(name), OBJECTS(__VA_ARGS__))

#endif
