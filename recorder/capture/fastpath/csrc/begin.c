/* The twin of `OpWriter.begin` in writer.py, in two parts. The first changes nothing. */
#include "twins.h"

static Object all_arguments(Scope *s, Object args, Object kwargs) {
    if (!truth(s, kwargs)) return args;
    Object arguments = CALL(s, (Object)&PyList_Type, args);
    METHOD(s, "extend", arguments, METHOD(s, "values", kwargs));
    return arguments;
}

static bool are_plain(Scope *s, Object tensors) {
    for (Py_ssize_t place = 0; place < length(s, tensors); place++)
        if (!is_plain(item(s, tensors, place))) return false;
    return true;
}

Object writer_new_call(Scope *s, Object operator, Object args, Object kwargs) {
    if (CALL(s, bound.current_fake_mode, bound.fake) != Py_None) return NULL;
    Object tensors = LIST(s), scalars = LIST(s);
    Object key = split(s, all_arguments(s, args, kwargs), tensors, scalars);
    Object keywords = truth(s, kwargs) ? CALL(s, (Object)&PyTuple_Type, kwargs) : TUPLE(s);
    Object form = are_plain(s, tensors) ? find(s, GET(s, operator, "forms"), TUPLE(s, key, keywords)) : NULL;
    if (!form) return NULL;
    Object call = new_object(s, bound.Call);
    SET(s, call, "operator", operator);
    SET(s, call, "args", args);
    SET(s, call, "kwargs", kwargs);
    SET(s, call, "counter", CALL(s, bound.node_counter));
    SET(s, call, "tensors", tensors);
    SET(s, call, "scalars", scalars);
    SET(s, call, "form", form);
    SET(s, call, "generator_state", Py_None);
    return s->failed ? NULL : call;
}

static void place_call(Scope *s, Object writer, Object call) {
    Object caller = outer_frame(s, (Object)PyEval_GetFrame() ?: Py_None, 1); /* from `__torch_dispatch__` */
    Object sites = GET(s, writer, "_sites"), steps = GET(s, GET(s, writer, "_stepper"), "steps");
    Object site = sites_site_of(s, sites, caller);
    SET(s, call, "site", site);
    if (GET_TRUTH(s, steps, "end_is_due") && GET_INTEGER(s, site, "phase") != PHASE_OPTIMIZER &&
        !GET_TRUTH(s, GET(s, call, "operator"), "only_reads_out"))
        METHOD(s, "end_if_due", steps);
    Object depth = GET_TRUTH(s, steps, "counts_module_calls") ? GET(s, site, "outermost_call_depth") : Py_None;
    if (depth != Py_None) METHOD(s, "inside_outermost_module", steps, outer_frame(s, caller, integer(s, depth)));
    depth = GET(s, site, "module_depth");
    Object module_id = boxed(s, NO_TEXT);
    if (depth != Py_None)
        module_id = METHOD(s, "name_in", GET(s, writer, "_modules"), outer_frame(s, caller, integer(s, depth)), site);
    SET(s, call, "module_id", module_id);
}

void writer_begin(Scope *s, Object writer, Object call) {
    place_call(s, writer, call);
    Object values = GET(s, writer, "_values"), tensors = GET(s, call, "tensors"), form = GET(s, call, "form");
    Object access = GET(s, form, "access"), inputs = LIST(s);
    for (Py_ssize_t place = 0; place < length(s, tensors); place++) {
        bool measure = integer(s, item(s, access, place)) & OPERAND_READ;
        append(s, inputs, values_read(s, values, item(s, tensors, place), measure));
    }
    SET(s, call, "inputs", inputs);
    if (GET_TRUTH(s, GET(s, call, "operator"), "needs_launch") && GET_TRUTH(s, GET(s, writer, "_backlog"), "is_pending"))
        METHOD(s, "_launch_before", writer, call);
    bool writes = GET_TRUTH(s, form, "written");
    SET(s, call, "originals", writes ? evidence_copy_originals(s, GET(s, writer, "_evidence"), call) : Py_None);
}
