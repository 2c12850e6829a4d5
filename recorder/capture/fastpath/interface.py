"""Every attribute that the C twins reach by name.

Nothing calls these functions. mypy checks them against the classes, and a test checks them against csrc/, so a rename
that leaves the C behind fails before anything runs.
"""

from recorder.capture.evidence.evidence import Evidence
from recorder.capture.gate import Gate
from recorder.capture.hooks.autograd import Autograd
from recorder.capture.hooks.observer import Observer
from recorder.capture.ledger.arguments import Form
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.graph import ForwardOps, NodeState
from recorder.capture.ledger.layouts import Layout
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.storages import Storage, Value
from recorder.capture.ledger.values import Values
from recorder.capture.steps.marks import Marks
from recorder.capture.trails.trails import Trails
from recorder.capture.writer import OpWriter
from recorder.internals.operators import Operator
from recorder.loop.steps import Steps
from recorder.stacks.sites import Site, Sites


def of_the_hooks(observer: Observer, autograd: Autograd, gate: Gate, writer: OpWriter) -> list[object]:
    return [
        (observer._gate, observer._writer, observer._operators, observer.handle, autograd._values, autograd._rows),
        (gate.lock, gate.is_recording, gate.expected_depth, gate.before_op, gate.safely, gate.report_fault),
        (writer._gate, writer._rows, writer._values, writer._sites, writer._evidence, writer._trails),
        (writer._loop.backward_depth, writer._backlog.is_pending, writer._modules.name_in),
        (writer._graph.nodes, writer._graph.forward_ops, writer._stepper.steps, writer._stepper.flush),
        (writer.finish, writer.refuse, writer._write_row, writer._limit_backlog),
        (writer._launch_before, writer.frees_memory_for),
    ]


def of_the_parts(
    values: Values, rows: Rows, sites: Sites, steps: Steps, evidence: Evidence, trails: Trails, marks: Marks
) -> list[object]:
    return [
        (values._rows, values._layouts, values._storages, values._storage_count, values._stamp, values.look),
        (values.read, values.written, values.returned, values._locate, values._first_read, values._view),
        (values._measure, values._attach, values._backlog.share, sites._sites, sites.site_of, sites._new_site),
        (rows.step, rows.op_count, rows.value_count, rows.keeps_samples),
        (rows.ops, rows.operands, rows.scalars, rows.values, rows.summaries, rows.gradients, rows.marks),
        (steps.end_is_due, steps.end_if_due, steps.counts_module_calls, steps.inside_outermost_module),
        (evidence._backlog, evidence.has_requests, evidence.copy_originals, evidence.examine),
        (trails._backlog, trails._meetings.is_alert, trails._trained.number, trails.follow),
        (marks._rows, marks._values, marks._above, marks.add, marks._check),
    ]


def of_an_op(call: Call, operator: Operator, form: Form, site: Site, node: NodeState, ops: ForwardOps) -> list[object]:
    return [
        (call.operator, call.form, call.site, call.module_id, call.counter, call.args, call.kwargs, call.tensors),
        (call.scalars, call.inputs, call.originals, call.generator_state, call.index, call.results, call.outputs),
        (call.lanes, operator.name, operator.string_id, operator.forms, operator.call, operator.method),
        (operator.is_ordinary, operator.runs_bare, operator.only_reads_out, operator.is_clone, operator.growth),
        (operator.allocates, operator.keeps_elements, operator.reorders, operator.needs_launch, operator.is_view),
        (form.string_id, form.access, form.written, form.lanes, form.divisors, form.is_non_blocking),
        (site.stack_id, site.phase, site.flags, site.own_flags, site.module_depth, site.outermost_call_depth),
        (node.index, node.has_returned, node.maker.stack_id, node.maker.module_id, ops.last_counter, ops.add),
    ]


def of_a_value(value: Value, storage: Storage, layout: Layout) -> list[object]:
    return [
        (value.index, value.like, value.storage, value.layout, value.offset, value.flags),
        (value.measured, value.measurement, storage.id, storage.version, storage.flags, storage.stamp, storage.values),
        (storage.earlier, storage.names, storage.trusted, storage.watcher, storage.model_pass, storage.trail),
        (layout.string_id, layout.dtype, layout.numel, layout.itemsize, layout.span, layout.plan, layout.safe_peak),
        (layout.is_plain, layout.is_inexact, layout.is_late),
    ]
