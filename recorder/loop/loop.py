"""The one owner of the patches and hooks on a training loop. It tells its listeners, in their order, what happens."""

from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import torch
from torch.optim import Optimizer

from recorder.internals.patches import Patches
from recorder.internals.private import is_tracing, never_compiled
from recorder.loop.listener import Backward, Listener
from recorder.loop.loaders import Loaders
from recorder.loop.readouts import patch_readouts
from recorder.loop.scalers import Scalers
from recorder.loop.updates import Updates
from recorder.stacks.sites import PHASE_MARKERS
from recorder.tracefile.schema import Phase

_autograd: Any = torch.autograd


class Loop:
    """It follows one thread, and those that `is_worker` says work for it, as autograd's own do."""

    def __init__(self, is_worker: Callable[[], bool]) -> None:
        self._is_worker = is_worker
        self._thread: int | None = get_ident()
        self._patches = Patches()
        self.listeners: list[Listener] = []
        self.backward_depth = 0  # of nested passes
        self.scalers = Scalers(self.listeners, self.owns_this_thread)
        self._loaders = Loaders(self.listeners, self.owns_this_thread)
        self._updates = Updates(self.listeners, self.owns_this_thread, self.scalers)

    def install(self) -> None:
        self.follow_this_thread()
        self._updates.install()
        self.scalers.patch(self._patches)
        self._loaders.patch(self._patches)
        patch_readouts(self._patches, self.listeners)
        self._run_engine = _autograd._engine_run_backward  # no public hook sees the roots of every backward pass
        self._patches.apply(_autograd, "_engine_run_backward", self._run_backward)

    def remove(self) -> None:
        """Called from inside an update, it needs another call."""
        self._updates.remove()
        self._patches.undo()

    def follow_this_thread(self) -> None:
        self._thread = get_ident()

    def close(self) -> None:
        """Silences the hooks, also those that are still running."""
        self._thread = None

    def owns_this_thread(self) -> bool:
        return get_ident() == self._thread

    def begin_step(self) -> None:
        for listener in self.listeners:
            listener.begin_step()

    def end_step(self) -> bool:
        verdicts = [listener.end_step() for listener in self.listeners]
        return any(verdicts)

    def before_update(self, optimizer: Optimizer, gradient_scale: float | None) -> None:
        """For a replay, which runs no `step`."""
        for listener in self.listeners:
            listener.before_update(optimizer, gradient_scale)

    def after_update(self, optimizer: Optimizer) -> None:
        """For a replay, which runs `step` without its hooks."""
        for listener in self.listeners:
            listener.after_update(optimizer)

    def harm_met(self, news: str) -> None:
        for listener in self.listeners:
            listener.harm_met(news)

    def leave(self) -> None:
        for listener in self.listeners:
            listener.leave()

    @never_compiled
    def _run_backward(self, t_outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        is_ours = self.owns_this_thread() or self._is_worker()
        if not is_ours or is_tracing():
            is_another_run = not is_ours and self._thread is not None and torch._C._current_graph_task_id() == -1
            for listener in self.listeners if is_another_run else ():
                listener.backward_on_another_thread()
            return self._run_engine(t_outputs, *args, **kwargs)
        depth, creates_graph = self.backward_depth, kwargs.get("create_graph", args[2:3] == (True,))
        backward = Backward(t_outputs, depth > 0, bool(kwargs.get("accumulate_grad")), creates_graph)
        try:
            for listener in self.listeners:
                listener.before_backward(backward)
            self.backward_depth = depth + 1
            backward.result = self._run_engine(t_outputs, *args, **kwargs)
            backward.has_finished = True
            return backward.result
        except Exception as error:
            for listener in self.listeners:
                listener.backward_raised(error)
            raise
        finally:
            self.backward_depth = depth
            for listener in self.listeners:
                listener.after_backward(backward)


PHASE_MARKERS[Loop._run_backward.__code__] = Phase.BACKWARD
