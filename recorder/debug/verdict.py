"""Whether what `debug_inf_nan` ran did harm, judged by a recording that writes nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from recorder import active
from recorder.loop.listener import Listener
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
        self._session.loop.listeners.append(self)
        self.harm: str | None = None

    @contextmanager
    def judging(self) -> Iterator[None]:
        session = self._session
        active.judging.append(session)
        try:
            session.loop.install()
            session.stepper.steps.enter_explicit_step()
            session.window.attach()
            yield
        except BaseException as error:
            session.gate.safely(session.meetings.raised, error)
            raise
        finally:
            active.judging.remove(session)
            session.release()
            session.close(None)

    def add_result(self, result: object) -> None:
        self._session.gate.safely(self._session.marks.add_result, result)

    def harm_met(self, news: str) -> None:
        self.harm = self.harm or news

    def end_step(self) -> bool:
        harm = self._session.detector.harm
        self.harm = harm.describe() if harm else self.harm
        return False
