"""Sees elements leave torch in ways that run no op."""

from dataclasses import dataclass

import torch

from recorder.capture.gate import Gate
from recorder.capture.trails.meetings import Meetings
from recorder.capture.trails.trails import Trails
from recorder.internals.private import is_unobserved, never_compiled
from recorder.loop.listener import Listener, Readout
from recorder.rules.harm import How


@dataclass(eq=False)
class Readouts(Listener):
    _gate: Gate
    _trails: Trails
    _meetings: Meetings
    readouts = ("numpy", "tolist", "__repr__", "__reduce_ex__")

    def read_out(self, readout: Readout) -> None:
        if readout.caller.f_globals.get("__name__") != "copy":  # which takes a tensor apart as pickle does
            self.note(readout.how, readout.tensor, readout.name)

    @never_compiled
    def note(self, how: How, tensor: torch.Tensor, name: str) -> None:
        if self._gate.sees_ops() and not is_unobserved():
            self._gate.safely(self._trails.read_out, how, tensor, name)
            self._gate.safely(self._meetings.after_op)
