"""Puts into words how a culprit reached its harm."""

from dataclasses import dataclass

from analyzer.findings.first_bad.answer import Source
from analyzer.findings.first_bad.backward import loss_is_finite
from analyzer.findings.first_bad.flow import Carrier, Flow
from analyzer.findings.first_bad.harms import UNNAMED_LEAF, Suspect
from analyzer.findings.first_bad.scan import INF, NAN
from analyzer.words import counted, op_at
from recorder.rules.harm import How
from recorder.rules.wording import what_it_reached
from recorder.tracefile.schema import Role


@dataclass(frozen=True)
class Case:
    suspect: Suspect
    ends: list[Carrier]
    culprits: set[Carrier]


def is_the_source_itself(case: Case, culprit: Carrier) -> bool:
    """A broken parameter is a harm in itself, but what it did to the loss says more."""
    value = case.suspect.harm.value
    return (
        culprit.output is None
        and case.suspect.role is not None
        and value is not None
        and value.storage == culprit.value.storage
    )


def onward_lines(flow: Flow, path: list[Carrier], cases: list[Case], source: Source, distance: int) -> list[str]:
    lines, suspect = [], cases[0].suspect
    if back := next((carrier.op for carrier in path if carrier.came_back), None):
        lines.append(f"it seems to have gone through Python or NumPy, and come back in {op_at(back)}")
    if path[0].kind & INF and (turn := next((carrier.op for carrier in path if carrier.kind == NAN), None)):
        lines.append(f"it turned into nan in {op_at(turn)}")
    if not is_the_source_itself(cases[0], path[0]):
        onward = [*(carrier.order[0] for carrier in path[1:]), suspect.harm.step]
        is_whole = not any(each.is_last_kept and step > each.order[0] for each, step in zip(path, onward, strict=True))
        lines.append(_reach(flow, cases, distance if is_whole else None, source))
        lines += (
            [] if is_whole else ["on the way it passed through steps that were not kept, which the path leaves out"]
        )
    buffers = (case.suspect.harm for case in cases[1:] if case.suspect.role is Role.BUFFER)
    if suspect.role is not Role.BUFFER and (buffer := next(buffers, None)):
        lines.append(f"it also ruined the buffer `{buffer.name}`, which skipping a batch does not undo")
    endings = (case.suspect.harm.met for case in cases[1:] if case.suspect.harm.role == "exception")
    if suspect.harm.role != "exception" and (ending := next(endings, None)):
        lines.append(f"then {ending.text}" + (f", in step {ending.step}" if ending.step != suspect.harm.step else ""))
    was_hidden = source.op.node is None and path[0].kind == NAN and suspect.role is Role.GRADIENT
    if was_hidden and source.op.step == suspect.harm.step and loss_is_finite(flow.step_of(source.op)):
        lines.append("the loss is finite, but masking a nan afterwards does not keep it out of the gradients")
    if suspect.last_scale is not None:
        lines.append("the gradient scaler skipped this update and every later one; a lower scale does not cure it")
    return lines


def _reach(flow: Flow, cases: list[Case], distance: int | None, source: Source) -> str:
    harm = cases[0].suspect.harm
    targets = {
        "loss": "the loss",
        "gradient": f"the gradient of {harm.name if harm.name == UNNAMED_LEAF else f'`{harm.name}`'}",
        "state": f"the optimizer's `{harm.name}`",
    }
    target = targets.get(harm.role, f"the {harm.role} `{harm.name}`")
    line = f"reached {what_it_reached(harm.role, How(harm.met.how)) if harm.met else target}"
    if distance is not None:
        line += f" {counted(distance, 'op')} later" if distance else " at once"
    line += f", in step {harm.step}" if harm.step != source.op.step else ""
    line += f", on rank {harm.rank}" if harm.rank != source.op.rank else ""
    if harm.met:
        return f"{line}: {harm.met.text}"
    alike = [
        case.suspect.harm
        for case in cases
        if (case.suspect.harm.step, case.suspect.harm.rank) == (harm.step, harm.rank)
    ]
    gradients = {each.name for each in alike if each.role == "gradient"}
    if len(gradients) > (harm.role == "gradient"):
        known = {mark.name for mark in flow.run.trace(harm.rank).step(harm.step).marks(Role.GRADIENT)}
        if all(known):  # those without a name cannot be told apart, so there is no true count
            line += f", then the gradients of {len(gradients & known)} of {counted(len(known), 'parameter')}"
    return line
