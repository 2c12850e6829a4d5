"""Records the ranks for which Lightning's `ddp` starts the script again. This process becomes one of them."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from recorder.environment import Rank
from recorder.internals.late_import import WhenImported
from recorder.internals.patches import Patches
from recorder.launch.plan import ENTRY, Plan
from recorder.tracefile import files

_PACKAGES = ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning")
_SECONDS_TO_CLOSE = 10.0


class Relaunches:
    def __init__(self, plan: Plan) -> None:
        self._plan = replace(plan, run_id=os.urandom(16).hex())
        self._patches = Patches()
        self._hooks = [
            WhenImported(f"{name}.strategies.launchers.subprocess_script", self._patch) for name in _PACKAGES
        ]
        self.count = 0

    def install(self) -> None:
        for hook in self._hooks:
            hook.install()

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._patches.undo()
        self._hooks = []

    def wait_for_traces(self, own: Rank, path: Path) -> None:
        """Lightning does not wait for its ranks, and a scheduler kills them once this process has ended."""
        paths = [Rank(own.number + 1 + index, own.world_size).path_of(path) for index in range(self.count)]
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        while any(map(files.is_in_use, paths)) and time.monotonic() < deadline:
            time.sleep(0.05)

    def _patch(self, module: Any) -> None:
        for name in {"_basic_subprocess_cmd", "_hydra_subprocess_cmd"} & vars(module).keys():
            self._patches.apply(module, name, self._wrapped(getattr(module, name)))

    def _wrapped(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def command(*args: Any, **kwargs: Any) -> Any:
            made = original(*args, **kwargs)
            return (self._recorded(made[0]), *made[1:]) if isinstance(made, tuple) else self._recorded(made)

        return command

    def _recorded(self, command: Sequence[str]) -> Sequence[str]:
        """Lightning asks for one command for each further rank of this machine, in their order."""
        if ENTRY in command:  # a trainer's function is Fabric's, which may be wrapped already
            return command
        self.count += 1
        world_size = os.environ.get("WORLD_SIZE", "")
        if not self._hooks or not world_size.isdecimal() or find_spec(ENTRY.partition(".")[0]) is None:
            return command
        plan = replace(self._plan, rank=self.count % int(world_size), world_size=int(world_size))
        return [command[0], "-m", ENTRY, plan.to_text(), *command[1:]]
