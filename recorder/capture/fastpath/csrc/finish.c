/* The twin of `OpWriter.finish` in writer.py, for an op with few outputs. */
#include "twins.h"

enum { MOST_OUTPUTS = 16 };

typedef struct {
    size_t count;
    Object tensors[MOST_OUTPUTS], lanes[MOST_OUTPUTS];
    bool is_overwritten[MOST_OUTPUTS];
} Outputs;

static bool add_output(Outputs *outputs, Object tensor, Object lane, bool is_overwritten) {
    if (outputs->count == MOST_OUTPUTS || !is_plain(tensor)) return false;
    outputs->tensors[outputs->count] = tensor;
    outputs->lanes[outputs->count] = lane;
    outputs->is_overwritten[outputs->count++] = is_overwritten;
    return true;
}

static bool add_returned(Scope *s, Outputs *outputs, Object result) {
    if (result == Py_None || PyFloat_CheckExact(result)) return true;
    if (!PyTuple_CheckExact(result) && !PyList_CheckExact(result))
        return add_output(outputs, result, boxed(s, (int64_t)outputs->count), false);
    for (Py_ssize_t place = 0; place < length(s, result); place++) {
        Object part = item(s, result, place);
        if (part != Py_None && !add_output(outputs, part, boxed(s, (int64_t)outputs->count), false)) return false;
    }
    return true;
}

static bool add_overwritten(Scope *s, Outputs *outputs, Object call) {
    Object form = GET(s, call, "form"), written = GET(s, form, "written");
    for (Py_ssize_t index = 0; index < length(s, written); index++) {
        int64_t place = integer(s, item(s, written, index));
        Object tensor = item(s, GET(s, call, "tensors"), place);
        bool is_returned = false;
        for (size_t output = 0; output < outputs->count; output++) {
            if (outputs->tensors[output] != tensor) continue;
            if (outputs->is_overwritten[output]) return false; /* it was given twice */
            is_returned = outputs->is_overwritten[output] = true;
        }
        if (!is_returned && !add_output(outputs, tensor, item(s, GET(s, form, "lanes"), place), true)) return false;
    }
    return true;
}

/* Returns whether an output holds an inf or a nan. */
static bool declare_outputs(Scope *s, Object values, Object call, const Outputs *outputs, OperandRow *rows) {
    Object operator = GET(s, call, "operator"), tensors = GET(s, call, "tensors"), inputs = GET(s, call, "inputs");
    Object declared[MOST_OUTPUTS];
    bool non_finite = false;
    for (size_t output = 0; output < outputs->count; output++) {
        Object tensor = outputs->tensors[output];
        bool is_made = outputs->is_overwritten[output];
        Object value = declared[output] = is_made ? values_written(s, values, tensor)
                                                  : values_returned(s, values, tensor, operator, tensors, inputs, &is_made);
        rows[output] = (OperandRow){(int32_t)GET_INTEGER(s, value, "index"), is_made ? OPERAND_WRITTEN : 0};
        non_finite |= value_is_non_finite(s, value);
    }
    SET(s, call, "results", new_list(s, outputs->tensors, outputs->count));
    SET(s, call, "lanes", new_list(s, outputs->lanes, outputs->count));
    SET(s, call, "outputs", new_list(s, declared, outputs->count));
    return non_finite;
}

void writer_finish(Scope *s, Object writer, Object call, Object result) {
    Outputs outputs;
    outputs.count = 0;
    bool is_non_blocking = GET_TRUTH(s, GET(s, call, "form"), "is_non_blocking");
    if (is_non_blocking || !add_returned(s, &outputs, result) || !add_overwritten(s, &outputs, call)) {
        METHOD(s, "finish", writer, call, result);
        return;
    }
    Object evidence = GET(s, writer, "_evidence"), backlog = GET(s, writer, "_backlog"), trails = GET(s, writer, "_trails");
    OperandRow rows[MOST_OUTPUTS];
    bool non_finite = declare_outputs(s, GET(s, writer, "_values"), call, &outputs, rows);
    bool is_pending = GET_TRUTH(s, backlog, "is_pending");
    Object index = GET(s, GET(s, writer, "_rows"), "op_count");
    SET(s, call, "index", index);
    bool is_view = GET_TRUTH(s, GET(s, call, "operator"), "is_view");
    if (((non_finite || is_pending) && !is_view) || GET_TRUTH(s, evidence, "has_requests"))
        METHOD(s, "safely", GET(s, writer, "_gate"), GET(s, evidence, "examine"), call);
    writer_write_row(s, writer, call, rows, outputs.count * sizeof *rows, 0);
    if (trails_concerns(s, trails, call) || non_finite) METHOD(s, "follow", trails, call);
    int64_t ops_per_flush = integer(s, bound.ops_per_flush);
    if (ops_per_flush && (integer(s, index) + 1) % ops_per_flush == 0) METHOD(s, "flush", GET(s, writer, "_stepper"));
    if (is_pending && GET_TRUTH(s, backlog, "is_pending")) METHOD(s, "_limit_backlog", writer, call, result);
}
