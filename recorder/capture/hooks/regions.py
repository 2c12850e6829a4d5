"""Records each call of a graph that Inductor compiled as one op, since its kernels pass no dispatcher."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType, ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from recorder.capture.ledger.arguments import new_form, split
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.sites import Site
from recorder.capture.ledger.values import Value
from recorder.capture.whole_ops import tensors_in, write_op
from recorder.internals.dispatch import Mode, run_with_keys
from recorder.internals.late_import import WhenImported
from recorder.internals.operators import Growth, Operator
from recorder.internals.patches import Patches
from recorder.internals.private import never_compiled
from recorder.stacks.sources import within_torch
from recorder.stacks.variables import frames_from
from recorder.tracefile.schema import OpFlag
from recorder.tracefile.strings import Strings, to_json

if TYPE_CHECKING:
    from recorder.session import Session

_MAX_SITES = 10_000


def _region_operator(strings: Strings) -> Operator:
    operator = Operator(SimpleNamespace(name=lambda: "region"), strings)
    operator.name, operator.written_names, operator.growth = "compiled.region", {"mutated"}, Growth.NEVER
    operator.string_id = strings.id_of(to_json({"name": operator.name, "traits": []}))
    return operator


class Regions:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._operator: Operator | None = None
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
        original, session = graph_type.__call__, self._session

        @never_compiled
        def call_graph(graph: Any, inputs: list[Any]) -> Any:
            if not (session.is_recording and session.mode.is_active()):
                return original(graph, inputs)
            return self._run(original, graph, inputs)

        self._patches.apply(graph_type, "__call__", call_graph)

    def _run(self, original: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
        session = self._session
        started: list[Region] = []
        session.safely(self._start, graph, inputs, started)
        region = started[0] if started else None
        # The calls inside read buffers that kernels wrote unseen, so only the collectives among them are recorded.
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        inner_mode = Mode(region.handle) if region and is_distributed else None
        try:
            result = session.mode.run_replaced_by(inner_mode, partial(original, graph, inputs))
        except Exception:
            if region:
                session.safely(region.finish, (), OpFlag.RAISED)
            raise
        if region:
            session.safely(region.finish, result)
        return result

    def _start(self, graph: Any, inputs: list[Any], started: list[Region]) -> None:
        session = self._session
        self._operator = self._operator or _region_operator(session.strings)
        is_backward = bool(getattr(graph, "fx_kwargs", {}).get("is_backward"))
        places = set(graph.mutated_input_idxs)
        mutated = tensors_in([item for place, item in enumerate(inputs) if place in places])
        read = tensors_in([item for place, item in enumerate(inputs) if place not in places])
        session.values.settle()  # its kernels reuse the memory of inputs that are no longer needed
        if call := session.observer._before(self._operator, (), {"inputs": read, "mutated": mutated}):
            if not is_backward:  # an eager op's inputs are checked only once it looks guilty; by then these are gone
                call.inputs = [session.values.verified(tensor) for tensor in call.tensors]
            call.site = self._call_site(call.site)
            started.append(Region(session, call, mutated, is_backward))

    def _call_site(self, site: Site) -> Site:
        """The site without the frames inside the compiled function, whose lines Dynamo has rewritten."""
        if site not in self._call_sites:
            if len(self._call_sites) > _MAX_SITES:
                self._call_sites.clear()
            frames = list(frames_from(sys._getframe()))
            entries = [depth for depth, frame in enumerate(frames) if _enters_dynamo(frame)]
            outer = frames[entries[-1] + 1 :] if entries else frames
            cut = self._call_sites[site] = copy.copy(site)
            cut.stack_id = self._session.sources.stack_id([(frame, frame.f_lineno) for frame in reversed(outer)])
        return self._call_sites[site]


def _enters_dynamo(frame: FrameType) -> bool:
    code = frame.f_code
    return within_torch(code.co_filename) == "_dynamo/eval_frame.py" and code.co_name in ("compile_wrapper", "_fn")


class Region:
    """One call. A collective inside splits it into several ops, so that a value can be followed to its rank."""

    def __init__(self, session: Session, call: Call, mutated: list[torch.Tensor], is_backward: bool) -> None:
        self._session = session
        self._call = call
        self._mutated = mutated
        self._is_backward = is_backward
        self._read = call.inputs[: len(call.inputs) - len(mutated)]
        self._received: list[Value] = []
        self._storages = [value.storage() for value in call.inputs]  # for their trails; these hold no memory
        # The graph frees each input as soon as it can, so none is held here.
        self._stand_in = torch.empty(0, device="meta")
        tracked = torch.empty(0, device="meta", requires_grad=True)
        call.tensors, call.kwargs = [tracked if t.requires_grad else self._stand_in for t in call.tensors], {}

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session = self._session
        operator = session.observer.operator_of(func)
        if operator.is_collective:
            session.safely(self._send, operator, args, kwargs)
            return session.collectives.handle(operator, args, kwargs)
        result = run_with_keys(operator, args, kwargs)
        if operator.family == "wait_tensor":
            session.safely(self._receive, result)
        return result

    def _send(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        sent = self._session.collectives.contributions(operator, args, kwargs)
        if made := [tensor for tensor in sent if not self._is_unchanged(tensor, self._read)]:
            outputs = [(self._session.values.written(tensor), True) for tensor in made]
            write_op(self._session, self._part(mutates=False), outputs)

    def _receive(self, tensor: torch.Tensor) -> None:
        self._received.append(self._session.values.read(tensor))

    def finish(self, result: Any, flags: int = 0) -> None:
        session, values = self._session, self._session.values
        outputs = [(values.written(tensor), True) for tensor in self._mutated]
        for tensor in {id(tensor): tensor for tensor in tensors_in(result)}.values():
            is_view = self._is_unchanged(tensor, self._call.inputs)
            outputs.append((values.read(tensor) if is_view else values.written(tensor), not is_view))
        write_op(session, self._part(mutates=True), outputs, flags=flags)

    def _is_unchanged(self, tensor: torch.Tensor, inputs: list[Value]) -> bool:
        """A forward graph returns the inputs that backward will need. A backward graph overwrites its own."""
        storage = self._session.values.storage_of(tensor)
        return not self._is_backward and any(value.storage() is storage for value in inputs)

    def _part(self, *, mutates: bool) -> Call:
        call, whole = copy.copy(self._call), self._call
        call.inputs = [*self._received, *whole.inputs]
        call.tensors = [*(self._stand_in for _ in self._received), *whole.tensors]
        count = len(call.tensors) - (len(self._mutated) if mutates else 0)
        key, keywords = split((call.tensors[:count], call.tensors[count:]), [], []), ("inputs", "mutated")
        call.form = call.operator.forms.get((key, keywords)) or new_form(
            call.operator, key, keywords, self._session.strings
        )
        return call
