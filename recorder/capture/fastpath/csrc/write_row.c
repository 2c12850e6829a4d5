/* The twin of `OpWriter._write_row` in writer.py. */
#include "twins.h"

enum { FEW_INPUTS = 16 };

/* The line and the module that an autograd node made by this op will be credited to. */
typedef struct {
    int64_t stack, module;
} Origin;

static void place_in_backward(Scope *s, Object graph, Object site, OpRow *row, Origin *origin) {
    int64_t own_flags = GET_INTEGER(s, site, "own_flags");
    row->phase = PHASE_BACKWARD;
    row->flags |= own_flags;
    Object node = find(s, GET(s, graph, "nodes"), CALL(s, bound.current_node));
    if (!node) return;
    row->node = GET_INTEGER(s, node, "index");
    if (GET_TRUTH(s, node, "has_returned")) row->flags |= OP_ACCUMULATES;
    if (own_flags) return;
    Object maker = GET(s, node, "maker");
    origin->stack = GET_INTEGER(s, maker, "stack_id") ?: origin->stack;
    origin->module = origin->module ?: GET_INTEGER(s, maker, "module_id");
}

static void note_forward_op(Scope *s, Object forward_ops, Object call, Object rows, Origin origin, bool grad_enabled) {
    Object counter = GET(s, call, "counter");
    bool writes = grad_enabled && GET_TRUTH(s, GET(s, call, "form"), "written");
    if (!writes && integer(s, counter) == GET_INTEGER(s, forward_ops, "last_counter")) return;
    Object step = GET(s, rows, "step"), index = GET(s, call, "index");
    Object maker = new_named_tuple(s, bound.ForwardOp, TUPLE(s, step, index, boxed(s, origin.stack), boxed(s, origin.module)));
    Object is_clone = GET(s, GET(s, call, "operator"), "is_clone");
    METHOD(s, "add", forward_ops, counter, maker, writes ? Py_True : Py_False, is_clone);
}

static void pack_inputs(Scope *s, Object call, OperandRow *packed, Py_ssize_t count) {
    Object tensors = GET(s, call, "tensors"), inputs = GET(s, call, "inputs");
    Object access = GET(s, GET(s, call, "form"), "access");
    for (Py_ssize_t place = 0; place < count; place++) {
        OperandRow row = {GET_INTEGER(s, item(s, inputs, place), "index"), integer(s, item(s, access, place))};
        if (requires_grad(s, item(s, tensors, place))) row.flags |= OPERAND_REQUIRES_GRAD;
        packed[place] = row;
    }
}

static void add_op(Scope *s, Object rows, Object scalars, const OpRow *row) {
    for (Py_ssize_t place = 0; place < length(s, scalars); place++) {
        double number = real(s, item(s, scalars, place));
        extend(s, GET(s, rows, "scalars"), &number, sizeof number);
    }
    extend(s, GET(s, rows, "ops"), row, sizeof *row);
    SET(s, rows, "op_count", boxed(s, GET_INTEGER(s, rows, "op_count") + 1));
}

Object writer_write_row(Scope *s, Object writer, Object call, const void *output_rows, size_t size, int flags) {
    if (s->failed) return NULL;
    Object graph = GET(s, writer, "_graph");
    Object forward_ops = find(s, GET(s, graph, "forward_ops"), boxed(s, (int64_t)PyThread_get_thread_ident()));
    if (!forward_ops || GET(s, call, "generator_state") != Py_None) {
        Object packed = s->failed ? NULL : own(s, PyBytes_FromStringAndSize(output_rows, (Py_ssize_t)size));
        return DEFINITION(s, "_write_row", writer, call, packed, boxed(s, flags));
    }
    Object rows = GET(s, writer, "_rows"), site = GET(s, call, "site"), scalars = GET(s, call, "scalars");
    bool grad_enabled = truth(s, CALL(s, bound.is_grad_enabled));
    OpRow row = {
        .operator = GET_INTEGER(s, GET(s, call, "operator"), "string_id"),
        .arguments = GET_INTEGER(s, GET(s, call, "form"), "string_id"),
        .stack = GET_INTEGER(s, site, "stack_id"),
        .module = GET_INTEGER(s, call, "module_id"),
        .node = NO_ROW,
        .inputs = length(s, GET(s, call, "inputs")),
        .outputs = length(s, GET(s, call, "outputs")),
        .scalars = length(s, scalars),
        .phase = GET_INTEGER(s, site, "phase"),
        .flags = flags | GET_INTEGER(s, site, "flags") | (grad_enabled ? OP_GRAD_ENABLED : 0),
    };
    if (GET_TRUTH(s, GET(s, writer, "_gate"), "expected_depth")) row.flags |= OP_EXPECTED;
    Origin origin = {row.stack, row.module};
    if (GET_TRUTH(s, GET(s, writer, "_loop"), "backward_depth") && row.phase != PHASE_OPTIMIZER)
        place_in_backward(s, graph, site, &row, &origin);
    note_forward_op(s, forward_ops, call, rows, origin, grad_enabled);

    OperandRow few[FEW_INPUTS], *inputs = row.inputs <= FEW_INPUTS ? few : PyMem_New(OperandRow, row.inputs);
    if (!inputs) return own(s, PyErr_NoMemory());
    pack_inputs(s, call, inputs, row.inputs);
    /* No Python code runs from here on, so Ctrl-C cannot leave the tables out of step. */
    Object operands = GET(s, rows, "operands");
    extend(s, operands, inputs, row.inputs * sizeof *inputs);
    extend(s, operands, output_rows, size);
    add_op(s, rows, scalars, &row);
    if (inputs != few) PyMem_Free(inputs);
    return Py_None;
}
