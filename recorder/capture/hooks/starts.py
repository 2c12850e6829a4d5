"""Notes where small parameters began, since the steps that would show their drift are seldom kept."""

import weakref
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from recorder import stats
from recorder.capture.gate import Gate
from recorder.capture.ledger.modules import Modules
from recorder.loop.listener import Listener
from recorder.rules.starts import MOST_ELEMENTS, MOST_PARAMETERS
from recorder.sink import Sink
from recorder.stacks.variables import variable_name
from recorder.tracefile.strings import json_number


class Starts(Listener):
    def __init__(self, gate: Gate, sink: Sink, modules: Modules, present_step: Callable[[], int]) -> None:
        self._gate, self._sink, self._modules, self._present_step = gate, sink, modules, present_step
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._room = MOST_PARAMETERS

    def before_update(self, optimizer: Optimizer, gradient_scale: float | None) -> None:
        if self._room and optimizer not in self._seen:
            self._seen.add(optimizer)
            self._gate.safely(self._note, optimizer)

    def _note(self, optimizer: Optimizer) -> None:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        small = sorted((each for each in parameters if 0 < each.numel() <= MOST_ELEMENTS), key=Tensor.numel)
        small, ranges = small[: self._room], {}
        self._room -= len(small)
        names = {id(tensor): name for _, name, tensor in self._modules.tensors()} if small else {}
        for each in small:
            if (name := names.get(id(each)) or variable_name(each)) and (found := stats.measure(each)):
                ranges[name] = [json_number(float(found.summary[end])) for end in ("min", "max")]
        if ranges:
            self._sink.write_note("start", {"step": self._present_step(), "ranges": ranges})
