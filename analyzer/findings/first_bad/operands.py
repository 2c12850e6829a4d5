"""Which operands explain the bad elements of one op's output."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from analyzer.dataflow.regions import Mask, both, is_empty
from analyzer.findings.first_bad.masks import (
    MAX_ELEMENTS,
    argument_name,
    is_located,
    is_uniform,
    link,
    picked_by_targets,
    positions,
    read_places,
)
from analyzer.findings.first_bad.scan import INF, KIND_NAMES, LARGE, NAN, NEG_INF, POS_INF, each_kind, kinds_of
from analyzer.reading.model import Op, kind_of
from analyzer.reading.step import Step

_WORKSPACES = ("log_alpha",)  # holds -inf by design, and unwritten memory
_OPTIONS = frozenset({"p", "ord", "nan", "posinf", "neginf", "beta", "threshold"})  # an inf here is no operand


@dataclass
class Explanation:
    followed: list[tuple[int, int, Mask]] = field(default_factory=list)  # input, kind, elements
    is_born: bool = False  # some elements came from operands that were not bad
    born_at: Mask = None
    is_absent: bool = False  # the elements asked about turn out not to be bad here


def bad_scalars(op: Op, above: float | None) -> int:
    """The bad kinds among the op's Python numbers."""
    kinds = 0
    for name, argument in op.arguments.items():
        if name in _OPTIONS or (name, argument) in (("max", np.inf), ("min", -np.inf)):
            continue
        for number in argument if isinstance(argument, list) else [argument]:
            if isinstance(number, int | float):
                kinds |= int(kind_of(number)) or (LARGE if above is not None and abs(number) > above else 0)
    return kinds


def witnesses(step: Step, op: Op, output: int, kind: int) -> list[dict[str, Any]]:
    notes = step.notes("witness", op.index)
    return [note.facts for note in notes if (note.facts["output"], note.facts["kind"]) == (output, KIND_NAMES[kind])]


def witness_kinds(witness: dict[str, Any]) -> dict[int, int]:
    """The kind of each operand that is not finite at the witness."""
    numbers = {operand["input"]: operand.get("number") for operand in witness["operands"]}
    return {place: int(kind_of(float(number))) for place, number in numbers.items() if isinstance(number, str)}


def explain(step: Step, op: Op, output: int, kind: int, mask: Mask, above: float | None) -> Explanation:
    held = {place: kinds for place in read_places(op, output) if (kinds := kinds_of(op.inputs[place], above))}
    held = {place: kinds for place, kinds in held.items() if argument_name(op, place) not in _WORKSPACES}
    if not held:
        return Explanation(is_born=True, born_at=mask)
    if "moves" in op.operator.traits:
        return _explain_move(step, op, output, kind, mask, held)
    if "pointwise" in op.operator.traits and kind != LARGE and (seen := witnesses(step, op, output, kind)):
        values = [(op.outputs[output], kind), *((op.inputs[p], k) for p in held for k in each_kind(held[p] & ~LARGE))]
        if not all(is_located(step, value, k) for value, k in values):
            return _explain_by_witnesses(kind, seen, held)
    return _explain_by_elements(step, op, output, kind, mask, held)


def _candidate_kinds(op: Op, kind: int) -> list[int]:
    """The operand kinds that can give `kind`, in groups; a later group explains only what the earlier ones leave."""
    if kind == NAN:
        return [NAN, POS_INF, NEG_INF, LARGE] if op.operator.facts.softmax else [NAN, INF, LARGE]
    if kind == LARGE:
        return [LARGE, INF]
    return [kind if op.operator.facts.keeps_sign else INF, LARGE]


def _explain_by_elements(step: Step, op: Op, output: int, kind: int, mask: Mask, held: dict[int, int]) -> Explanation:
    explanation, remaining = Explanation(), both(mask, positions(step, op.outputs[output], kind))
    made = op.outputs[output]
    if remaining is None and is_uniform(made, kind) and made.layout.numel <= MAX_ELEMENTS:
        remaining = np.broadcast_to(True, made.shape)
    for group in _candidate_kinds(op, kind):
        unexplained: Mask = remaining
        is_explained = False
        for place, kinds in held.items():
            is_addend = op.operator.facts.has_addend and argument_name(op, place) == "self"
            for operand_kind in each_kind(kinds & group & (kind | LARGE if is_addend and kind & INF else group)):
                relation = link(op, place, output, kind)
                read = relation.back(remaining) if relation else picked_by_targets(step, op, place, remaining)
                elements = both(read, positions(step, op.inputs[place], operand_kind))
                if is_empty(elements):
                    continue
                explanation.followed.append((place, operand_kind, elements))
                reached = relation.forward(elements) if relation else None
                is_explained |= reached is None or unexplained is None
                unexplained = None if reached is None or unexplained is None else np.asarray(unexplained & ~reached)
        if is_explained or is_empty(unexplained):
            return explanation
        remaining = unexplained
    is_vague = mask is not None and kind != LARGE and not is_located(step, made, kind)
    if is_vague and any(kinds & kind for kinds in held.values()) and not witnesses(step, op, output, kind):
        explanation.is_absent = True  # the op only carried the kind, so these elements got it from a later op
    else:
        explanation.is_born, explanation.born_at = True, remaining
    return explanation


def _explain_by_witnesses(kind: int, seen: list[dict[str, Any]], held: dict[int, int]) -> Explanation:
    """For a tensor too large for its positions to be kept: each witness stands for its mix of operands."""
    followed: set[tuple[int, int]] = set()
    is_born = False
    for witness in seen:
        at = witness_kinds(witness)
        lost = held.keys() - {operand["input"] for operand in witness["operands"]}  # overwritten, and not copied
        pairs = [*at.items(), *((place, k) for place in lost for k in each_kind(held[place]))]
        pairs = [pair for pair in pairs if pair[1] == NAN == kind] or [pair for pair in pairs if pair[1] & INF]
        pairs = pairs or [(place, LARGE) for place in held if held[place] & LARGE]
        followed.update(pairs)
        is_born |= not pairs
    return Explanation([(place, k, None) for place, k in sorted(followed)], is_born)


def _explain_move(step: Step, op: Op, output: int, kind: int, mask: Mask, held: dict[int, int]) -> Explanation:
    carriers = [place for place, kinds in held.items() if kinds & kind]
    if not carriers:  # a constant, or a sum in `index_put`
        return (
            Explanation(is_born=True)
            if bad_scalars(op, None)
            else _explain_by_elements(step, op, output, kind, mask, held)
        )
    wanted = both(mask, positions(step, op.outputs[output], kind))
    routes = step.notes("route", op.index)
    if kind == LARGE or not routes:
        relations = {place: link(op, place, output, kind) for place in carriers}
        followed = [(place, kind, each.back(wanted) if each else None) for place, each in relations.items()]
        return Explanation(followed, is_born=bool(bad_scalars(op, None) & kind & INF))
    moves = np.frombuffer(routes[0].data(), "<i8").reshape(-1, 3)
    moves = moves if wanted is None else moves[wanted.reshape(-1)[moves[:, 0]]]
    explanation = Explanation(is_born=len(moves) < (1 if wanted is None else wanted.sum()))
    for place in carriers:
        if len(taken := moves[moves[:, 1] == place, 2]) and op.inputs[place].layout.numel <= MAX_ELEMENTS:
            elements = np.zeros(op.inputs[place].layout.numel, dtype=bool)
            elements[taken] = True
            explanation.followed.append((place, kind, elements.reshape(op.inputs[place].shape)))
    return explanation
