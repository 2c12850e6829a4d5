"""Records each call of a graph that Inductor compiled as one op, since its kernels pass no dispatcher."""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FrameType, ModuleType
from typing import Any

import torch

from recorder.capture.gate import Gate
from recorder.capture.hooks.collectives import Collectives
from recorder.capture.hooks.observer import Observer
from recorder.capture.hooks.region import Operators, Region
from recorder.capture.hooks.reruns import Reruns
from recorder.capture.ledger.arguments import tensors_in
from recorder.capture.ledger.backlog import Backlog
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.values import Values
from recorder.capture.writer import OpWriter
from recorder.internals.dispatch import Mode, run_with_keys
from recorder.internals.late_import import WhenImported
from recorder.internals.patches import Patches
from recorder.internals.private import never_compiled
from recorder.stacks.sites import Site
from recorder.stacks.sources import Sources, within_torch
from recorder.stacks.variables import frames_from

_MAX_SITES = 10_000


@dataclass(eq=False)
class Regions:
    _gate: Gate
    _rows: Rows
    _values: Values
    _backlog: Backlog
    _sources: Sources
    _writer: OpWriter
    _observer: Observer
    _collectives: Collectives
    _reruns: Reruns

    def __post_init__(self) -> None:
        self._operators: Operators | None = None
        self._import = WhenImported("torch._inductor.output_code", self._patch)
        self._patches = Patches()
        self._call_sites: dict[Site, Site] = {}

    def install(self) -> None:
        self._import.install()

    def remove(self) -> None:
        self._import.remove()
        self._patches.undo()

    def _patch(self, module: ModuleType) -> None:
        # Dynamo guards on nothing here, so code that was compiled before, or runs after, is not compiled again.
        graph_type = module.CompiledFxGraph
        original = graph_type.__call__

        @never_compiled
        def call_graph(graph: Any, inputs: list[Any]) -> Any:
            if not self._gate.sees_ops():
                return original(graph, inputs)
            return self._run(original, graph, inputs)

        self._patches.apply(graph_type, "__call__", call_graph)

    def _run(self, original: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
        started: list[Region] = []
        self._gate.safely(self._start, graph, inputs, started)
        region = started[0] if started else None
        # The calls inside read buffers that kernels wrote unseen, so only the collectives among them are recorded.
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        inner_mode = Mode(partial(self._handle_inside, region)) if region and is_distributed else None
        try:
            result = self._gate.mode.run_replaced_by(inner_mode, partial(original, graph, inputs))
        except Exception:
            if region:
                self._gate.safely(region.finish_raised)
            raise
        if region:
            region.finish(result)
        return result

    def _start(self, graph: Any, inputs: list[Any], started: list[Region]) -> None:
        self._operators = self._operators or Operators.new(self._rows.strings)
        is_backward = bool(getattr(graph, "fx_kwargs", {}).get("is_backward"))
        places = set(graph.mutated_input_idxs)
        mutated = tensors_in([item for place, item in enumerate(inputs) if place in places])
        read = tensors_in([item for place, item in enumerate(inputs) if place not in places])
        self._backlog.settle()  # its kernels reuse the memory of inputs that are no longer needed
        if call := self._writer.begin(self._operators.region, (), {"inputs": read, "mutated": mutated}):
            if not is_backward:  # an eager op's inputs are checked only once it looks guilty; by then these are gone
                call.inputs = [self._values.verified(tensor) for tensor in call.tensors]
            self._backlog.launch()
            call.site = self._call_site(call.site)
            kept = self._reruns.keep(graph, inputs, dict(zip(map(id, call.tensors), call.inputs, strict=True)))
            parts = self._gate, self._rows, self._values, self._backlog, self._writer, self._reruns, self._operators
            started.append(Region(*parts, call, {place: inputs[place] for place in sorted(places)}, kept, is_backward))

    def _handle_inside(self, region: Region, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operator = self._observer.operator_of(func)
        if operator.is_collective:
            self._gate.safely(lambda: region.send(self._collectives.contributions(operator, args, kwargs)))
            return self._collectives.handle(operator, args, kwargs)
        result = run_with_keys(operator, args, kwargs)
        if operator.facts.role == "wait":
            self._gate.safely(region.receive, result)
        return result

    def _call_site(self, site: Site) -> Site:
        """The site without the frames inside the compiled function, whose lines Dynamo has rewritten."""
        if site not in self._call_sites:
            if len(self._call_sites) > _MAX_SITES:
                self._call_sites.clear()
            frames = list(frames_from(sys._getframe()))
            entries = [depth for depth, frame in enumerate(frames) if _enters_dynamo(frame)]
            outer = frames[entries[-1] + 1 :] if entries else frames
            cut = self._call_sites[site] = copy.copy(site)
            cut.stack_id = self._sources.stack_id([(frame, frame.f_lineno) for frame in reversed(outer)])
        return self._call_sites[site]


def _enters_dynamo(frame: FrameType) -> bool:
    code = frame.f_code
    return within_torch(code.co_filename) == "_dynamo/eval_frame.py" and code.co_name in ("compile_wrapper", "_fn")
