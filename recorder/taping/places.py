"""Where a taped call was made."""

from functools import cached_property
from types import FrameType, FunctionType

from torch.overrides import handle_torch_function

from recorder.stacks import cells
from recorder.stacks.frames import locals_of
from recorder.stacks.sites import PHASE_MARKERS, module_depth, phase_of
from recorder.stacks.sources import origin_of
from recorder.stacks.stand_ins import Position, stand_in
from recorder.stacks.variables import frames_from
from recorder.tracefile.schema import Phase

_MAX_PLACES = 50_000
_HANDS_TO_MODE = handle_torch_function.__code__


class Place:
    """One exact Python stack, innermost first."""

    def __init__(self, frames: list[FrameType]) -> None:
        self._positions = [Position(frame.f_code, frame.f_lasti) for frame in frames]
        self._namespaces = [frame.f_globals for frame in frames]
        self._owner_depth = module_depth(frames)
        self.is_trained = False  # a backward pass has gone through its call
        self.is_in_update = phase_of([frame.f_code for frame in frames]) is Phase.OPTIMIZER
        own = (frame for wanted in ("user", "library") for frame in frames if _origin(frame) == wanted)
        frame = next(own, frames[0])
        self.line = cells.place(frame.f_code.co_filename, frame.f_lineno)

    def owner_in(self, frame: FrameType) -> object:
        """The module whose method has made the call, as `generate` or `training_step` does."""
        if self._owner_depth is None:
            return None
        for _ in range(self._owner_depth):
            frame = frame.f_back or frame
        return locals_of(frame).get("self")

    @cached_property
    def stand_ins(self) -> list[FunctionType]:
        made = []
        for depth, (position, namespace) in enumerate(zip(self._positions, self._namespaces, strict=True)):
            phase = PHASE_MARKERS.get(position.code)
            if phase is not None or origin_of(position.code.co_filename) != "recorder":
                made.append(stand_in(position, namespace, is_method=depth == self._owner_depth))
            if phase is not None:
                PHASE_MARKERS[made[-1].__code__] = phase
        return made


class Places:
    def __init__(self) -> None:
        self._places: dict[tuple[int, ...], Place] = {}

    def trained(self) -> list[Place]:
        return [place for place in self._places.values() if place.is_trained]

    def at(self, caller: FrameType) -> Place:
        steps: list[int] = []
        frame: FrameType | None = caller
        while frame is not None:
            steps += (id(frame.f_code), frame.f_lasti)
            frame = frame.f_back
        if (place := self._places.get(key := tuple(steps))) is None:
            if len(self._places) > _MAX_PLACES:
                self._places.clear()
            place = self._places[key] = Place(list(frames_from(caller)))
        return place


def caller_of_mode(frame: FrameType) -> FrameType:
    """A function of torch that is written in Python has handed itself over, and the replay will call it again."""
    is_handed_over = frame.f_code is _HANDS_TO_MODE and frame.f_back is not None
    return (frame.f_back.f_back or frame) if is_handed_over and frame.f_back else frame


def _origin(frame: FrameType) -> str:
    return origin_of(frame.f_code.co_filename)
