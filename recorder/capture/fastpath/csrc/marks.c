/* The twins of `Marks.add` in marks.py and `Autograd._add_gradients` in autograd.py. */
#include "twins.h"

Object marks_add(Scope *s, Object marks, Object role, Object name, Object tensor, int flags, int64_t optimizer) {
    if (!is_plain(tensor) || integer(s, role) == ROLE_ROOT)
        return DEFINITION(s, "add", marks, role, name, tensor, boxed(s, flags), boxed(s, optimizer));
    Object rows = GET(s, marks, "_rows"), value = CALL(s, GET(s, GET(s, marks, "_values"), "look"), tensor);
    if (requires_grad(s, tensor))
        flags |= MARK_REQUIRES_GRAD | (truth(s, get_described(s, tensor, bound.is_leaf)) ? 0 : MARK_NOT_LEAF);
    Object found = GET(s, value, "measurement");
    if (!truth(s, found) || value_is_non_finite(s, value) ||
        real(s, item(s, found, MEASURED_PEAK)) > real(s, GET(s, marks, "_above")))
        METHOD(s, "_check", marks, role, name, boxed(s, flags), value);
    MarkRow row = {
        .position = GET_INTEGER(s, rows, "op_count"),
        .role = integer(s, role),
        .name = integer(s, name),
        .value = GET_INTEGER(s, value, "index"),
        .optimizer = optimizer,
        .flags = flags,
    };
    Object storage = row.role == ROLE_PARAMETER || row.role == ROLE_STATE ? CALL(s, GET(s, value, "storage")) : Py_None;
    if (storage != Py_None) SET(s, storage, "trusted", Py_True);
    extend(s, GET(s, rows, "marks"), &row, sizeof row);
    return value;
}

Object autograd_add_gradients(Scope *s, Object autograd, Object index, Object received, Object emitted) {
    Object look = GET(s, GET(s, autograd, "_values"), "look");
    for (uint8_t is_emitted = 0; is_emitted < 2; is_emitted++) {
        Object gradients = is_emitted ? emitted : received;
        for (Py_ssize_t slot = 0; slot < length(s, gradients); slot++) {
            Object gradient = item(s, gradients, slot);
            if (gradient == Py_None) continue;
            GradientRow row = {integer(s, index), is_emitted, slot, GET_INTEGER(s, CALL(s, look, gradient), "index")};
            extend(s, GET(s, GET(s, autograd, "_rows"), "gradients"), &row, sizeof row);
        }
    }
    return Py_None;
}
