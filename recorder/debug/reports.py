"""Prints findings. One inside a backward node waits for what the node emits, since many make a nan and discard it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TextIO

import torch

from recorder.debug.counts import NotMeasuredError, count
from recorder.internals.private import Unobserved, never_compiled

_autograd: Any = torch.autograd


class Reports:
    def __init__(self, file: TextIO, *, only_first: bool) -> None:
        self._file = file
        self._only_first = only_first
        self._hooks: dict[Any, Any] = {}  # of the nodes that have yet to return
        self._waiting: list[tuple[Any, str]] = []
        self.found = 0
        self.mentioned: set[str] = set()

    @property
    def is_over(self) -> bool:
        return self._only_first and self.found > 0

    def write(self, text: str) -> None:
        print(text.rstrip("\n"), file=self._file, flush=hasattr(self._file, "flush"))

    def mention(self, text: str) -> None:
        """For what does not count as the first inf or nan. Every layer makes the same mask, so it is said once."""
        if text not in self.mentioned:
            self.mentioned.add(text)
            self.write(text)

    def add(self, text: str, node: Any = None) -> None:
        if node in self._hooks:
            self._waiting.append((node, text))
        elif not self.is_over:
            self.found += 1
            self.write(text)

    @contextmanager
    def judging_nodes(self) -> Iterator[None]:
        run_engine = _autograd._engine_run_backward

        @never_compiled
        def run_backward(t_outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
            self._hook_graph([each.grad_fn if isinstance(each, torch.Tensor) else each.node for each in t_outputs])
            return run_engine(t_outputs, *args, **kwargs)

        _autograd._engine_run_backward = run_backward
        try:
            yield
        finally:
            _autograd._engine_run_backward = run_engine
            while self._hooks:
                self._hooks.popitem()[1].remove()
            self._release_waiting()  # their node raised

    def _hook_graph(self, unvisited: list[Any]) -> None:
        while unvisited:
            node = unvisited.pop()
            if node is not None and node not in self._hooks and node.next_functions:
                self._hooks[node] = node.register_hook(partial(self._after_node, node))
                unvisited.extend(target for target, _ in node.next_functions)

    @never_compiled
    def _after_node(self, node: Any, emitted: Sequence[Any], received: Sequence[Any]) -> None:
        if (hook := self._hooks.pop(node, None)) is not None:
            hook.remove()
        if not self._waiting:
            return
        is_bad = True
        with Unobserved(), suppress(NotMeasuredError):
            is_bad = any(count(gradient) for gradient in emitted if gradient is not None)
        if is_bad:
            self._release_waiting()
        self._waiting = [entry for entry in self._waiting if entry[0] is not node]

    def _release_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        for _, text in waiting:
            self.add(text)
