"""Follows DataLoaders, which have no hooks: which samples each batch holds, and how the program counts it."""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from recorder.internals.patches import Patches
from recorder.internals.private import never_compiled
from recorder.loop.listener import Listener, LoadedBatch


@dataclass
class _Epoch:
    number: int
    has_indices: bool
    batches: int = 0
    drawn: deque[Any] = field(default_factory=deque)  # workers load ahead, and deliver in this order


class Loaders:
    """An epoch that began before the patches has no known indices or count."""

    def __init__(self, listeners: list[Listener], is_ours: Callable[[], bool]) -> None:
        self._listeners = listeners
        self._is_ours = is_ours
        self._epochs_begun: weakref.WeakKeyDictionary[DataLoader[Any], int] = weakref.WeakKeyDictionary()
        self._epochs: weakref.WeakKeyDictionary[Any, _Epoch] = weakref.WeakKeyDictionary()  # by iterator

    def patch(self, patches: Patches) -> None:
        names = ("__init__", "_reset", "_next_index", "__next__")
        begin, reset, draw, load = (getattr(_BaseDataLoaderIter, name) for name in names)

        @wraps(begin)
        def begin_first_epoch(iterator: Any, loader: DataLoader[Any]) -> None:
            begin(iterator, loader)
            if not loader.num_workers:  # one with workers is reset next
                self._begin_epoch(iterator, loader)

        @wraps(reset)
        def begin_epoch(iterator: Any, loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
            reset(iterator, loader, *args, **kwargs)
            self._begin_epoch(iterator, loader)

        @wraps(draw)
        def draw_indices(iterator: Any) -> Any:
            indices = draw(iterator)
            if (epoch := self._epochs.get(iterator)) and epoch.has_indices:
                epoch.drawn.append(indices)
            return indices

        @wraps(load)
        @never_compiled
        def load_next(iterator: Any) -> Any:
            return self._load(iterator, load)

        for name, patch in zip(names, (begin_first_epoch, begin_epoch, draw_indices, load_next), strict=True):
            patches.apply(_BaseDataLoaderIter, name, patch)

    def _begin_epoch(self, iterator: Any, loader: DataLoader[Any]) -> None:
        if not self._is_ours() or type(loader).__hash__ is None:
            return
        number = self._epochs_begun[loader] = self._epochs_begun.get(loader, -1) + 1
        is_ordered = getattr(loader, "in_order", True) or not loader.num_workers
        self._epochs[iterator] = _Epoch(number, is_ordered and not isinstance(loader.dataset, IterableDataset))

    def _load(self, iterator: Any, load: Callable[[Any], Any]) -> Any:
        epoch, batch, contents = self._epochs.get(iterator), None, None
        listeners = self._listeners if self._is_ours() else []
        for listener in listeners:
            listener.before_loading(iterator._num_workers > 0)
        try:
            contents = load(iterator)
            if epoch is not None:
                batch = LoadedBatch(_as_rows(epoch.drawn[0]) if epoch.drawn else None, epoch.batches, epoch.number)
                epoch.batches += 1
            return contents
        finally:
            if epoch is not None and epoch.drawn:
                epoch.drawn.popleft()
            for listener in listeners:
                listener.after_loading(batch, contents)


def _as_rows(drawn: Any) -> list[Any]:
    """Without a batch sampler the loader draws one index, or whatever its sampler makes."""
    return list(drawn) if isinstance(drawn, list | tuple) or getattr(drawn, "ndim", 0) > 0 else [drawn]
