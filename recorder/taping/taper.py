"""Decides what becomes of each call of the live run: an entry, a box, or nothing."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import islice
from threading import get_ident
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from recorder.capture.gate import Gate
from recorder.internals.generators import keep_torch_generators
from recorder.internals.private import never_compiled
from recorder.internals.tensors import is_trained_leaf, node_of
from recorder.loop.frameworks.deepspeed import is_deepspeeds
from recorder.loop.steps import Steps
from recorder.loop.updates import running_steps
from recorder.stacks.bytecode import is_raise
from recorder.stacks.raises import CALLERS_OF_A_TEST, Stop, split_ended
from recorder.stacks.variables import frames_from
from recorder.taping import assertions
from recorder.taping.mode import TapeMode, is_staged
from recorder.taping.natures import Nature
from recorder.taping.packing import ATOMS, Packer, tensors_in
from recorder.taping.places import Place, Places, caller_of_mode
from recorder.taping.reel import Reel, has_numbers
from recorder.taping.tape import Entry, Why
from recorder.watching.checks import NOT_OVER_NUMBERS

MAX_ENTRIES = 20_000
MAX_HELD_BYTES = 256 << 20
_EVALUATIONS_PER_CHECK = 16

_nature_of = lru_cache(4096)(Nature)
_NoTorchFunction = torch._C.DisableTorchFunction


class Opening(NamedTuple):
    """Of a box, or of a stretch that is hidden from the tape."""

    depth: int  # where the mode was
    entry: Entry | None = None


class Taper:
    def __init__(
        self,
        gate: Gate,
        reel: Reel,
        places: Places,
        steps: Steps,
        check: Callable[[], None],
        caught: Callable[[list[Stop]], None],
    ) -> None:
        self._caught = caught
        self._testing_frames: list[FrameType] = []  # of the last call, if that took an answer out of torch
        self._gate, self.reel, self._steps, self._check = gate, reel, steps, check
        self._mode = TapeMode(self.handle)
        self.places = places
        self._thread: int | None = None
        self.is_in_box = False
        self._paused_at: int | None = None  # where the mode was when an update began
        self._late_answer: Callable[[], None] | None = None

    def start(self) -> None:
        self._thread = get_ident()
        self._mode.put_in(torch._C._len_torch_function_stack())

    def stop(self) -> None:
        """Called from inside a call that the mode handles, it needs another call."""
        self._thread = None
        self._mode.take_out()

    def before_next_call(self, answer: Callable[[], None]) -> None:
        self._late_answer = answer

    def pause(self) -> None:
        if (depth := self._mode.take_out()) is not None:
            self._paused_at = depth

    def resume(self) -> None:
        depth, self._paused_at = self._paused_at, None
        if depth is not None and self._thread is not None:
            self._mode.put_in(depth)

    def is_taping(self) -> bool:
        """Whether a call made here and now belongs on the tape."""
        if get_ident() != self._thread:
            return False
        if self._paused_at is not None and not running_steps():  # the update has raised
            self.resume()
        return self._mode.depth() is not None and not torch._C._is_torch_function_all_disabled() and not is_staged()

    @never_compiled
    def hide(self) -> Opening | None:
        depth = self._mode.take_out() if self.is_taping() else None
        return None if depth is None else Opening(depth)

    @never_compiled
    def open_box(
        self, func: Callable[..., Any], args: Any, kwargs: Any, frame: FrameType, roots: Sequence[Module]
    ) -> Opening | None:
        if not self.is_taping():
            return None
        place = self.places.at(frame)
        if self._testing_frames:
            self._safely(self.look_for_caught_raise, frame)
        if roots:
            self._safely(self._before_model, roots[0])
        elif not place.is_in_update:
            self._safely(self._steps.end_if_due)
        self._answer_late()
        if (depth := self._mode.take_out()) is None or self._thread is None:
            return None
        self.is_in_box = True
        return Opening(depth, self._safely(self._begin_box, func, args, kwargs, place, frame, roots))

    @never_compiled
    def close(self, opening: Opening, result: object = None, error: BaseException | None = None) -> None:
        self.is_in_box = False
        try:
            if opening.entry is not None:
                self._safely(self._end_box, opening.entry, result, error)
        finally:
            if self._thread is not None:
                self._mode.put_in(opening.depth)

    def note(self, func: Callable[..., Any], args: tuple[Any, ...], frame: FrameType, why: Why | None = None) -> None:
        """Has a replay call `func` here, which the live run does not. `why` is for probes of its tensors."""
        if self.is_taping():
            self._safely(self._add_note, func, args, frame, why)

    def look_for_caught_raise(self, frame: FrameType) -> None:
        """The program may have raised over its last test, and caught that. A replay runs none of its Python."""
        (_, stops), self._testing_frames = split_ended(self._testing_frames), []
        if any(is_raise(stop.frame.f_code, stop.offset) for stop in stops):
            self._add_note(partial(self._caught, stops), (), frame, None)

    def between_batches(self) -> None:
        self._safely(partial(self._cut_if_long, is_between_batches=True))

    def _cut_if_long(self, *, is_between_batches: bool) -> None:
        tape = self.reel.tape
        is_heavy = tape.held_bytes > MAX_HELD_BYTES and (is_between_batches or not tape.awaits_backward)
        only_evaluates = not (tape.awaits_backward or tape.has_backward)
        if is_heavy or len(tape.entries) > MAX_ENTRIES:
            self._cut_short()
        elif only_evaluates and tape.evaluations >= _EVALUATIONS_PER_CHECK:
            self._check()

    def _cut_short(self) -> None:
        self._check()
        self.reel.tape.is_continuation = True

    def _safely(self, action: Callable[..., Any], *args: Any) -> Any:
        """Unlike `Gate.safely` it takes no lock, which a replay would wait for."""
        try:
            with _NoTorchFunction():
                return action(*args)
        except Exception as error:
            self._gate.report_fault(error)
            return None

    def _answer_late(self) -> None:
        if self._late_answer is not None:
            answer, self._late_answer = self._late_answer, None
            answer()

    def _before_model(self, root: Module) -> None:
        self._steps.end_if_due()
        if self._steps.counts_module_calls:
            self._steps.before_outermost_module(root)
        self._cut_if_long(is_between_batches=False)

    def _begin_box(
        self, func: Callable[..., Any], args: Any, kwargs: Any, place: Place, frame: FrameType, roots: Sequence[Module]
    ) -> Entry:
        self.reel.expect_refills()
        entry, packer = self.reel.begin(func, args, kwargs, place, frame)
        self.reel.open_box(entry, packer, roots)
        self.reel.add(entry, packer)
        return entry

    def _end_box(self, entry: Entry, result: object, error: BaseException | None) -> None:
        self.reel.close_box(entry, result)
        if error is not None:
            self._note_raise(entry, error)

    def _note_raise(self, entry: Entry, error: BaseException) -> None:
        entry.has_raised, entries = True, self.reel.tape.entries
        if isinstance(error, (*NOT_OVER_NUMBERS, KeyboardInterrupt)) and entry in entries[-1:]:
            entries.pop()

    def _add_note(self, func: Callable[..., Any], args: tuple[Any, ...], frame: FrameType, why: Why | None) -> None:
        entry, packer = self.reel.begin(func, args, None, self.places.at(frame), frame)
        if why is not None:
            self.reel.probe_operands(why, entry, packer)
        self.reel.add(entry, packer)

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType) -> Any:
        nature = _nature_of(func)
        if nature.is_ignored or self._thread is None:
            return func(*args, **kwargs)
        if nature.asserts and not is_staged():
            self._safely(self._replay_before_assertion, func, args, kwargs, frame)
        if not nature.is_pure or "out" in kwargs or kwargs.get("inplace"):
            return self._handle_effect(nature, func, args, kwargs, frame)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self._safely(self._tape_pure, nature, args, kwargs, frame, None, error)
            raise
        if type(result) not in ATOMS or (nature.reads_out and not (type(result) is float and result - result == 0)):
            self._safely(self._tape_pure, nature, args, kwargs, frame, result, None)
            self._answer_late()
        return result

    def _replay_before_assertion(self, func: Any, args: Any, kwargs: Any, frame: FrameType) -> None:
        if assertions.will_assert(args, kwargs):
            nature, rehearsal = _nature_of(func), partial(assertions.on_host, func)
            try:
                rehearsal(*args, **kwargs)
            except RuntimeError as error:
                self._finish(nature, *self.reel.begin(rehearsal, args, kwargs, *self._arrive(nature, frame)), [], error)
                self._check()

    def _tape_pure(
        self, nature: Nature, args: Any, kwargs: Any, frame: FrameType, result: object, error: Exception | None
    ) -> None:
        """After the call, since most that return no tensor need no entry."""
        outputs = [] if nature.reads_out else tensors_in(result)
        is_old_gradient = nature.gets == "grad" and not self.reel.tape.has_backward
        if not (outputs or nature.reads_out or error) or is_old_gradient or is_staged():
            return
        args = args[:1] if nature.deep_copies else args
        entry, packer = self.reel.begin(nature.replayed, args, kwargs, *self._arrive(nature, frame))
        self._finish(nature, entry, packer, outputs, error)
        if nature.reads_out:
            self.reel.expect_refills()
        if type(result) is bool:
            self._testing_frames = list(islice(frames_from(frame), CALLERS_OF_A_TEST))

    def _handle_effect(self, nature: Nature, func: Any, args: Any, kwargs: Any, frame: FrameType) -> Any:
        begun = None if is_staged() else self._safely(self._begin_effect, nature, args, kwargs, frame)
        self._answer_late()
        if begun is None:
            return func(*args, **kwargs)
        tape = self.reel.tape
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if tape is self.reel.tape:
                self._safely(self._finish, nature, *begun, [], error)
            raise
        if tape is self.reel.tape:
            renews_self = nature.sets_item or (nature.sets == "data" and node_of(args[0]) is not None)
            self._safely(self._finish, nature, *begun, tensors_in(args[0] if renews_self else result), None)
            if nature.sets == "requires_grad" and is_trained_leaf(args[0]):
                self.reel.release(args[:1])
        return result

    def _arrive(self, nature: Nature, frame: FrameType) -> tuple[Place, FrameType]:
        frame = caller_of_mode(frame)
        place = self.places.at(frame)
        if self._testing_frames:
            self.look_for_caught_raise(frame)
        if nature.is_backward:
            self._steps.before_work()
        elif self._steps.end_is_due and nature.begins_step and not place.is_in_update:
            self._steps.end_if_due()
        if len(self.reel.tape.entries) > 2 * MAX_ENTRIES:
            self._cut_short()
        return place, frame

    def _begin_effect(self, nature: Nature, args: Any, kwargs: Any, frame: FrameType) -> tuple[Entry, Packer] | None:
        """None for a call that a replay leaves out, and whose effect it finds as the live run left it."""
        if nature.is_collective:  # what other ranks have sent cannot be made again
            self.reel.release(tensors_in((args, kwargs)))
            return None
        if nature.hooks and (node_of(args[0]) is None or any(map(is_deepspeeds, args[1:]))):
            return None
        if nature.sets == "grad" and not self.reel.tape.has_backward:
            return None
        place, frame = self._arrive(nature, frame)
        targets = _targets(nature, args, kwargs)
        if targets and not self._keep_targets(nature, targets, place):
            return None
        if nature.sets == "requires_grad" and self.reel.tape.slot_of(args[0]) is None:
            self.reel.tape.undo.keep_attribute(args[0], nature.sets)
        entry, packer = self.reel.begin(nature.replayed, args, kwargs, place, frame)
        entry.generators = keep_torch_generators() if nature.may_be_random else ()
        if nature.is_backward:  # at once, since an optimizer may run inside it
            entry.runs_backward = True
            self.reel.add(entry, packer)
        return entry, packer

    def _keep_targets(self, nature: Nature, targets: list[torch.Tensor], place: Place) -> bool:
        """Says whether the write can be undone. If not, what has read the old elements is checked first."""
        tape = self.reel.tape
        if not (outside := list(filter(tape.is_outside, targets))):
            return True
        if nature.reshapes:
            return all(map(tape.slot_of, outside))
        if not tape.undo.has_room_for(outside) and tape.has_work and not tape.awaits_backward:
            self._check()
            tape, outside = self.reel.tape, targets
        fits = tape.undo.has_room_for(outside)
        if fits and nature.sets:
            tape.undo.keep_attribute(outside[0], nature.sets)
        elif fits:
            tape.undo.keep(outside)
        if fits or not nature.writes_part:  # a row of a replay buffer is not worth a pass over all of it
            tape.written |= {id(target): (target, place, fits) for target in outside}
        return fits

    def _finish(
        self, nature: Nature, entry: Entry, packer: Packer, outputs: list[torch.Tensor], error: Exception | None
    ) -> None:
        reel = self.reel
        gives_answer = nature.reads_elements and not all(map(has_numbers, outputs))
        if nature.reads_out or nature.chooses or gives_answer or error:
            reel.probe_operands(Why.MET, entry, packer)
        if not nature.is_backward:
            reel.add(entry, packer)
        is_unwritten = nature.allocates or any(not slot.is_checked for slot in entry.reads[:1] if nature.writes)
        reel.add_outputs(entry, outputs, are_checked=not (is_unwritten or nature.gets))
        if nature.moves_batch and entry.batches:
            reel.label(outputs, entry.batches[0])
        if error is not None:
            self._note_raise(entry, error)


def _targets(nature: Nature, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if "out" in kwargs:
        return tensors_in(kwargs["out"])
    if nature.writes_any_operand:
        return tensors_in((args, kwargs))
    if nature.writes or nature.sets == "data" or kwargs.get("inplace"):
        return tensors_in(args[0] if args else next(iter(kwargs.values()), None))
    return []
