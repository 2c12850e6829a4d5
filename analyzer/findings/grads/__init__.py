"""For every parameter and named tensor: did a gradient reach it, did it move, and if not, why."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal

from analyzer.findings.grads.answer import Grads, Layer, Parameter, Reason, Status
from analyzer.findings.grads.layers import layers_of, trend_of
from analyzer.findings.grads.reasons import Reasons
from analyzer.findings.grads.sightings import Sighting, Sightings
from analyzer.reading.trace import Trace

__all__ = ["Grads", "Layer", "Parameter", "Reason", "grads"]

_Judgement = tuple[Status, Reason | None, Sighting]
_SKIPPED = "`GradScaler` skipped every step in which it had a gradient"


def grads(trace: Trace, step: int | None = None) -> Grads:
    """Judges all steps together unless `step` picks one: a tensor that learns in any step is fine."""
    step = None if step is None else trace.number_of(step)
    sightings = Sightings()
    for recorded in trace.steps() if step is None else [trace.step(step)]:
        sightings.add(recorded)
    judge = _Judge(trace, sightings)
    parameters = tuple(judge.parameter(name, seen) for name, seen in sightings.by_name.items())
    layers_step, layers = judge.layers()
    return Grads(
        verdict=_verdict(parameters, sightings, trace.gaps),
        parameters=parameters,
        layers=layers,
        layers_step=layers_step,
        trend=trend_of(layers),
        remarks=tuple(_remarks(sightings)),
        steps=trace.step_count if step is None else 1,
        rank=trace.rank,
        ops=trace.op_count if step is None else len(trace.step(step)),
        gaps=trace.gaps,
    )


def _verdict(
    parameters: Sequence[Parameter], sightings: Sightings, gaps: Sequence[str]
) -> Literal["bad", "clean", "inconclusive"]:
    failing = [found.reason.slug for found in parameters if found.reason and found.trainable]
    if set(failing) - {"no-backward", "skipped"}:
        return "bad"
    return "inconclusive" if failing or gaps or not parameters or not sightings.backward_steps else "clean"


def _remarks(sightings: Sightings) -> Iterator[str]:
    if not sightings.by_name:
        yield "the trace holds no parameter and no named tensor; `rec.name(tensor, ...)` names one"
    if not sightings.backward_steps:
        yield "no backward pass was recorded"
    elif not sightings.update_steps:
        yield "no optimizer step was recorded, so only the gradients are judged"


class _Judge:
    def __init__(self, trace: Trace, sightings: Sightings) -> None:
        self._sightings = sightings
        self._reasons = lru_cache(8)(lambda number: Reasons(trace.step(number)))

    def parameter(self, name: str, seen: list[Sighting]) -> Parameter:
        status, reason, shown = self._judge(seen)
        value = self._reasons(shown.step).step.value(shown.value)
        return Parameter(
            name=name,
            status=status,
            reason=reason,
            step=shown.step,
            shape=value.shape,
            dtype=value.dtype,
            gradient_norm=shown.norm,
            moved=self._moved(seen) or (False if self._sightings.update_steps and self._is_weight(seen) else None),
            optimizer=next((sighting.optimizer for sighting in seen if sighting.optimizer), None),
            trainable=value.layout.numel > 0 and self._should_learn(seen, reason.slug if reason else None),
        )

    def _should_learn(self, seen: Sequence[Sighting], slug: str | None) -> bool:
        if slug in ("not-leaf", "negligible"):
            return slug == "not-leaf"
        left_out = self._sightings.update_steps and not any(sighting.optimizer for sighting in seen)
        if left_out and slug in ("no-grad", "detach"):
            return False  # both cut off and in no optimizer, as a teacher or a target network is on purpose
        return self._is_weight(seen) and any(sighting.requires_grad for sighting in seen)

    def _judge(self, seen: list[Sighting]) -> _Judgement:
        wanted = [sighting for sighting in seen if sighting.requires_grad]
        if not wanted:
            reason = self._reasons(seen[-1].step).frozen(seen[-1])
            return "frozen" if reason.slug == "frozen" else "none", reason, seen[-1]
        reached = [sighting for sighting in wanted if sighting.content != "none"]
        if not reached:
            return self._without_gradient(wanted)
        counted = [sighting for sighting in reached if not sighting.skipped]
        if not counted:
            status: Status = "non-finite" if reached[-1].content == "non-finite" else "not-updated"
            return status, Reason("skipped", _SKIPPED, None, "record more steps: the scale may still fall"), reached[-1]
        for sighting in counted:
            if sighting.content == "non-finite":
                return "non-finite", self._reasons(sighting.step).non_finite(sighting), sighting
        useful = [sighting for sighting in counted if sighting.content == "some"]
        if not useful and not self._reasons(counted[-1].step).is_in_graph(counted[-1]):
            return self._without_gradient(wanted)  # the zeros are only what `zero_grad` left
        if not useful:
            return "zero", self._reasons(counted[-1].step).zero(counted[-1]), counted[-1]
        return self._with_gradient(seen, useful)

    def _without_gradient(self, seen: list[Sighting]) -> _Judgement:
        trained = [sighting for sighting in seen if sighting.backward]
        if not trained:
            return "none", Reason("no-backward", "no backward pass was recorded in a step that holds it"), seen[-1]
        last = trained[-1]
        reasons = self._reasons(last.step)
        return "none", (None if last.leaf else reasons.not_leaf(last)) or reasons.no_gradient(last), last

    def _with_gradient(self, seen: list[Sighting], useful: list[Sighting]) -> _Judgement:
        last = useful[-1]
        if not last.leaf:
            reason = self._reasons(last.step).not_leaf(last)
            return "none" if reason else "ok", reason, last
        if last.declared and (reason := self._reasons(last.step).stale_copy(last)):
            return "not-updated", reason, last
        if self._moved(seen) or not self._is_weight(seen) or not self._sightings.update_steps or not last.fingerprints:
            return "ok", None, last
        updated = [sighting for sighting in useful if sighting.optimizer]
        if updated:
            reason = self._reasons(updated[-1].step).unmoved(updated[-1])
            return "none" if reason.slug == "re-wrapped" else "not-updated", reason, updated[-1]
        if any(sighting.optimizer for sighting in seen):
            return "ok", None, last  # its gradient is still being accumulated
        return "not-updated", self._reasons(last.step).no_optimizer(last), last

    def layers(self) -> tuple[int | None, tuple[Layer, ...]]:
        """Those of the last step with finite gradients, failing that of the last with any."""
        by_name = self._sightings.by_name
        reached = [sighting for seen in by_name.values() for sighting in seen if sighting.content != "none"]
        steps = {sighting.step for sighting in reached}
        finite = steps - {sighting.step for sighting in reached if sighting.content == "non-finite"}
        if not steps:
            return None, ()
        number = max(finite or steps)
        there = {name: sighting for name, seen in by_name.items() for sighting in seen if sighting.step == number}
        return number, layers_of(self._reasons(number), there)

    def _moved(self, seen: Sequence[Sighting]) -> bool:
        return self._is_weight(seen) and len(set().union(*(sighting.fingerprints for sighting in seen))) > 1

    def _is_weight(self, seen: Sequence[Sighting]) -> bool:
        """Whether it is meant to be trained, so not a batch or an activation."""
        last = seen[-1]
        is_lasting_leaf = last.leaf and last.requires_grad and last.storage == seen[0].storage
        return last.parameter or (is_lasting_leaf and (last.declared or not self._sightings.update_steps))
