"""Chooses the step and the direction to draw, and puts the graph together."""

from dataclasses import replace

import numpy as np

from analyzer.errors import AnalysisError
from analyzer.findings.diff.answer import Diff
from analyzer.findings.first_bad.answer import FirstBad, Harm
from analyzer.findings.graph.answer import Box, Graph, Link, View
from analyzer.findings.graph.arrange import Arrangement
from analyzer.findings.graph.flow import Flow, node_flow, op_flow, without_views
from analyzer.findings.graph.marks import Marks, find_marks, stands_in
from analyzer.reading.model import Op
from analyzer.reading.run import Run
from analyzer.reading.step import Step
from analyzer.reading.trace import Trace
from analyzer.words import counted, number, op_at
from recorder.tracefile.schema import Phase, StepFlag

_PHASES = {"forward": Phase.FORWARD, "backward": Phase.BACKWARD, "optimizer": Phase.OPTIMIZER}
FEWER_BOXES = "use --module NAME, --around OP or a smaller --depth, or write a .dot file"


def trace_to_draw(run: Run, first_bad: FirstBad, diff: Diff | None, rank: int | None) -> Trace:
    """By default that of the rank where the runs part, or where the culprit is."""
    if rank is None and diff and diff.first:
        rank = diff.first.rank
    elif rank is None and first_bad.culprit:
        rank = first_bad.culprit.op.rank
    return run.trace(rank)


def graph(
    trace: Trace, first_bad: FirstBad, view: View, diff: Diff | None = None, most_boxes: int | None = None
) -> Graph:
    """`diff` has this trace's run as its first. More than `most_boxes` is an error, found before the slow part."""
    return Drawing(trace, first_bad, view, diff).graph(most_boxes)


class Drawing:
    """One step in one direction, with its marks: what a graph shares with the insides of its folds."""

    def __init__(self, trace: Trace, first_bad: FirstBad, view: View, diff: Diff | None = None) -> None:
        parting = diff.first.a if diff and diff.first else None
        if diff and diff.first and not parting and view.step is None and view.around is None:
            view = replace(view, step=diff.first.step if trace.has_step(diff.first.step) else None)
        chosen = trace.op(view.around) if view.around is not None else None
        culprit = first_bad.culprit.op if first_bad.culprit else None
        subject = next((op for op in (chosen, parting, culprit) if op and op.rank == trace.rank), None)
        step = _step_to_draw(trace, view, subject)
        flow = _flow(step, view, first_bad, subject if subject and subject.step == step.number else None)
        marks = find_marks(flow, first_bad, parting, chosen)
        if chosen and marks.chosen is None:
            raise AnalysisError(f"op `{chosen.id}` is not in that graph; leave out --step, --forward and --backward")
        self._flow = flow if view.full else without_views(flow, keep={*marks.vertices, *marks.path[-1:]})
        self._trace, self._first_bad, self._view, self._diff = trace, first_bad, view, diff
        self._marks, self._parting = marks, parting
        self.step, self.backward = step.number, flow.backward

    def graph(self, most_boxes: int | None = None, fold: Box | None = None) -> Graph:
        """With `fold`, a box of an earlier answer, only what is inside it."""
        view, first_bad, diff, step = replace(self._view, fold=fold), self._first_bad, self._diff, self._flow.step
        arrangement = Arrangement(self._trace, self._flow, self._marks, view)
        if most_boxes is not None and len(arrangement) > most_boxes:
            raise AnalysisError(f"{len(arrangement):,} boxes are too many to lay out; {FEWER_BOXES}")
        boxes, links = self._boxes_and_links(arrangement, view)
        lines = [*([comparison(diff)] if diff else []), headline(first_bad, view.above)]
        if diff and diff.first and diff.first.b and not self._parting:
            lines.insert(1, "swap the two traces to see that op")
        return Graph(
            step=step.number,
            backward=self._flow.backward,
            above=view.above,
            headline=lines[0],
            remarks=() if fold else (*lines[1:], *_not_shown(first_bad, self._parting, boxes)),
            boxes=tuple(boxes),
            links=tuple(links),
            size=sum(box.size for box in boxes),
            ops=len(step),
            gaps=tuple(dict.fromkeys((*first_bad.gaps, *(diff.gaps if diff else ())))),
        )

    def _boxes_and_links(self, arrangement: Arrangement, view: View) -> tuple[list[Box], list[Link]]:
        flow, marks, harm = self._flow, self._marks, self._first_bad.harm
        boxes, links = _with_outside(arrangement.boxes(), arrangement.links(), view.part)
        birth = _birth(self._first_bad, flow, marks)
        boxes = [replace(box, remark=birth) if box.status == "culprit" else box for box in boxes]
        end = arrangement.box_of.get(marks.path[-1]) if marks.path else None
        if harm and end is not None and not view.part:
            links.append(Link(_last_before(harm, flow, arrangement, end), len(boxes), carries=True))
            boxes.append(_harm_box(harm, flow.step))
        return boxes, links


def _step_to_draw(trace: Trace, view: View, subject: Op | None) -> Step:
    if view.step is not None:
        return trace.step(trace.number_of(view.step))
    if subject:
        return trace.step(subject.step)
    has_ops = np.diff(trace.starts["ops"]) > 0
    whole = has_ops & (trace.step_flags & int(StepFlag.TAIL) == 0)
    rows = np.flatnonzero(whole if whole.any() else has_ops)
    if not len(rows):
        raise AnalysisError(f"{trace.path} holds no op, so there is nothing to draw")
    return trace.step(trace.step_numbers[rows[-1]])


