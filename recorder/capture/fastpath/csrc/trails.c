/* The twin of `Trails.concerns` in trails.py. */
#include "twins.h"

static void mark_results(Scope *s, Object outputs, int64_t latest) {
    for (Py_ssize_t place = 0; place < length(s, outputs); place++) {
        Object value = item(s, outputs, place);
        if (!GET_TRUTH(s, GET(s, value, "layout"), "is_inexact")) continue;
        Object storage = CALL(s, GET(s, value, "storage"));
        if (storage != Py_None && GET_INTEGER(s, storage, "model_pass") < latest) SET(s, storage, "model_pass", boxed(s, latest));
    }
}

bool trails_concerns(Scope *s, Object trails, Object call) {
    Object tensors = GET(s, call, "tensors"), inputs = GET(s, call, "inputs"), access = GET(s, GET(s, call, "form"), "access");
    bool is_concerned = GET_TRUTH(s, GET(s, trails, "_meetings"), "is_alert") ||
                        GET_TRUTH(s, GET(s, trails, "_backlog"), "is_pending");
    int64_t latest = 0;
    for (Py_ssize_t place = 0; place < length(s, inputs); place++) {
        Object value = item(s, inputs, place), storage = CALL(s, GET(s, value, "storage"));
        if (storage == Py_None) continue;
        int64_t pass = GET_INTEGER(s, storage, "model_pass");
        if (!pass && requires_grad(s, item(s, tensors, place))) {
            SET(s, storage, "model_pass", bound.weight);
            pass = integer(s, bound.weight);
        }
        if (pass > latest && integer(s, item(s, access, place)) & OPERAND_READ) latest = pass;
        is_concerned = is_concerned || GET(s, storage, "trail") != Py_None || value_is_non_finite(s, value);
    }
    if (latest) {
        int64_t running = GET_INTEGER(s, GET(s, trails, "_trained"), "number");
        mark_results(s, GET(s, call, "outputs"), latest < running ? latest : running);
    }
    return is_concerned && !s->failed;
}
