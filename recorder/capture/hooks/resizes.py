"""FSDP frees a storage by resizing it, which no op shows. Its summary has to be launched before that."""

from functools import wraps
from typing import Any

import torch

from recorder.capture.gate import Gate
from recorder.capture.ledger.backlog import Backlog
from recorder.internals.patches import Patches
from recorder.internals.private import never_compiled


class Resizes:
    def __init__(self, gate: Gate, backlog: Backlog) -> None:
        self._gate, self._backlog = gate, backlog
        self._patches = Patches()

    def install(self) -> None:
        original = torch.UntypedStorage.resize_

        @wraps(original)
        @never_compiled
        def resize(memory: torch.UntypedStorage, *args: Any) -> Any:
            if self._backlog.is_pending:
                self._gate.safely(self._backlog.before_write, [memory])
            return original(memory, *args)

        self._patches.apply(torch.UntypedStorage, "resize_", resize)

    def remove(self) -> None:
        self._patches.undo()
