"""Notes which samples each batch of a DataLoader holds, and in which memory."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from recorder.capture.gate import Gate
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.values import Values
from recorder.loop.listener import Listener, LoadedBatch


@dataclass(eq=False)
class Batches(Listener):
    _gate: Gate
    _rows: Rows
    _values: Values

    def after_loading(self, batch: LoadedBatch | None, contents: object) -> None:
        if batch is not None and self._gate.is_recording:
            self._gate.safely(self._note, batch, contents)

    def _note(self, batch: LoadedBatch, contents: object) -> None:
        leaves = tree_leaves(dict(contents) if isinstance(contents, Mapping) else contents)
        storages = [self._values.storage_of(leaf).id for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self._rows.add_note("batch", self._rows.op_count, {**batch.facts(), "storages": storages})
