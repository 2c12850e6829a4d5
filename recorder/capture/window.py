"""Switches the hooks on for the steps that are recorded, and off for the others."""

from dataclasses import dataclass
from threading import get_ident
from typing import Protocol

import torch
from torch.optim import Optimizer

from recorder.capture.gate import Gate
from recorder.capture.ledger.graph import ForwardOps, Graph, node_counter
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.values import Values
from recorder.capture.steps.stepper import Stepper
from recorder.loop.listener import Listener
from recorder.loop.loop import Loop
from recorder.options import Options


class Hook(Protocol):
    def install(self) -> None: ...

    def remove(self) -> None: ...


@dataclass(eq=False)
class Window(Listener):
    _options: Options
    _gate: Gate
    _loop: Loop
    _rows: Rows
    _values: Values
    _graph: Graph
    _stepper: Stepper
    _hooks: list[Hook]

    def attach(self) -> None:
        self.detach()  # Ctrl-C may have cut the last call of either short
        self._values.distrust()
        self._graph.forward_ops = {get_ident(): ForwardOps(node_counter())}
        for hook in self._hooks:
            hook.install()
        self._gate.mode.enter()
        self._gate.is_recording = True

    def detach(self) -> None:
        self._gate.is_recording = False
        if torch._C._current_graph_task_id() == -1:  # or the engine would put the mode back
            self._gate.mode.leave()
        for hook in self._hooks:
            hook.remove()

    def follow(self) -> None:
        """Call between steps, outside any op."""
        if self._rows.is_kept != self._gate.is_recording and self._loop.owns_this_thread():
            self.attach() if self._rows.is_kept else self.detach()

    def optimizer_called(self) -> None:
        self._gate.safely(self._stepper.steps.before_update)

    def after_update(self, optimizer: Optimizer) -> None:
        self._stepper.steps.after_update()

    def after_skip(self, *, is_scaled: bool) -> None:
        self._stepper.steps.after_update()

    def update_is_over(self) -> None:
        """Without explicit steps, the next one begins inside an op, where the mode cannot be switched."""
        if not self._stepper.steps.end_is_due or not self._loop.owns_this_thread():
            return
        if self._options.records(self._rows.step + 1):
            if not self._gate.is_recording:
                self.attach()
        elif not self._loop.scalers.update_will_follow:
            self._gate.safely(self._stepper.end_step)
            self.follow()
