/* The twin of `Observer._after` in observer.py, for an op with at most one output. */
#include "twins.h"

static bool is_usual(Scope *s, Object call, Object result) {
    Object written = GET(s, GET(s, call, "form"), "written");
    if (!length(s, written)) return is_plain(result) || PyFloat_CheckExact(result);
    return length(s, written) == 1 && item(s, GET(s, call, "tensors"), integer(s, item(s, written, 0))) == result;
}

static Object output_of(Scope *s, Object session, Object call, Object result, bool *is_made) {
    Object values = GET(s, session, "values");
    *is_made = GET_TRUTH(s, GET(s, call, "form"), "written");
    if (*is_made) return values_written(s, values, result);
    Object operator = GET(s, call, "operator");
    return values_returned(s, values, result, operator, GET(s, call, "tensors"), GET(s, call, "inputs"), is_made);
}

void observer_after(Scope *s, Object observer, Object call, Object result) {
    if (!is_exactly(observer, bound.Observer) || !is_usual(s, call, result)) {
        METHOD(s, "_after", observer, call, result);
        return;
    }
    Object session = GET(s, observer, "_session"), evidence = GET(s, session, "evidence");
    size_t outputs = is_plain(result);
    bool is_made = false;
    Object value = outputs ? output_of(s, session, call, result, &is_made) : NULL, lane = boxed(s, 0);
    SET(s, call, "results", new_list(s, &result, outputs));
    SET(s, call, "lanes", new_list(s, &lane, outputs));
    SET(s, call, "outputs", new_list(s, &value, outputs));
    OperandRow row = {outputs ? (int32_t)GET_INTEGER(s, value, "index") : NO_ROW, is_made ? OPERAND_WRITTEN : 0};

    Object index = GET(s, GET(s, session, "rows"), "op_count");
    SET(s, call, "index", index);
    if ((is_made && value_is_non_finite(s, value)) || GET_TRUTH(s, evidence, "has_requests"))
        METHOD(s, "safely", session, GET(s, evidence, "examine"), call);
    observer_write_row(s, observer, call, &row, outputs * sizeof row, 0);
    int64_t ops_per_flush = integer(s, bound.ops_per_flush);
    if (ops_per_flush && (integer(s, index) + 1) % ops_per_flush == 0) METHOD(s, "flush", session);
}
