"""Says that `DataParallel` hides the forward pass: it runs each replica on a thread that no mode follows."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from recorder.capture.gate import Gate
from recorder.internals.patches import Patches
from recorder.tracefile.messages import warn

_GAP = "`DataParallel` ran the model on threads of its own, and their ops are not recorded"


@dataclass(eq=False)
class Replicas:
    _gate: Gate

    def __post_init__(self) -> None:
        self._patches = Patches()
        self._has_warned = False

    def install(self) -> None:
        module = sys.modules["torch.nn.parallel.data_parallel"]  # as an attribute, the name is a function's
        original = module.parallel_apply

        def parallel_apply(modules: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
            if len(modules) > 1 and self._gate.sees_ops():
                self._gate.safely(self._note)
            return original(modules, *args, **kwargs)

        self._patches.apply(module, "parallel_apply", parallel_apply)

    def remove(self) -> None:
        self._patches.undo()

    def _note(self) -> None:
        self._gate.caveats.gap(_GAP)
        if not self._has_warned:
            self._has_warned = True
            warn(f"{_GAP}; start one process for each GPU with `torchrun`, or leave one in CUDA_VISIBLE_DEVICES")
