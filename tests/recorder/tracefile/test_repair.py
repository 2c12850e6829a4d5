import os

import h5py
import pytest

from recorder.tracefile.errors import TraceError
from recorder.tracefile.reader import TraceFile
from recorder.tracefile.repair import repair
from recorder.tracefile.schema import StepFlag
from recorder.tracefile.seal import seal
from tests.recorder.tracefile.support import committed_steps, contents, flipped, nananalyze, step_rows, write_journal


def spoil_chunk(path, dataset, index=0):
    """Returns the rows that the chunk held."""
    with h5py.File(path) as file:
        chunk, rows = file[dataset].id.get_chunk_info(index), file[dataset].chunks[0]
    path.write_bytes(flipped(path.read_bytes(), chunk.byte_offset + chunk.size // 2))
    return range(index * rows, (index + 1) * rows)


def test_salvage_keeps_exactly_the_steps_that_a_bad_chunk_did_not_touch(tmp_path):
    path = tmp_path / "run.h5"
    write_journal(path, steps=12, rows=3000)
    seal(path)
    truth = contents(path)
    with TraceFile(path) as trace:
        owners = trace.column("steps", "number").repeat(trace.column("steps", "summaries"))
    rows = spoil_chunk(path, "summary_numbers", 1)
    lost, damaged = sorted(set(owners[rows.start : rows.stop].tolist())), path.read_bytes()
    assert 0 < lost[0] < lost[-1] < 11

    assert repair(path) == ("salvaged", tmp_path / "run.h5.1")

    truth["steps"] |= dict.fromkeys(lost, (StepFlag.COMMITTED | StepFlag.DAMAGED, step_rows(0, parts=0)))
    assert contents(path) == truth | {"damage": [f"steps {lost[0]} to {lost[-1]} are lost"]}
    assert (tmp_path / "run.h5.1").read_bytes() == damaged


@pytest.mark.parametrize(
    ("dataset", "lost"),
    [("strings", "strings"), ("string_text", "strings"), ("run_notes", "notes"), ("run_note_data", "notes")],
)
def test_salvage_reports_lost_strings_and_notes(sealed, dataset, lost):
    truth = contents(sealed)
    spoil_chunk(sealed, dataset)
    assert repair(sealed, sealed.with_name("kept.h5")) == ("salvaged", None)
    found = contents(sealed.with_name("kept.h5"))
    assert {key for key in truth if found[key] != truth[key]} == {lost, "damage"}
    assert not any(found[lost])


def test_nothing_can_be_salvaged_without_the_list_of_steps(sealed):
    spoil_chunk(sealed, "steps")
    with pytest.raises(TraceError, match=r"`steps` is unreadable$"):
        repair(sealed)
    assert os.listdir(sealed.parent) == ["run.h5"]


@pytest.fixture
def killed(tmp_path, monkeypatch):
    """A recording of three steps that was cut inside the last commit."""
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "my run.h5"
    write_journal(path)
    os.truncate(path, path.stat().st_size - 80)
    return path


def test_the_command_seals_in_place_and_says_what_is_missing(killed):
    result = nananalyze("repair", "my run.h5")
    assert (result.exit_code, result.stdout.splitlines()) == (
        0,
        ["sealed: my run.h5, 4 ops in 3 steps", "gap: step 2 was cut short", "next: nananalyze first-bad 'my run.h5'"],
    )
    sealed = killed.read_bytes()
    assert nananalyze("repair", killed).stdout.startswith("already sealed: ")
    assert nananalyze("repair", killed, "-o", "copy.h5").exit_code == 0
    assert killed.read_bytes() == sealed == killed.with_name("copy.h5").read_bytes()
    assert committed_steps(killed) == 2


def test_the_command_overwrites_an_output_only_with_force(killed):
    written, output = killed.read_bytes(), killed.with_name("out.h5")
    output.write_text("precious")
    result = nananalyze("repair", killed, "-o", "out.h5")
    assert (result.exit_code, result.stderr) == (2, "error: out.h5 exists; --force overwrites it\n")
    assert output.read_text() == "precious"
    assert nananalyze("repair", killed, "-o", "out.h5", "--force").exit_code == 0
    assert committed_steps(output) == 2
    assert killed.read_bytes() == written


@pytest.mark.parametrize(("output", "cause"), [("pipe", "not a regular file"), (".", "a folder"), ("no/x", "no such")])
def test_the_command_names_a_bad_output(killed, output, cause):
    os.mkfifo("pipe")
    result = nananalyze("repair", killed, "-o", output, "--force")
    assert result.exit_code == 2
    assert cause in result.stderr


def test_the_command_goes_on_after_a_file_that_it_cannot_repair(killed):
    killed.with_name("empty.h5").touch()
    result = nananalyze("repair", "empty.h5", killed)
    assert result.exit_code == 2
    assert result.stderr.endswith("empty.h5 is empty\n")
    with TraceFile(killed) as trace:
        assert trace.state == "sealed"
