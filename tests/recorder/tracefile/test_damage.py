"""A damaged file gives what was written or says that it is damaged, never something else."""

import contextlib
import random

import h5py
import pytest
import zstandard

from recorder.tracefile.errors import TraceError
from recorder.tracefile.frames import FrameKind, pack_frame
from recorder.tracefile.reader import TraceFile
from recorder.tracefile.schema import StepFlag
from recorder.tracefile.seal import seal
from tests.recorder.tracefile.support import contents, flipped, list_frames, mangled, step_rows, write_journal


def assert_true_or_reported(found, truth):
    assert found["header"] == truth["header"]
    assert found["strings"].items() <= truth["strings"].items()
    for number, (flags, tables) in found["steps"].items():
        if flags & StepFlag.DAMAGED:
            assert tables == step_rows(number, parts=0)
            assert f"step {number} is lost" in found["damage"]
        elif flags & StepFlag.COMMITTED:
            assert (flags, tables) == truth["steps"][number]
        else:
            assert tables in (step_rows(number, parts=1), step_rows(number, parts=2))
    assert found == truth or found["damage"] or not found["closed"]


def test_a_flipped_bit_in_a_journal_costs_one_step_at_most(journal):
    data, truth, choices = journal.read_bytes(), contents(journal), random.Random(0)
    spans = [span for frame in list_frames(journal) for span in ((frame.offset, frame.start), (frame.start, frame.end))]
    for position in [choices.randrange(*span) for span in spans if span[0] < span[1] for _ in range(2)]:
        journal.write_bytes(flipped(data, position, choices.randrange(8)))
        found = contents(journal)
        assert_true_or_reported(found, truth)
        assert found["damage"] or found == truth
        assert found["strings"] == truth["strings"]
        assert sum(flags == StepFlag.COMMITTED for flags, _ in found["steps"].values()) >= 2


def test_a_journal_needs_nothing_from_its_preamble(journal):
    truth, start = contents(journal), list_frames(journal)[0].offset
    journal.write_bytes(bytes(start) + journal.read_bytes()[start:])
    assert contents(journal) == truth


def test_damage_is_still_reported_after_sealing(journal):
    frames = list_frames(journal)
    rows = next(frame for frame in frames if (frame.kind, frame.step, frame.part) == (FrameKind.ROWS, 1, 1))
    for frame in [rows, *[frame for frame in frames if frame.kind == FrameKind.STRINGS][:2]]:
        journal.write_bytes(flipped(journal.read_bytes(), frame.start + 20))
    seal(journal)
    with TraceFile(journal) as trace:
        assert trace.state == "damaged"
        assert trace.damage == ["some names and source locations are unreadable", "step 1 is lost"]
        assert trace.column("steps", "flags").tolist() == [1, StepFlag.COMMITTED | StepFlag.DAMAGED, 1]
        assert trace.text(2) == "name 1"
        with pytest.raises(KeyError):
            trace.text(1)


def test_frames_of_another_trace_are_not_taken(journal, tmp_path):
    step_ends = write_journal(tmp_path / "other.h5")
    journal.write_bytes(journal.read_bytes()[: step_ends[0]] + (tmp_path / "other.h5").read_bytes()[step_ends[0] :])
    found = contents(journal)
    assert list(found["steps"]) == [0]
    assert found["damage"] == ["a stretch of the file after step 0 is unreadable"]


def test_fuzzed_journals(journal):
    data, truth, choices = journal.read_bytes(), contents(journal), random.Random(0)
    opened = 0
    for _ in range(100):
        journal.write_bytes(mangled(mangled(data, choices), choices))
        with contextlib.suppress(TraceError):
            assert_true_or_reported(contents(journal), truth)
            opened += 1
    assert opened > 50


def test_fuzzed_frames_with_good_checksums_raise_only_trace_errors(journal):
    data, frames, choices = journal.read_bytes(), list_frames(journal), random.Random(0)
    refused = 0
    for _ in range(150):
        frame = choices.choice([frame for frame in frames if frame.stored_size])
        stored = data[frame.start : frame.end]
        if choices.random() < 0.3:
            stored = mangled(stored, choices)
        else:
            stored = zstandard.compress(mangled(zstandard.decompress(stored), choices))
        kind = choices.choice([frame.kind, frame.kind, choices.randrange(8)])
        journal.write_bytes(data[: frame.offset] + pack_frame(kind, 0, *frame[3:8], stored, frame.raw_size))
        try:
            contents(journal)
        except TraceError as error:
            assert "\n" not in str(error)
            refused += 1
    assert refused > 50


def test_a_flipped_or_fuzzed_sealed_file_is_right_or_refused(sealed):
    data, truth, choices = sealed.read_bytes(), contents(sealed), random.Random(0)
    variants = [flipped(data, position, choices.randrange(8)) for position in range(48)]
    variants += [flipped(data, choices.randrange(len(data)), choices.randrange(8)) for _ in range(300)]
    variants += [mangled(data, choices) for _ in range(150)]
    refused = 0
    for variant in variants:
        sealed.write_bytes(variant)
        try:
            assert contents(sealed) == truth
        except TraceError as error:
            assert "\n" not in str(error)
            refused += 1
    assert refused > len(variants) // 2


def test_a_truncated_sealed_file_says_so(sealed):
    data = sealed.read_bytes()
    for size in [*range(1, len(data), 97), len(data) - 1]:
        sealed.write_bytes(data[:size])
        with pytest.raises(TraceError, match="is truncated"):
            TraceFile(sealed)


def test_a_bad_chunk_spoils_only_its_own_table(sealed):
    with h5py.File(sealed) as file:
        chunk = file["ops"].id.get_chunk_info(0)
    sealed.write_bytes(flipped(sealed.read_bytes(), chunk.byte_offset + chunk.size // 2))
    with TraceFile(sealed) as trace:
        assert len(trace.column("values", "storage")) == trace.rows("values") > 0
        for read in (trace.verify, lambda: trace.column("ops", "operator")):
            with pytest.raises(TraceError, match="is damaged: chunk 0 of its table `ops`"):
                read()
