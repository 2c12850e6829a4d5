"""Wires together what the launcher does about the processes that the program starts."""

from collections.abc import Callable
from pathlib import Path

from recorder.launch.plan import Plan
from recorder.launch.relaunches import Relaunches
from recorder.launch.spawns import Spawns
from recorder.launch.strays import Strays
from recorder.session import Session

_GAP = "no training step ran in this process, and the processes that it started are not recorded"


class Children:
    """`plan` is for them. `own_plan` is given if this process is a child itself, and then its own go unrecorded."""

    def __init__(self, session: Session, plan: Plan, run_forked: Callable[..., None], own_plan: Plan | None) -> None:
        self._session, self._own_plan, self._output = session, own_plan, Path(plan.output)
        self._strays, self._spawns, self._relaunches = Strays(), Spawns(session, plan, run_forked), Relaunches(plan)

    @property
    def spawned_paths(self) -> list[Path]:
        return self._spawns.paths

    def install(self) -> None:
        self._strays.install()
        if self._own_plan is None:
            self._spawns.install()
            self._relaunches.install()
        elif self._own_plan.parent is not None:
            facts = {"id": self._own_plan.run_id, "trace": self._own_plan.parent}
            self._session.gate.safely(self._session.sink.write_note, "parent", facts)

    def remove(self) -> None:
        for part in (self._relaunches, self._spawns, self._strays):
            part.remove()

    def wait_for_traces(self) -> None:
        sink = self._session.sink
        self._relaunches.wait_for_traces(sink.rank, self._output.with_name(sink.given_path.name))

    def note_unrecorded(self) -> None:
        """Call if this process was idle."""
        if not self.spawned_paths and (self._strays.may_have_trained or self._relaunches.count):
            self._session.gate.safely(self._session.gate.caveats.gap, _GAP)
