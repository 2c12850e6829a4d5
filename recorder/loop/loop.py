"""The one owner of the patches and hooks on a training loop. It tells its listeners, in their order, what happens."""

from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import torch
from torch.optim import Optimizer

from recorder.internals.patches import Patches
from recorder.internals.private import is_tracing, never_compiled
from recorder.loop.engine import call_engine, patch_engine
from recorder.loop.frameworks.following import Frameworks
from recorder.loop.graphs import Graphs, is_capturing
from recorder.loop.listener import Backward, Listener
from recorder.loop.loaders import Loaders
from recorder.loop.readouts import patch_readouts
from recorder.loop.scalers import Scalers
from recorder.loop.updates import Updates
from recorder.stacks.sites import PHASE_MARKERS
from recorder.tracefile.schema import Phase

_autograd: Any = torch.autograd


class Loop:
    """It follows one thread, and autograd's own while they run a backward pass for that one."""

    def __init__(self, is_worker: Callable[[], bool]) -> None:
        self._is_worker = is_worker  # knows for certain, but only while ops are recorded
        self._thread: int | None = get_ident()
        self._patches = Patches()
        self.listeners: list[Listener] = []
        self.backward_depth = 0  # of nested passes
        self._other_passes: set[object] = set()  # of other threads, for which autograd's own work too
        self._has_updated = False
        self.scalers = Scalers(self.listeners, self._follows, self._end_update)
        self._loaders = Loaders(self.listeners, self.owns_this_thread)
        self._updates = Updates(self.listeners, self._follows, self.scalers, self._end_update)
        self._frameworks = Frameworks(self.listeners, self._follows, self.scalers)
        self._graphs = Graphs(self.listeners, self._follows)

    def install(self) -> None:
        self.follow_this_thread()
        self._updates.install()
        self.scalers.patch(self._patches)
        self._loaders.patch(self._patches)
        self._graphs.patch(self._patches)
        self._frameworks.install()
        patch_readouts(self._patches, self.listeners)
        patch_engine(self._patches)
        self._run_engine = _autograd._engine_run_backward  # no public hook sees the roots of every backward pass
        self._patches.apply(_autograd, "_engine_run_backward", self._run_backward)

    def remove(self) -> None:
        """Called from inside an update, it needs another call."""
        self._updates.remove()
        self._frameworks.remove()
        self._patches.undo()

    def follow_this_thread(self) -> None:
        self._thread = get_ident()

    def close(self) -> None:
        """Silences the hooks, also those that are still running."""
        self._thread = None

    def owns_this_thread(self) -> bool:
        return get_ident() == self._thread

    @property
    def in_framework_update(self) -> bool:
        return self._frameworks.is_updating

    def is_busy(self) -> bool:
        """With a backward pass or a framework's update. Either may call optimizers many times, for one step."""
        return self.backward_depth > 0 or self._frameworks.is_updating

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
    def _follows(self) -> bool:
        """Whether what happens here and now is an event."""
        return (self.owns_this_thread() or self._runs_our_pass()) and not is_capturing()

    def _runs_our_pass(self) -> bool:
        is_running = self.backward_depth > 0 and self._thread is not None and torch._C._current_graph_task_id() != -1
        return is_running and (not self._other_passes or self._is_worker())

    def _end_update(self) -> None:
        self._has_updated = self.is_busy()
        for listener in () if self._has_updated else self.listeners:
            listener.update_is_over()

    @never_compiled
    def _run_backward(self, t_outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        is_ours = self.owns_this_thread() or self._is_worker() or self._runs_our_pass()
        if is_ours and not is_tracing() and not is_capturing():
            result = self._run_our_pass(t_outputs, args, kwargs)
            if self._has_updated:
                self._end_update()
            return result
        this_pass = object()
        try:
            if not is_ours and self._thread is not None and torch._C._current_graph_task_id() == -1:
                self._other_passes.add(this_pass)
                for listener in self.listeners:
                    listener.backward_on_another_thread()
            return call_engine(self._run_engine, t_outputs, *args, **kwargs)
        finally:
            self._other_passes.discard(this_pass)

    def _run_our_pass(self, t_outputs: Sequence[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        depth, creates_graph = self.backward_depth, kwargs.get("create_graph", args[2:3] == (True,))
        backward = Backward(t_outputs, depth > 0, bool(kwargs.get("accumulate_grad")), creates_graph)
        try:
            for listener in self.listeners:
                listener.before_backward(backward)
            self.backward_depth = depth + 1
            backward.result = call_engine(self._run_engine, t_outputs, *args, **kwargs)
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