def _flow(step: Step, view: View, first_bad: FirstBad, subject: Op | None) -> Flow:
    in_backward = subject is not None and subject.node_index is not None
    if view.backward or (view.backward is None and in_backward):
        flow = node_flow(step, view.above)
        if flow.order:
            return flow
        if view.backward:
            raise AnalysisError(f"step {step.number} ran no backward pass; leave out --backward or choose a --step")
    phases = {Phase.FORWARD}
    if subject and view.backward is None:
        phases = {Phase(step.column("ops", "phase").item(subject.index))}
        if first_bad.culprit and subject == first_bad.culprit.op:
            phases.update(_PHASES.get(op.phase, Phase.FORWARD) for op in first_bad.path if op.step == step.number)
    flow = op_flow(step, phases, view.above)
    if not flow.order:
        flow = op_flow(step, set(Phase), view.above)
    if not flow.order:
        raise AnalysisError(f"step {step.number} holds no op, so there is nothing to draw; choose another --step")
    return flow


def _with_outside(boxes: list[Box], links: list[Link], part: str | None) -> tuple[list[Box], list[Link]]:
    """Adds a box for each of the two ends that `Arrangement.links` leaves open, if a link uses it."""
    place = {}
    for end, title in enumerate((f"into {part}", f"out of {part}"), start=len(boxes)):
        using = [link for link in links if end in (link.source, link.target)]
        if using:
            place[end] = len(boxes)
            boxes.append(Box("outside", title, "carries" if any(link.carries for link in using) else "plain", size=0))
    return boxes, [
        Link(place.get(link.source, link.source), place.get(link.target, link.target), link.carries) for link in links
    ]


def _last_before(harm: Harm, flow: Flow, arrangement: Arrangement, end: int) -> int:
    """The box that holds the harmed parameter, if its gradient is the harm; or else the one where the path ends."""
    if flow.backward and harm.role == "gradient":
        for leaf in arrangement.reached.intersection(flow.leaves):
            if flow.step.value(flow.leaves[leaf]).name == harm.name:
                return arrangement.box_of.get(leaf, end)
    return end


def _harm_box(harm: Harm, step: Step) -> Box:
    titles = {"loss": "the loss", "gradient": f"gradient of {harm.name}", "state": f"optimizer state {harm.name}"}
    elsewhere = [f"in step {harm.step}"] * (harm.step != step.number)
    elsewhere += [f"on rank {harm.rank}"] * (harm.rank != step.rank)
    title = harm.met.text.replace("`", "") if harm.met else titles.get(harm.role, f"{harm.role} {harm.name}")
    return Box("harm", title, "carries", remark=" ".join(["harm", *elsewhere]), value=harm.value, size=0)


def _kind(first_bad: FirstBad) -> str:
    kind = first_bad.culprit.kind if first_bad.culprit else ""
    return "large value" if kind == "large" else kind


def _birth(first_bad: FirstBad, flow: Flow, marks: Marks) -> str | None:
    if first_bad.culprit is None or marks.culprit is None:
        return None
    op, kind = first_bad.culprit.op, _kind(first_bad)
    if op.phase == "input":
        is_the_value = marks.culprit in flow.leaves
        return f"culprit: {kind} from outside" if is_the_value else f"culprit: first to read {kind} from outside"
    return f"culprit: {kind} born {f'in its {op.phase} pass' if stands_in(flow, marks.culprit, op) else 'here'}"


def headline(first_bad: FirstBad, above: float | None) -> str:
    if first_bad.culprit:
        op = first_bad.culprit.op
        if op.phase == "input":
            return f"{_kind(first_bad)} came from outside in step {op.step}, first read by {op_at(op)}"
        return f"{_kind(first_bad)} born in step {op.step}, {op.phase}: {op_at(op)}"
    if first_bad.verdict == "clean":
        limit = f" or value over {number(above)}" if above else ""
        return f"no harmful inf or nan{limit} in {counted(first_bad.steps, 'step')}"
    return (
        "harm was done, but its source is not in the trace" if first_bad.harm else "no culprit, but the trace has gaps"
    )


def comparison(diff: Diff) -> str:
    first = diff.first
    if first is None:
        verdicts = {"same": "the runs are the same", "close": "the runs differ only by rounding"}
        return verdicts.get(diff.verdict, "the runs could not be compared in full")
    where = op_at(first.a) if first.a else f"only the other run has {op_at(first.b)}" if first.b else first.explanation
    return f"the runs part in step {first.step}, {first.phase} ({first.reason}): {where}"


def _not_shown(first_bad: FirstBad, parting: Op | None, boxes: list[Box]) -> list[str]:
    missing = {}
    if first_bad.culprit and not any(box.status == "culprit" for box in boxes):
        missing["the culprit"] = first_bad.culprit.op
    if parting and not any(box.parts for box in boxes):
        missing["the op where they part"] = parting
    return [
        f"{what} is not in this view; --around {op.id}{f' --rank {op.rank}' * (first_bad.world_size > 1)} shows it"
        for what, op in missing.items()
    ]
