"""Signs that an unrecorded call has met an inf or a nan, such as one that tests its loss and returns early."""

import math
from collections.abc import Iterator
from itertools import takewhile
from types import FrameType

import torch

from recorder.internals.private import Unobserved, is_unobserved
from recorder.loop.listener import Backward, Listener, Readout
from recorder.stacks import cells
from recorder.stacks.frames import locals_of
from recorder.stacks.sources import origin_of
from recorder.stacks.variables import frames_from
from recorder.watching import measuring


class Clues(Listener):
    """A clue is a line that read a non-finite number, or a variable that held one when a tensor was last read."""

    readouts = ("item", "__float__", "__bool__", "tolist", "numpy", "__repr__")

    def __init__(self, largest: int) -> None:
        self._largest = largest  # in bytes; what is larger is a data set
        self.begin_call()
        self.stop()

    def begin_call(self) -> None:
        self.lines: dict[str, None] = {}
        self._frames: list[FrameType] = []
        self._is_listening, self._has_trained = True, False

    def stop(self) -> None:
        self._is_listening, self._frames = False, []

    def before_backward(self, backward: Backward) -> None:
        """The frames are let go, or their tensors would stay alive through it."""
        self._has_trained, self._frames = True, []

    def found(self) -> set[str]:
        """Call inside `Unobserved`, when the call has ended."""
        variables = (each for frame in self._frames for each in self._non_finite_variables(frame))
        return {*self.lines, *variables}

    def read_out(self, readout: Readout) -> None:
        _, name, tensor, result, caller = readout
        is_bad = type(result) is float and not math.isfinite(result)
        if not self._is_listening or (self._has_trained and not is_bad) or is_unobserved():
            return
        inside = takewhile(lambda frame: origin_of(frame.f_code.co_filename) != "recorder", frames_from(caller))
        frames = [frame for frame in inside if origin_of(frame.f_code.co_filename) in ("user", "library")]
        if not self._has_trained:
            self._frames = frames
            with Unobserved():
                is_bad = is_bad or (name in ("tolist", "numpy", "print") and self._is_non_finite(tensor))
        if is_bad and frames:
            self.lines[cells.place(frames[0].f_code.co_filename, frames[0].f_lineno)] = None

    def _non_finite_variables(self, frame: FrameType) -> Iterator[str]:
        for name, variable in locals_of(frame).items():
            if issubclass(type(variable), torch.Tensor) and self._is_non_finite(variable):
                yield f"`{name}` in {frame.f_code.co_name}"

    def _is_non_finite(self, tensor: torch.Tensor) -> bool:
        """In more than a single number, an inf is most often a mask."""
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or tensor.numel() * tensor.itemsize > self._largest:
            return False
        if math.isfinite(measuring.norms([tensor])[0]):
            return False
        return tensor.numel() == 1 or measuring.counts(tensor).nan > 0
