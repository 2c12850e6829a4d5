"""Looks inside a compiled region that has made an inf or a nan, by recording its graph on the inputs that it had."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from recorder import stats
from recorder.capture.gate import Gate
from recorder.capture.ledger.storages import Value
from recorder.compiled import program
from recorder.compiled.reproducer import write_reproducer
from recorder.internals.generators import Restore, keep_torch_generators
from recorder.internals.tensors import size_of
from recorder.options import Options
from recorder.tracefile import files

_RERUNS_OF_A_KIND = 4  # of one graph with the same kinds in the same outputs; a ruined run has them in every step

Key = tuple[bool, int]  # whether it is an input that the region mutates or else a result, and its place


class Refusal(Exception):
    """Says why a graph was not run again, as a clause."""


class Graph:
    """What is known of one compiled graph."""

    def __init__(self, compiled: Any) -> None:
        self.text = program.text_of(compiled)
        self.refusal = program.why_not_again(self.text)
        self.overwritten = set() if self.refusal else program.overwritten_inputs(compiled, self.text)
        self.constants = dict(compiled.constants or {})
        self.masks: set[tuple[Key, int]] = set()  # the outputs and kinds that a re-run has shown to be intended
        self._reruns: Counter[object] = Counter()

    @cached_property
    def program(self) -> program.Program:
        return program.Program.parse(self.text, self.constants)

    def admits(self, symptom: object) -> bool:
        self._reruns[symptom] += 1
        return self._reruns[symptom] <= _RERUNS_OF_A_KIND


@dataclass
class Kept:
    """The inputs of one call. They are let go when it has ended."""

    graph: Graph
    inputs: list[Any] = field(default_factory=list)  # with copies in the place of those that it overwrites
    values: dict[int, Value] = field(default_factory=dict)  # of the tensors among them, by place
    generators: list[Restore] = field(default_factory=list)
    refusal: str | None = None


class Reruns:
    def __init__(self, gate: Gate, options: Options, trace_path: Callable[[], Path]) -> None:
        self._gate, self._options, self._trace_path = gate, options, trace_path
        self._graphs: dict[int, tuple[object, Graph]] = {}
        self._has_written_script = False

    def keep(self, compiled: Any, inputs: list[Any], value_of: dict[int, Value]) -> Kept:
        """`value_of` goes by the tensors' ids. Call inside `Unobserved`."""
        if (key := id(compiled)) not in self._graphs:
            self._graphs[key] = weakref.ref(compiled, partial(self._graphs.pop, key)), Graph(compiled)
        graph = self._graphs[key][1]
        if graph.refusal:
            return Kept(graph, refusal=graph.refusal)
        if (size := _size_of([inputs[place] for place in graph.overwritten])) > self._options.tensor_budget:
            return Kept(
                graph, refusal=f"it overwrites {size:,} bytes of its inputs, which is more than `tensor_budget`"
            )
        kept = [item.clone() if place in graph.overwritten else item for place, item in enumerate(inputs)]
        values = {place: value_of[id(item)] for place, item in enumerate(inputs) if id(item) in value_of}
        return Kept(graph, kept, values, keep_torch_generators())

    def check(self, kept: Kept) -> str | None:
        """Why it cannot be run again. Which inputs it overwrites was read from generated code, so that is tested."""
        held = (place for place in kept.values if place not in kept.graph.overwritten)
        is_intact = all(kept.values[place].may_be(stats.measure(kept.inputs[place])) for place in held)
        return kept.refusal or (None if is_intact else "it has overwritten an input of which no copy was kept")

    def run(self, kept: Kept) -> dict[Key, Any]:
        """Call where ops are recorded. Raises `Refusal`."""
        try:
            with self._as_the_region_ran(kept):
                results = kept.graph.program(*kept.inputs)
        except Exception as error:
            raise Refusal(f"that raised {type(error).__name__}: {files.reason(error)[:200]}") from None
        return {(False, place): item for place, item in enumerate(results)} | {
            (True, place): kept.inputs[place] for place in kept.graph.overwritten
        }

    def inputs_for_script(self, kept: Kept) -> list[Any] | None:
        """As they are before the re-run; None where no script would be written. Call inside `Unobserved`."""
        is_too_large = _size_of([*kept.inputs, *kept.graph.constants.values()]) > self._options.tensor_budget
        if self._has_written_script or is_too_large or not self._options.keep_data:
            return None
        return [item.clone() if place in kept.graph.overwritten else item for place, item in enumerate(kept.inputs)]

    def write_script(self, graph: Graph, inputs: list[Any]) -> str:
        """Returns its file's name. Call inside `Unobserved`."""
        self._has_written_script = True
        path = self._trace_path().with_suffix(".repro.py")
        write_reproducer(path, graph.text, inputs, graph.constants)
        return path.name

    @contextmanager
    def _as_the_region_ran(self, kept: Kept) -> Iterator[None]:
        """What `before_op` raises is meant for the program, so that waits for its next op."""
        gate, generators = self._gate, keep_torch_generators()
        before_op, gate.before_op = gate.before_op, None
        try:
            for restore in kept.generators:
                restore()
            with torch.no_grad(), torch._C._DisableAutocast():
                yield
        finally:
            gate.before_op = gate.before_op or before_op
            for restore in generators:
                restore()


def _size_of(items: list[Any]) -> int:
    return sum(size_of(item) for item in items if isinstance(item, torch.Tensor))
