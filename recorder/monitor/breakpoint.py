"""`break_at`: stops in the debugger just before one op."""

from dataclasses import dataclass

from recorder.capture.gate import Gate
from recorder.capture.ledger.rows import Rows
from recorder.capture.steps.keeper import Keeper
from recorder.monitor.announcer import say
from recorder.monitor.debugger import open_debugger
from recorder.options import Options
from recorder.tracefile.messages import warn


@dataclass(eq=False)
class Breakpoint:
    _options: Options
    _gate: Gate
    _rows: Rows
    _keeper: Keeper

    def __post_init__(self) -> None:
        self._op = self._options.break_op
        if self._op is not None:
            self._gate.before_op = self._gate.before_every_op = self._check

    def _check(self, operator: str) -> None:
        if (self._rows.step, self._rows.op_count) == self._op and not self._keeper.in_batch:
            self._op = self._gate.before_op = self._gate.before_every_op = None
            say(f"stopped before op {self._options.break_at}, `{operator}`")
            with self._gate.paused():
                open_debugger()

    def warn_if_missed(self) -> None:
        if self._op is not None:
            self._op = None
            warn(f"the run had no op {self._options.break_at}, so `break_at` never stopped")
