"""Looks for harm in live tensors. Call inside `Unobserved`.

Where the rules ask how a value came about, the harm is doubtful until a recorded run of the step has been judged.
"""

import math
from bdb import BdbQuit
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch.optim import Optimizer

from recorder.capture.steps.marks import result_parts
from recorder.monitor.harm import Counts, Harm
from recorder.monitor.holding import parameters_of
from recorder.rules.harm import LOSS, result_may_be_loss
from recorder.watching import measuring
from recorder.watching.state import Named, State

_NORM_WHOSE_SQUARE_MAY_OVERFLOW = 1e15
NOT_OVER_NUMBERS = (
    *(OSError, MemoryError, torch.OutOfMemoryError, StopIteration, BdbQuit),
    *(ImportError, NameError, AttributeError, TypeError, KeyError),
)


class Checks:
    def __init__(self, state: State, above: float | None, report_gap: Callable[[str, str], None]) -> None:
        self._state = state
        self._above = above or math.inf
        self._report_gap = report_gap
        self.step = 0
        self._known: dict[str, Counts] = {}  # the parameters, buffers and optimizer state that are not finite
        self._doubted: dict[str, Counts] = {}  # in the latest run of the step
        self._masked: set[str] = set()  # those whose infs have proved to be intended
        self._confirmed: set[str] = set()  # and those that have proved to be harmed
        self._results: dict[str, Counts] = {}  # what results have proved to hold on purpose

    def begin_run(self) -> None:
        self._doubted = {}

    def confirm(self, harm: Harm) -> None:
        self._confirmed.add(harm.name)

    def excuse_doubted(self) -> None:
        self._masked.update(name for name, counts in self._doubted.items() if counts.inf)
        self._known |= self._doubted
        self._results |= self._doubted

    def accept_present_values(self) -> None:
        everything = [*self._state.parameters, *self._state.buffers, *self._optimizer_state()]
        self._known = {name: counts for name, _, counts in non_finite(everything)}

    def loss(self, loss: float, *, is_scaled: bool = False) -> Harm | None:
        return harm_in_loss(self.step, loss, math.inf if is_scaled else self._above)

    def root(self, root: torch.Tensor) -> Harm | None:
        """For a backward pass that starts from more than one number."""
        return self._doubt("loss", LOSS, self._counts(root, "the loss"), self._results)

    def result(self, result: Any, *, ran_backward: bool) -> tuple[float | None, Harm | None]:
        """The loss that a step returned, if it returned one, and any harm in its result."""
        harm = None
        for name, part in result_parts(LOSS, result):
            if name == LOSS and (isinstance(part, float) or part.numel() == 1):
                loss = part if isinstance(part, float) else self.number(part)
                return loss, self.loss(loss)
            if result_may_be_loss(name, ran_backward=ran_backward):
                is_number = isinstance(part, float)
                counts = Counts(math.isnan(part), math.isinf(part)) if is_number else self._counts(part, "a result")  # type: ignore[arg-type]
                found = self._doubt("loss", name, counts, self._results)
                harm = harm or found
        return None, harm

    def number(self, loss: torch.Tensor) -> float:
        self._require_readable(loss, "the loss")
        return measuring.number(loss)

    def _counts(self, tensor: torch.Tensor, what: str) -> Counts:
        """A -inf is taken for a mask, since a sound step must not be run again to make sure."""
        self._require_readable(tensor, what)
        is_sound = math.isfinite(measuring.norms([tensor])[0]) or measuring.holds_only_negative_inf(tensor)
        return Counts() if is_sound else measuring.counts(tensor)

    def _require_readable(self, tensor: torch.Tensor, what: str) -> None:
        if measuring.is_hidden(tensor):
            self._report_gap(f"{what} could not be measured in step {self.step}: it is a {type(tensor).__name__}", what)

    def _doubt(self, role: str, name: str, counts: Counts, known: dict[str, Counts]) -> Harm | None:
        gained = counts.gained_on(known.get(name, Counts()))
        if not (gained.nan or (gained.inf and name not in self._masked)):
            return None
        self._doubted[name] = counts
        return Harm(self.step, role, name, gained.kind, is_doubtful=name not in self._confirmed)

    def gradients(self, parameters: list[torch.Tensor], scale: float) -> tuple[dict[str, float], Harm | None]:
        name_of = self._state.name_of
        named = [(name_of(each), grad) for each in parameters if each.is_leaf and (grad := each.grad) is not None]
        norms = [norm / scale for norm in measuring.norms([gradient for _, gradient in named])]
        for _, gradient in named if 0.0 in norms else ():
            self._require_readable(gradient, "a gradient")
        found = {name: norm for (name, _), norm in zip(named, norms, strict=True)}
        return found, harm_in_gradients(self.step, named, norms, scale, self._above)

    def buffers(self) -> Harm | None:
        return self._stored("buffer", self._state.buffers, by_optimizer=False)

    def parameters(self, *, were_updated: bool) -> Harm | None:
        return self._stored("parameter", self._state.parameters, by_optimizer=were_updated)

    def may_state_overflow(self, largest_norm: float) -> bool:
        return may_state_overflow((tensor for _, tensor in self._state.parameters), largest_norm)

    def optimizer_state(self) -> Harm | None:
        return self._stored("state", list(self._optimizer_state()), by_optimizer=True)

    def _stored(self, role: str, tensors: Named, *, by_optimizer: bool) -> Harm | None:
        doubt = None
        for name, tensor, counts in non_finite(tensors):
            gained = counts.gained_on(self._known.get(name, Counts()))
            if role != "state" and not self._state.is_optimized(tensor):
                if tensor.ndim > 1 and measuring.holds_only_negative_inf(tensor):
                    self._masked.add(name)
                found = self._doubt(role, name, counts, self._known)
                doubt = doubt or found
            elif gained.nan or (gained.inf and by_optimizer):  # an update cannot be run again
                return Harm(self.step, role, name, gained.kind)
            if name not in self._doubted:
                self._known[name] = counts
        return doubt

    def _optimizer_state(self) -> Iterator[tuple[str, torch.Tensor]]:
        for optimizer in self._state.optimizers:
            yield from state_of(optimizer, self._state.name_of)


