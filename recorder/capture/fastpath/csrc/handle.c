/* The twin of `Observer.handle` in observer.py, for an ordinary operator in a form that has been seen before. */
#include "twins.h"

/* Runs `begin`, or with a result `finish`, under the lock. False after a fault, which is reported and not raised. */
static bool keep_books(Scope *s, Object gate, Object writer, Object call, Object result) {
    Object lock = GET(s, gate, "lock");
    if (!METHOD(s, "acquire", lock)) return false;
    Scope books; /* of its own, so that nothing that it holds outlives this part */
    scope_open(&books);
    if (result) writer_finish(&books, writer, call, result);
    else writer_begin(&books, writer, call);
    Object error = hold(s, take_error(&books) ?: Py_None);
    Py_XDECREF(scope_close(&books, Py_None));
    METHOD(s, "release", lock);
    if (error == Py_None || s->failed) return !s->failed;
    if (PyErr_GivenExceptionMatches(error, PyExc_Exception)) METHOD(s, "report_fault", gate, error);
    else raise_again(s, error);
    return false;
}

static bool runs_bare(Scope *s, Object operator, Object call) {
    Object inputs = GET(s, call, "inputs");
    for (Py_ssize_t place = 0; place < length(s, inputs); place++)
        if (!GET_TRUTH(s, GET(s, item(s, inputs, place), "layout"), "is_plain")) return false;
    return GET_TRUTH(s, operator, "runs_bare");
}

static Object quickest_function(Scope *s, Object operator, Object args) {
    Object method = GET(s, operator, "method");
    return truth(s, method) && length(s, args) && is_plain(item(s, args, 0)) ? method : GET(s, operator, "call");
}

static Object run_once(Scope *s, Object operator, Object call, Object args, Object kwargs) {
    Object function = runs_bare(s, operator, call) ? quickest_function(s, operator, args) : NULL;
    return function ? own(s, PyObject_Call(function, args, kwargs)) : CALL(s, bound.run_with_keys, operator, args, kwargs);
}

static Object run_op(Scope *s, Object gate, Object writer, Object operator, Object call, Object args, Object kwargs) {
    Object result = run_once(s, operator, call, args, kwargs);
    Object error = s->failed && PyErr_ExceptionMatches(bound.OutOfMemoryError) ? take_error(s) : NULL;
    if (error && truth(s, METHOD(s, "frees_memory_for", writer, call))) result = run_once(s, operator, call, args, kwargs);
    else if (error && !s->failed) raise_again(s, error);
    error = s->failed && PyErr_ExceptionMatches(PyExc_Exception) ? take_error(s) : NULL;
    if (error) {
        METHOD(s, "safely", gate, GET(s, writer, "refuse"), call);
        if (!s->failed) raise_again(s, error);
    }
    return result;
}

Object observer_handle(Scope *s, Object observer, Object func, Object args, Object kwargs) {
    Object gate = GET(s, observer, "_gate"), writer = GET(s, observer, "_writer");
    Object operator = find(s, GET(s, observer, "_operators"), boxed(s, (int64_t)(uintptr_t)func));
    bool is_usual = operator && PyTuple_CheckExact(args) && PyDict_CheckExact(kwargs) &&
                    GET_TRUTH(s, operator, "is_ordinary") && GET_TRUTH(s, gate, "is_recording");
    Object call = is_usual ? writer_new_call(s, operator, args, kwargs) : NULL;
    forgive(s, PyExc_Exception); /* the definition will meet it again, and report it */
    if (!call) return DEFINITION(s, "handle", observer, func, args, kwargs);
    if (!keep_books(s, gate, writer, call, NULL)) return CALL(s, bound.run_with_keys, operator, args, kwargs);
    Object before_op = GET(s, gate, "before_op");
    if (before_op != Py_None) CALL(s, before_op, GET(s, operator, "name"));
    if (s->failed) return NULL;
    Object result = run_op(s, gate, writer, operator, call, args, kwargs);
    keep_books(s, gate, writer, call, result);
    return result;
}
