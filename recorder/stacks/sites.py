"""A call site is one exact Python stack. Everything that follows from the stack is worked out on first sight."""

from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from recorder.internals.private import leave_frame_to_python
from recorder.stacks.frames import locals_of
from recorder.stacks.graphs import RERUNS, traced_lines
from recorder.stacks.sources import Sources, origin_of, within_torch
from recorder.stacks.variables import frames_from
from recorder.tracefile.schema import OpFlag, Phase

_MAX_SITES = 50_000
_MODULE_CALL = Module._call_impl.__code__
_FORMAT = Tensor.__format__.__code__
_SCALES_LOSS = ("scale", "apply_scale", "_lazy_init_scale_growth_tracker")

# The recorder's own wrappers, whose frames tell which phase the frames inside them are in.
PHASE_MARKERS: dict[CodeType, Phase] = {}


@leave_frame_to_python
def as_part_of_update(call: Callable[[], Any]) -> Any:
    return call()


@leave_frame_to_python
def as_scaling_of_loss(call: Callable[[], Any]) -> Any:
    """For a framework's call, which may run the backward pass too."""
    return call()


PHASE_MARKERS[as_part_of_update.__code__] = Phase.OPTIMIZER
PHASE_MARKERS[as_scaling_of_loss.__code__] = Phase.FORWARD


class Site:
    """Depths count frames outwards from the one that called the op."""

    __slots__ = (
        "codes",
        "flags",
        "is_formatting",
        "module_depth",
        "outermost_call_depth",
        "own_flags",
        "phase",
        "stack_id",
    )

    def __init__(self, frames: list[FrameType], stack_id: int) -> None:
        self.codes = [frame.f_code for frame in frames]  # their ids are the site's key, so they must stay alive
        self.stack_id = stack_id
        self.is_formatting = _FORMAT in self.codes[:1]
        # No frame speaks for a backward pass that began unseen, or that runs on a device's thread.
        in_pass = torch._C._current_graph_task_id() != -1
        self.phase = int(next(_phases(self.codes), Phase.BACKWARD if in_pass else Phase.FORWARD))
        self.flags = int(OpFlag.SCALES_LOSS) if _scales_loss(self.codes) else 0
        self.flags |= int(OpFlag.RERUN) if not RERUNS.isdisjoint(self.codes) else 0
        engine = (depth for depth, code in enumerate(self.codes) if PHASE_MARKERS.get(code) is Phase.BACKWARD)
        inner = frames[: next(engine, len(frames))]
        is_own = any(_is_the_programs(frame) for frame in inner)
        self.own_flags = int(OpFlag.OWN_STACK) if is_own else 0
        self.module_depth = None if self.phase == Phase.OPTIMIZER else module_depth(inner)
        calls = [depth for depth, code in enumerate(self.codes) if code is _MODULE_CALL]
        self.outermost_call_depth = calls[-1] if calls and self.phase == Phase.FORWARD else None


def _is_the_programs(frame: FrameType) -> bool:
    return origin_of(frame.f_code.co_filename) in ("user", "library") or bool(traced_lines(frame, frame.f_lineno))


def _is_scaler(code: CodeType) -> bool:
    return within_torch(code.co_filename).endswith("grad_scaler.py")


def _scales_loss(codes: list[CodeType]) -> bool:
    marker = next((code for code in codes if code in PHASE_MARKERS), None)
    is_marked = marker is not None and marker.co_name == as_scaling_of_loss.__name__  # or stands in for it
    return is_marked or any(_is_scaler(code) and code.co_name in _SCALES_LOSS for code in codes)


def phase_of(codes: list[CodeType]) -> Phase:
    return next(_phases(codes), Phase.FORWARD)


def _phases(codes: list[CodeType]) -> Iterator[Phase]:
    """The phases that the frames speak for, innermost first."""
    for code in codes:
        file = within_torch(code.co_filename)
        if code in PHASE_MARKERS:
            yield PHASE_MARKERS[code]
        elif code is _MODULE_CALL or (_is_scaler(code) and code.co_name in _SCALES_LOSS):
            yield Phase.FORWARD
        elif file.startswith("optim/") or file == "nn/utils/clip_grad.py" or _is_scaler(code):
            yield Phase.OPTIMIZER


def module_depth(frames: list[FrameType]) -> int | None:
    """The frame to ask for the op's module: its `_call_impl` if it was called, since that is cheaper to read."""
    owners = [locals_of(frame).get("self") if frame.f_code.co_varnames[:1] == ("self",) else None for frame in frames]
    generated: list[object] = []  # a compiler's graph is a module too, but none that the user knows
    for depth, owner in enumerate(owners):
        is_graph = bool(traced_lines(frames[depth], frames[depth].f_lineno))
        generated += [owner] * is_graph
        if (
            issubclass(type(owner), Module)
            and not any(owner is each for each in generated)
            and not _is_building(owner, owners, frames)
        ):
            calls = (outer for outer in range(depth, len(frames)) if frames[outer].f_code is _MODULE_CALL)
            call = next(calls, None)
            return call if call is not None and owners[call] is owner else depth
    return None


def _is_building(module: object, owners: list[object], frames: list[FrameType]) -> bool:
    """A module in its constructor is not yet part of its model, so it cannot be named."""
    methods = (frame.f_code.co_name for owner, frame in zip(owners, frames, strict=True) if owner is module)
    return "__init__" in methods


class Sites:
    def __init__(self, sources: Sources, *on_new_stack: Callable[[list[CodeType]], None]) -> None:
        self._sources = sources
        self._on_new_stack = on_new_stack
        self._sites: dict[tuple[int, ...], Site] = {}

    def site_of(self, caller: FrameType | None) -> Site:
        steps: list[int] = []
        frame = caller
        while frame is not None:
            steps += (id(frame.f_code), frame.f_lasti)
            frame = frame.f_back
        key = tuple(steps)
        return self._sites.get(key) or self._new_site(key, list(frames_from(caller)))

    def _new_site(self, key: tuple[int, ...], frames: list[FrameType]) -> Site:
        if len(self._sites) > _MAX_SITES:
            self._sites.clear()
        stack_id = self._sources.stack_id_of(frames)
        site = self._sites[key] = Site(frames, stack_id)
        for tell in self._on_new_stack:
            tell(site.codes)
        return site


def module_in(frame: FrameType) -> object:
    """The `self` of the frame at a site's `module_depth`."""
    return (frame.f_locals if frame.f_code is _MODULE_CALL else locals_of(frame)).get("self")
