"""Whether what `debug_inf_nan` ran did harm, judged by a recording that writes nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from recorder import active
from recorder.capture.trails.meetings import Met
from recorder.loop.listener import Listener
from recorder.monitor.detector import Judge
from recorder.options import Options
from recorder.session import Session
from recorder.sink import Needs, Sink
from recorder.tracefile.strings import Strings


class _NoFile(Sink):
    def __init__(self) -> None:
        pass

    def write_rows(self, step: int, tables: Mapping[str, bytearray]) -> None:
        pass

    def commit(self, step: int, flags: int, needs: Needs, *, is_bad: bool, is_wanted: bool) -> None:
        pass

    def write_note(self, kind: str, facts: dict[str, Any], data: bytes = b"") -> None:
        pass


class Verdict(Listener):
    def __init__(self) -> None:
        self._session = Session(_NoFile(), Strings(), Options(keep_source=False, keep_data=False, tensor_budget=0))
        self._judge = Judge(self._session)
        self._session.listener = self
        self.harm: str | None = None

    @contextmanager
    def judging(self) -> Iterator[None]:
        session = self._session
        active.judging.append(session)
        try:
            session.open()
            session.steps.enter_explicit_step()
            session.attach()
            yield
        except BaseException as error:
            session.safely(session.note_error, error)
            raise
        finally:
            active.judging.remove(session)
            session.release()
            session.close(None)

    def add_result(self, result: object) -> None:
        self._session.safely(self._session.marks.add_result, result)

    def before_update(self, optimizer: Optimizer, gradient_scale: float | None) -> None:
        self._session.safely(self._judge.before_update, gradient_scale)

    def met(self, met: Met) -> None:
        self.harm = self.harm or self._judge.news_in(met)

    def end_step(self) -> bool:
        self._judge.conclude()
        self.harm = self._judge.harm.describe() if self._judge.harm else self.harm
        return False
