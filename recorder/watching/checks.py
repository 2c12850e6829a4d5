"""Looks for harm in live tensors, by the rules that a Recorder applies to summaries. Call inside `Unobserved`."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from recorder.capture.marks import result_parts
from recorder.guarding import rules
from recorder.guarding.harm import Harm
from recorder.guarding.holding import parameters_of
from recorder.guarding.rules import Counts
from recorder.watching import measuring
from recorder.watching.state import Named, State

_NORM_WHOSE_SQUARE_MAY_OVERFLOW = 1e15


class Checks:
    def __init__(self, state: State, above: float | None) -> None:
        self._state = state
        self._above = above or math.inf
        self.step = 0
        self._known: dict[str, Counts] = {}  # the parameters, buffers and optimizer state that are not finite
        self.inf_since: dict[str, int] = {}  # buffers that gained an inf, which may be intended

    def accept_present_values(self) -> None:
        everything = [*self._state.parameters, *self._state.buffers, *self._optimizer_state()]
        self._known = {name: counts for name, _, counts in _non_finite(everything)}

    def loss(self, loss: float, *, is_scaled: bool = False) -> Harm | None:
        kind = Counts(math.isnan(loss), math.isinf(loss)).kind
        kind = kind or ("large" if abs(loss) > self._above and not is_scaled else "")
        return Harm(self.step, "loss", "loss", kind) if kind else None

    def result(self, result: Any, *, ran_backward: bool) -> tuple[float | None, Harm | None]:
        """The loss that a step returned, if it returned one, and any harm in its result."""
        for name, part in result_parts("loss", result):
            if name == "loss" and (isinstance(part, float) or part.numel() == 1):
                loss = part if isinstance(part, float) else measuring.number(part)
                return loss, self.loss(loss)
            if name == "loss" or not ran_backward:
                counts = Counts(math.isnan(part)) if isinstance(part, float) else measuring.counts(part)
                if counts.nan:
                    return None, Harm(self.step, "loss", name, "nan")
        return None, None

    def gradients(self, parameters: list[torch.Tensor], scale: float) -> tuple[dict[str, float], Harm | None]:
        name_of = self._state.name_of
        named = [(name_of(each), grad) for each in parameters if each.is_leaf and (grad := each.grad) is not None]
        norms = [norm / scale for norm in measuring.norms([gradient for _, gradient in named])]
        found = {name: norm for (name, _), norm in zip(named, norms, strict=True)}
        if math.isfinite(total := sum(norms)) and total <= self._above:
            return found, None
        for (name, gradient), norm in zip(named, norms, strict=True):
            if not math.isfinite(norm) or norm > self._above:
                kind = measuring.counts(gradient).kind
                if kind or measuring.peak(gradient) / scale > self._above:
                    return found, Harm(self.step, "gradient", name, kind or "large")
        return found, None

    def buffers(self) -> Harm | None:
        return self._stored("buffer", self._state.buffers, by_optimizer=False)

    def parameters(self, *, were_updated: bool) -> Harm | None:
        return self._stored("parameter", self._state.parameters, by_optimizer=were_updated)

    def may_state_overflow(self, largest_norm: float) -> bool:
        """Whether the optimizer's state could overflow while the parameters stay finite."""
        has_little_range = any(tensor.dtype is torch.float16 for _, tensor in self._state.parameters)
        return has_little_range or largest_norm > _NORM_WHOSE_SQUARE_MAY_OVERFLOW

    def optimizer_state(self) -> Harm | None:
        return self._stored("state", list(self._optimizer_state()), by_optimizer=True)

    def _stored(self, role: str, tensors: Named, *, by_optimizer: bool) -> Harm | None:
        for name, tensor, counts in _non_finite(tensors):
            before = self._known.get(name, Counts())
            is_computed = by_optimizer and (role == "state" or self._state.is_optimized(tensor))
            if kind := rules.stored_kind(name, before, counts, by_optimizer=is_computed):
                return Harm(self.step, role, name, kind)
            if counts.inf > before.inf:
                self.inf_since.setdefault(name, self.step)
            self._known[name] = counts
        return None

    def _optimizer_state(self) -> Iterator[tuple[str, torch.Tensor]]:
        for optimizer in self._state.optimizers:
            for parameter in parameters_of(optimizer):
                for key, item in optimizer.state.get(parameter, {}).items():
                    if isinstance(item, torch.Tensor):
                        yield f"{key} of {self._state.name_of(parameter)}", item


def _non_finite(tensors: Named) -> Iterator[tuple[str, torch.Tensor, Counts]]:
    norms = measuring.norms([tensor for _, tensor in tensors])
    if math.isfinite(sum(norms)):
        return
    for (name, tensor), norm in zip(tensors, norms, strict=True):
        if not math.isfinite(norm) and (counts := measuring.counts(tensor)).kind:
            yield name, tensor, counts
