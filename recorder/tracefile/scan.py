"""Reads a journal back: sorts its sound frames into steps, and says what was lost."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Final

from recorder.tracefile.frames import HEADER_SIZE, REPEAT, Frame, FrameKind, find_frame, payload_is_sound
from recorder.tracefile.limits import MAX_DAMAGE_SENTENCES, DamageError
from recorder.tracefile.schema import StepFlag

LOST_STRINGS: Final = "some names and source locations are unreadable"
LOST_NOTE: Final = "a note about the run, such as a source file, is unreadable"


@dataclass
class Step:
    number: int
    flags: int = 0
    parts: list[Frame] = field(default_factory=list)


class JournalScan:
    """Yields each step once it is known to be whole or not, and each sound frame that belongs to no step.

    Reads only as far as the file reached at the start, since a recorder may still be adding to it.
    """

    def __init__(self, file: IO[bytes], first: Frame) -> None:
        self.size = file.seek(0, os.SEEK_END)
        self.position = first.offset
        self.damage: list[str] = []
        self.closed = False
        self._file = file
        self._first = first
        self._step: Step | None = None
        self._last_number: int | None = None
        self._last_copy: int | None = None  # the checksum of the last header or strings taken
        self._unconfirmed = False  # frames were lost since the open step's last one

    def __iter__(self) -> Iterator[Step | Frame]:
        for frame in self._frames():
            if frame.kind in (FrameKind.ROWS, FrameKind.COMMIT):
                yield from self._add_to_step(frame)
            elif frame.kind == FrameKind.CLOSE:
                self.closed = True
            elif frame.kind in (FrameKind.HEADER, FrameKind.STRINGS):
                yield from self._one_copy(frame)
            elif frame.kind != FrameKind.NOTE:
                raise DamageError(f"the frame at byte {frame.offset:,} is of no known kind")
            elif payload_is_sound(self._file, frame):
                yield frame
            else:
                self._report(LOST_NOTE)
        if self._step:
            yield self._end_step(self._step)

    def _frames(self) -> Iterator[Frame]:
        sequence = 0
        while frame := find_frame(self._file, self.position, self.size, self._first.journal):
            if frame.sequence != sequence or frame.offset != self.position:
                self._lose_frames()
            if frame.end > self.size:
                return  # the write that a kill or a full disk cut short
            self.position, sequence = frame.end, frame.sequence + 1
            yield frame
        if self.size - self.position >= HEADER_SIZE and not self.closed:
            self._lose_frames()

    def _lose_frames(self) -> None:
        self._unconfirmed = True
        number = self._last_number
        place = "before the first step" if number is None else f"{'in or ' if self._step else ''}after step {number}"
        self._report(f"a stretch of the file {place} is unreadable")

    def _one_copy(self, frame: Frame) -> Iterator[Frame]:
        is_repeat = frame.flags & REPEAT
        if is_repeat and frame.payload_crc == self._last_copy:
            return
        if payload_is_sound(self._file, frame):
            self._last_copy = frame.payload_crc
            yield frame
        elif is_repeat:
            self._report(LOST_STRINGS if frame.kind == FrameKind.STRINGS else "the header is unreadable")

    def _add_to_step(self, frame: Frame) -> Iterator[Step]:
        if self._step and self._step.number != frame.step:
            yield self._end_step(self._step)
        step = self._step = self._step or Step(frame.step)
        self._last_number, self._unconfirmed = frame.step, False
        if frame.part != len(step.parts) or not payload_is_sound(self._file, frame):
            step.flags |= StepFlag.DAMAGED
        if frame.kind == FrameKind.ROWS:
            step.parts.append(frame)
        else:
            step.flags |= frame.flags & 0xFF
            yield self._end_step(step)

    def _end_step(self, step: Step) -> Step:
        self._step = None
        if self._unconfirmed or step.flags & StepFlag.DAMAGED:
            self._report(f"step {step.number} is lost")
            return Step(step.number, step.flags | StepFlag.DAMAGED)
        return step

    def _report(self, sentence: str) -> None:
        if len(self.damage) >= MAX_DAMAGE_SENTENCES:
            self.damage[-1] = "more is lost than can be listed"
        elif sentence not in self.damage:
            self.damage.append(sentence)
