"""Records the processes of `torch.multiprocessing.spawn` and `start_processes` as the ranks of a run."""

from __future__ import annotations

import inspect
import multiprocessing.spawn
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, wraps
from importlib import import_module
from multiprocessing.process import BaseProcess
from multiprocessing.sharedctypes import RawArray
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from recorder.environment import Rank
from recorder.internals.patches import Patches
from recorder.launch.plan import ENTRY, Plan
from recorder.ranks import group_store
from recorder.tracefile import files

if TYPE_CHECKING:
    from recorder.session import Session


@dataclass(eq=False)
class _Spawn:
    """It stands in for the program's function until each process is about to start."""

    function: Callable[..., object]
    plan: Plan  # of its first process
    is_forked: bool
    were_idle: Any  # shared memory: each process says whether it turned out to be no rank, and left no trace


@dataclass(frozen=True)
class _Beginning:
    """Unpickling it starts the launcher, before the new process imports the script."""

    plan: Plan

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module(ENTRY).begin, (self.plan.to_text(),)


class Spawns:
    """While there are ranks, `run.h5` stands for them, and this process's trace is `run.parent.h5`."""

    def __init__(self, session: Session, plan: Plan, run_forked: Callable[..., None]) -> None:
        self._sink, self._gate, self._plan, self._run_forked = session.sink, session.gate, plan, run_forked
        self._output = Path(plan.output)
        self._patches = Patches()
        self._process = os.getpid()
        self._starting = threading.local()
        self._count = 0
        self._spawns: list[_Spawn] = []

    @property
    def paths(self) -> list[Path]:
        """What stands for the ranks of each spawn."""
        return [Path(spawn.plan.output) for spawn in self._spawns]

    def install(self) -> None:
        home: Any = sys.modules["torch.multiprocessing.spawn"]  # as an attribute, the name is a function's
        start_processes = self._wrap_start_processes(home.start_processes)
        for module in (home, torch.multiprocessing):
            self._patches.apply(module, "start_processes", start_processes)
        self._patches.apply(home.ProcessContext, "join", self._wrap_join(home.ProcessContext.join))
        self._patches.apply(BaseProcess, "start", self._wrap_start(BaseProcess.start))
        prepare = partial(self._preparation_data, multiprocessing.spawn.get_preparation_data)
        self._patches.apply(multiprocessing.spawn, "get_preparation_data", prepare)

    def remove(self) -> None:
        self._patches.undo()
        self._gate.safely(self._forget_helpers)

    def _wrap_start_processes(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def start_processes(*args: Any, **kwargs: Any) -> Any:
            try:
                call = inspect.signature(original).bind(*args, **kwargs)
            except TypeError:
                return original(*args, **kwargs)
            call.apply_defaults()
            self._gate.safely(self._follow, call.arguments)
            return original(*call.args, **call.kwargs)

        return start_processes

    def _follow(self, arguments: dict[str, Any]) -> None:
        count = arguments["nprocs"]
        if os.getpid() != self._process or not isinstance(count, int) or count < 1:
            return
        if group_store() is not None and self._sink.rank.world_size > 1:
            self._gate.caveats.unseen("the processes that a rank spawns are not recorded")
            return
        import_module(ENTRY)  # or no process would start
        were_idle, plan = RawArray("b", count), self._make_room(count)
        method = multiprocessing.get_context(arguments["start_method"]).get_start_method()
        arguments["fn"] = spawn = _Spawn(arguments["fn"], plan, method == "fork", were_idle)
        self._spawns.append(spawn)
        self._sink.write_note("spawn", {"id": plan.run_id, "trace": Path(plan.output).name})

    def _make_room(self, count: int) -> Plan:
        """Under Slurm there may be a parent on each machine."""
        self._count += 1
        output, parent = self._output, self._sink.rank
        if not self._spawns:
            self._sink.move(output.with_stem(f"{output.stem}.parent").name)
        else:
            output = output.with_stem(f"{output.stem}.spawn{self._count}")
        first, world_size = parent.number * count, parent.world_size * count
        for number in range(first, first + count):  # a process that dies early must not leave an earlier run's to read
            with suppress(OSError):
                files.retire(Rank(number, world_size).path_of(output), overwrite=self._plan.options.get("overwrite"))
        return replace(
            self._plan,
            output=str(output),
            rank=first,
            world_size=world_size,
            run_id=f"{self._sink.run_id}-{self._count}",
            parent=self._sink.given_path.name,
            search_path=[each for each in sys.path if isinstance(each, str)],
        )

    def _wrap_start(self, original: Callable[[BaseProcess], None]) -> Callable[[BaseProcess], None]:
        @wraps(original)
        def start(process: Any) -> None:
            arguments = getattr(process, "_args", ())
            if not (arguments and isinstance(spawn := arguments[0], _Spawn)):
                return original(process)
            plan = replace(spawn.plan, rank=spawn.plan.rank + arguments[1])
            run = partial(self._run_forked, plan) if spawn.is_forked else import_module(ENTRY).run
            process._args = (partial(run, spawn.were_idle, spawn.function), *arguments[1:])
            self._starting.plan = None if spawn.is_forked else plan
            try:
                return original(process)
            finally:
                self._starting.plan = None

        return start

    def _preparation_data(self, original: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
        plan = getattr(self._starting, "plan", None)
        return original(name) | ({} if plan is None else {ENTRY: _Beginning(plan)})

    def _wrap_join(self, original: Callable[..., bool]) -> Callable[..., bool]:
        @wraps(original)
        def join(*args: Any, **kwargs: Any) -> bool:
            have_ended = original(*args, **kwargs)
            self._gate.safely(self._forget_helpers)
            return have_ended

        return join

    def _forget_helpers(self) -> None:
        """After processes that only prepared data, `run.h5` is this process's again."""
        for spawn in [spawn for spawn in self._spawns if all(spawn.were_idle)]:
            self._spawns.remove(spawn)
            self._sink.write_note("spawn", {"id": spawn.plan.run_id, "trace": None})
            if not self._spawns:
                self._sink.move()
