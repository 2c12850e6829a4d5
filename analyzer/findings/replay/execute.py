"""Runs a recipe with torch."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from analyzer.findings.replay.allowed import checked_arguments, find_operator
from analyzer.findings.replay.answer import Attempt, Result
from analyzer.findings.replay.recipe import Input, Recipe
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import TensorArgument, TorchArgument
from recorder.tracefile.schema import sample_positions

VERSION = str(torch.__version__)
_COMPLEX = {"float32": "complex64", "float64": "complex128"}


def widened(dtype: str, precision: str) -> str:
    if precision == "recorded" or dtype not in FLOAT_LIMITS or FLOAT_LIMITS[dtype].eps <= FLOAT_LIMITS[precision].eps:
        return dtype
    return _COMPLEX[precision] if dtype.startswith("complex") else precision


class Call:
    """A recipe that has passed the allow-list."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.operator = find_operator(recipe.op.name)
        self.positional, self.keywords = checked_arguments(self.operator, recipe.op)
        self.device = "cuda" if recipe.device == "cuda" and torch.cuda.is_available() else "cpu"
        self.generator_state = recipe.generator_state if self.device == recipe.device else None

    def also_written(self) -> list[int]:
        """The positions of the inputs that the op overwrites without returning them."""
        op, returned = self.recipe.op, self.operator._schema.returns
        places = {(value.storage, value.offset): position for position, value in enumerate(op.inputs)}
        rest = op.outputs[sum(result.alias_info is not None for result in returned) :]
        return [places[value.storage, value.offset] for value in rest if (value.storage, value.offset) in places]

    def attempt(self, precision: str) -> Attempt:
        try:
            with self._as_recorded():
                outputs = self._run(precision)
            return Attempt(precision, tuple(map(_result, outputs)))
        except (RuntimeError, TypeError, ValueError, IndexError, OverflowError, MemoryError) as error:
            return Attempt(precision, (), str(error).strip().partition("\n")[0] or type(error).__name__)

    @contextmanager
    def _as_recorded(self) -> Iterator[None]:
        """Leaves the caller's generators as they were."""
        on_gpu = self.device == "cuda"
        with (
            torch.random.fork_rng(devices=[torch.cuda.current_device()] if on_gpu else []),
            torch.set_grad_enabled(self.recipe.grad_enabled),
            torch.autocast(self.device, enabled=False),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            if self.generator_state:
                (torch.cuda.set_rng_state if on_gpu else torch.set_rng_state)(_bytes(self.generator_state))
            yield

    def _run(self, precision: str) -> list[torch.Tensor]:
        built = {id(given): self._tensor(given, precision) for given in self.recipe.inputs}
        inputs = [built[id(given)] for given in self.recipe.inputs]
        positional = self._argument(self.positional, inputs, precision)
        keywords = {name: self._argument(item, inputs, precision) for name, item in self.keywords.items()}
        names = [parameter.name for parameter in self.operator._schema.arguments]
        if precision != "recorded" and "half_to_float" in names:
            positional[names.index("half_to_float")] = False
        returned = list(_tensors(self.operator(*positional, **keywords)))
        return returned + [inputs[position] for position in self.also_written()]

    def _tensor(self, given: Input, precision: str) -> torch.Tensor:
        flat = _bytes(given.data).view(getattr(torch, given.dtype))
        flat = flat.to("cpu" if given.on_host else self.device, getattr(torch, widened(given.dtype, precision)))
        tensor = flat.as_strided(given.shape, given.strides)
        tensor = tensor.conj() if given.conj else tensor
        return -tensor if given.neg else tensor

    def _argument(self, argument: Any, inputs: list[torch.Tensor], precision: str) -> Any:
        if isinstance(argument, list):
            return [self._argument(item, inputs, precision) for item in argument]
        if isinstance(argument, TensorArgument):
            return inputs[argument.position]
        if not isinstance(argument, TorchArgument):
            return argument
        if argument.kind == "device":
            return torch.device("cpu" if argument.name == "cpu" else self.device)
        return getattr(torch, widened(argument.name, precision))


def _bytes(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.zeros(0, dtype=torch.uint8)


def _tensors(returned: Any) -> Iterator[torch.Tensor]:
    if isinstance(returned, torch.Tensor):
        yield returned
    elif isinstance(returned, list | tuple):
        for item in returned:
            yield from _tensors(item)


def _result(tensor: torch.Tensor) -> Result:
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    numbers = real.detach().cpu().double().flatten()
    nan, pos_inf, neg_inf = (int(test(numbers).sum()) for test in (torch.isnan, torch.isposinf, torch.isneginf))
    finite = numbers[numbers.isfinite()]
    low = high = rms = math.nan
    if len(finite):
        low, high = finite.min().item(), finite.max().item()
        scale = max(abs(low), abs(high)) or 1.0
        rms = scale * (finite / scale).square().mean().sqrt().item()
    samples = tuple(numbers[position].item() for position in sample_positions(len(numbers)) if len(numbers))
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Result(dtype, tuple(tensor.shape), nan, pos_inf, neg_inf, low, high, rms, samples)
