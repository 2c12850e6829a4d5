"""`break_at`: stops in the debugger just before one op."""

from recorder.monitor.debugger import open_debugger
from recorder.monitor.harm import say
from recorder.session import Session
from recorder.tracefile.messages import warn


class Breakpoint:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._op = session.options.break_op
        if self._op is not None:
            session.before_op = session.before_every_op = self._check

    def _check(self, operator: str) -> None:
        session = self._session
        if (session.rows.step, session.rows.op_count) == self._op and not session.keeper.in_batch:
            self._op = session.before_op = session.before_every_op = None
            say(f"stopped before op {session.options.break_at}, `{operator}`")
            with session.paused():
                open_debugger()

    def warn_if_missed(self) -> None:
        if self._op is not None:
            self._op = None
            warn(f"the run had no op {self._session.options.break_at}, so `break_at` never stopped")
