/* The twin of `Gate._run_unobserved` in gate.py, with `Unobserved` from private.py.
 * No Python code runs while it switches torch's state, so Ctrl-C cannot leave that switched. */
#include "twins.h"

static Object enter(Scope *s, Object guard_type) {
    Object guard = CALL(s, guard_type);
    return METHOD(s, "__enter__", guard) ? guard : NULL;
}

static void leave(Scope *s, Object guard) {
    if (guard) METHOD(s, "__exit__", guard, Py_None, Py_None, Py_None);
}

Object gate_run_unobserved(Scope *s, Object gate, Object action, Object args) {
    Object lock = GET(s, gate, "lock");
    if (!METHOD(s, "acquire", lock)) return NULL;
    bool grad_was_enabled = truth(s, CALL(s, bound.is_grad_enabled));
    Object no_function = enter(s, bound.DisableTorchFunction), no_dispatch = enter(s, bound.DisableTorchDispatch);
    if (grad_was_enabled) CALL(s, bound.set_grad_enabled, Py_False);
    if (!s->failed) own(s, PyObject_CallObject(action, args));
    Object error = take_error(s);
    if (grad_was_enabled) CALL(s, bound.set_grad_enabled, Py_True);
    leave(s, no_dispatch);
    leave(s, no_function);
    METHOD(s, "release", lock);
    if (error && !s->failed) raise_again(s, error);
    return Py_None;
}
