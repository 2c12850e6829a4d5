"""An op that an inf or a nan may have passed, less its tensors, so that it can wait for a device's summaries."""

import math
from typing import NamedTuple

import torch

from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.storages import WEIGHT, Value
from recorder.internals.tensors import unwrapped
from recorder.rules.masks import adds_masks
from recorder.rules.standing import Act
from recorder.stacks.bytecode import constants_passed
from recorder.stacks.sources import origin_of
from recorder.stacks.variables import program_frames
from recorder.tracefile.schema import Kind


class Setting(NamedTuple):
    """What the run is in the middle of."""

    is_expected: bool
    in_backward: bool
    is_scaled: bool


class Passage(Call):
    __slots__ = ("constants", "has_graph", "is_whole", "may_be_trained", "passes", "setting", "sources", "targets")

    def __init__(self, call: Call, setting: Setting) -> None:
        self.operator, self.form, self.site, self.scalars = call.operator, call.form, call.site, call.scalars
        self.index, self.counter, self.lanes = call.index, call.counter, call.lanes
        self.inputs, self.outputs, self.setting = call.inputs, call.outputs, setting
        self.sources = [value.storage() for value in call.inputs]
        self.targets = [value.storage() for value in call.outputs]
        self.passes = [storage.model_pass if storage else 0 for storage in self.sources]
        self.has_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors)
        self.may_be_trained = self.has_graph or not torch.is_grad_enabled()  # unlike a detached metric
        overwritten = zip(call.outputs, call.results, strict=False) if call.form.written else ()
        self.is_whole = {value.index for value, tensor in overwritten if _fills_storage(value, tensor)}
        self.constants = _constants() if self._may_take_constant() else []

    def _may_take_constant(self) -> bool:
        if self.operator.lifts:
            return self.inputs[0].layout.is_inexact
        return any(math.isnan(each) or (math.isinf(each) and not self.operator.moves) for each in self.scalars)

    def is_clear(self) -> bool:
        """Whether no inf or nan is in its tensors, or in their past."""
        for value in (*self.inputs, *self.outputs):
            if value.measurement and value.measurement.kinds:
                return False
        return not any(storage and storage.trail for storage in (*self.sources, *self.targets))

    def spells(self, *, is_nan: bool) -> bool:
        return any(math.isnan(number) is is_nan for number in self.constants)

    def takes_number(self, *, is_nan: bool) -> bool:
        return any(map(math.isnan if is_nan else math.isinf, self.scalars))

    def act(self, output: int, places: list[int], *, on_trained_line: bool) -> Act:
        operator, layout = self.operator, self.outputs[output].layout
        numbers = [place for place in places if self.inputs[place].layout.is_inexact]
        passes = [self.passes[place] for place in numbers]
        mixes = not (operator.is_pointwise or operator.moves or operator.facts.is_loss)
        return Act(
            facts=operator.facts,
            is_pointwise=operator.is_pointwise,
            only_moves=operator.moves or operator.facts.copies or operator.is_collective,
            numel=layout.numel,
            long_dims=layout.long_dims,
            narrowest=min((self.inputs[place].layout.numel for place in places), default=layout.numel),
            is_models=any(passes),
            applies_weights=WEIGHT in passes or (mixes and len(passes) > 1 and any(passes)),
            divides_by_models=any(self.passes[place] for place in self.form.divisors),
            adds_masks=adds_masks(operator.key, (_lowest_share(self.inputs[place]) for place in numbers)),
            in_module=self.site.outermost_call_depth is not None,
            on_trained_line=on_trained_line and self.may_be_trained,
            is_expected=self.setting.is_expected,
            is_scaled=self.setting.is_scaled,
            takes_nan=self.takes_number(is_nan=True),
            takes_inf=self.takes_number(is_nan=False),
            spells_nan=self.spells(is_nan=True),
        )


def _constants() -> list[float]:
    """Those of the line that called torch, and of torch's own lines inside it."""
    found: list[float] = []
    for frame in program_frames():
        found += constants_passed(frame)
        if origin_of(frame.f_code.co_filename) != "torch":
            break
    return found


def _fills_storage(value: Value, tensor: torch.Tensor) -> bool:
    layout = value.layout
    return not layout.is_dense or layout.numel * layout.itemsize >= unwrapped(tensor).untyped_storage().nbytes()


def _lowest_share(value: Value) -> float:
    """Its finite minimum, as a share of its dtype's range."""
    if value.measurement is None or value.kinds & ~Kind.NEG_INF or not value.layout.dtype.is_floating_point:
        return 0.0
    return float(value.measurement.summary["min"]) / torch.finfo(value.layout.dtype).max