def kind_of(number: float) -> str:
    """Empty for a finite number."""
    return Counts(math.isnan(number), math.isinf(number)).kind


def harm_in_loss(step: int, loss: float, above: float) -> Harm | None:
    kind = kind_of(loss) or ("large" if abs(loss) > above else "")
    return Harm(step, "loss", LOSS, kind) if kind else None


def harm_in_gradients(step: int, named: Named, norms: list[float], scale: float, above: float) -> Harm | None:
    """`norms` are free of the loss scale, which the gradients still carry."""
    if math.isfinite(total := sum(norms)) and total <= above:
        return None
    for (name, gradient), norm in zip(named, norms, strict=True):
        if not math.isfinite(norm) or norm > above:
            kind = measuring.counts(gradient).kind
            if kind or measuring.peak(gradient) / scale > above:
                return Harm(step, "gradient", name, kind or "large")
    return None


def may_state_overflow(parameters: Iterable[torch.Tensor], largest_norm: float) -> bool:
    """Whether an optimizer's state could overflow while the parameters stay finite."""
    return largest_norm > _NORM_WHOSE_SQUARE_MAY_OVERFLOW or torch.float16 in map(attrgetter("dtype"), parameters)


def state_of(optimizer: Optimizer, name_of: Callable[[torch.Tensor], str]) -> Iterator[tuple[str, torch.Tensor]]:
    for parameter in parameters_of(optimizer):
        for key, item in optimizer.state.get(parameter, {}).items():
            if isinstance(item, torch.Tensor):
                yield f"{key} of {name_of(parameter)}", item


def non_finite(tensors: Named) -> Iterator[tuple[str, torch.Tensor, Counts]]:
    norms = measuring.norms([tensor for _, tensor in tensors])
    if math.isfinite(sum(norms)):
        return
    for (name, tensor), norm in zip(tensors, norms, strict=True):
        if not math.isfinite(norm) and (counts := measuring.counts(tensor)).kind:
            yield name, tensor, counts
