"""Real recordings, harmed and then read with the command line."""

import json
import os
import random
import shutil
import signal
from pathlib import Path

import pytest

import recorder
from recorder.tracefile.frames import FrameKind
from tests.recorder.tracefile.story import make_step
from tests.recorder.tracefile.support import flipped, list_frames, mangled, nananalyze, start_python

CULPRIT = ("aten.div.Tensor", 2, "loss = (mass / mass.sum()).square().sum()")


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """The bytes of one recording in each state."""
    folder, step = tmp_path_factory.mktemp("recordings"), make_step()
    with recorder.Recorder(folder / "sealed") as recording:
        os.link(folder / "sealed", folder / "unsealed")  # keeps the journal when the sealed file takes its name
        for _ in range(3):
            with recording.step():
                step()
    return {state: (folder / state).read_bytes() for state in ("sealed", "unsealed")}


def first_bad(path):
    """The answer, or None after a one-line error."""
    result = nananalyze("first-bad", path, "--json")
    if not result.stdout:
        assert result.exit_code == 2
        (line,) = result.stderr.splitlines()
        assert any(cause in line for cause in ("damaged", "truncated", "not a nananalyze trace", "is empty")), line
        return None
    answer = json.loads(result.stdout)
    assert result.exit_code == {"clean": 0, "bad": 1, "inconclusive": 2}[answer["verdict"]]
    return answer


def blamed(answer):
    culprit = answer["culprit"]
    return culprit["op"], culprit["step"], culprit["location"]["code"]


def outcome(path, truth):
    """Fails for an answer that differs from the truth in anything but what it says it has lost."""
    answer = first_bad(path)
    if answer is None:
        return "error"
    if answer == truth:
        return "right"
    assert answer["gaps"]
    assert not answer["complete"]
    if answer["verdict"] == "inconclusive":
        return "inconclusive"
    assert answer["verdict"] == "bad"
    found, true = answer["culprit"], truth["culprit"]
    assert found["id"] == true["id"]
    assert found["location"] in (true["location"], None)
    assert found["cause"] in (true["cause"], "unknown")
    return "right, with gaps"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.h5"


@pytest.fixture
def truth(recordings, path):
    path.write_bytes(recordings["sealed"])
    answer = first_bad(path)
    assert (blamed(answer), answer["complete"]) == (CULPRIT, True)
    return answer


def test_a_journal_gives_the_same_answer_as_its_sealed_file(recordings, path, truth):
    path.write_bytes(recordings["unsealed"])
    assert outcome(path, truth) == "right"


def test_a_journal_cut_at_any_frame_is_never_clean(recordings, path, truth):
    path.write_bytes(recordings["unsealed"])
    outcomes = set()
    for frame in reversed(list_frames(path)):
        os.truncate(path, frame.end - 1)
        outcomes.add(outcome(path, truth))
    assert outcomes == {"error", "inconclusive", "right, with gaps"}


def test_a_flipped_bit_in_any_frame_gives_no_other_answer(recordings, path, truth):
    data, choices, outcomes = recordings["unsealed"], random.Random(0), set()
    path.write_bytes(data)
    for frame in list_frames(path):
        path.write_bytes(flipped(data, choices.randrange(frame.offset, frame.end), choices.randrange(8)))
        outcomes.add(outcome(path, truth))
    assert outcomes == {"inconclusive", "right", "right, with gaps"}


def test_lost_strings_give_no_other_answer(recordings, path, truth):
    data = recordings["unsealed"]
    path.write_bytes(data)
    copies = [frame for frame in list_frames(path) if frame.kind == FrameKind.STRINGS]
    for first, second in zip(copies[::2], copies[1::2], strict=True):
        path.write_bytes(flipped(flipped(data, first.start), second.start))
        assert outcome(path, truth) != "right"


@pytest.mark.parametrize("state", ["sealed", "unsealed"])
def test_a_fuzzed_recording_gives_no_other_answer_before_or_after_repair(recordings, path, truth, state):
    data, choices, outcomes = recordings[state], random.Random(0), set()
    for _ in range(20):
        path.write_bytes(mangled(data, choices))
        outcomes.add(outcome(path, truth))
        assert "internal error" not in nananalyze("repair", path).stderr
        outcomes.add(outcome(path, truth))
    assert outcomes - {"right"}


@pytest.mark.parametrize("command", ["first-bad", "info", "grads", "timeline", "ops", "repair"])
@pytest.mark.parametrize(
    ("keep", "cause"), [(None, "does not exist"), (slice(0), "is empty"), (slice(5000), "is truncated")]
)
def test_every_command_gives_a_bad_file_one_line_and_status_2(recordings, path, command, keep, cause):
    if keep:
        path.write_bytes(recordings["sealed"][keep])
    result = nananalyze(command, path)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert f"run.h5 {cause}" in result.stderr


def test_a_bad_output_path_fails_before_the_first_step(tmp_path):
    with pytest.raises(recorder.TraceError, match="does not exist"):
        recorder.record(lambda: pytest.fail("the step ran"), tmp_path / "missing" / "run.h5")


def test_training_goes_on_without_its_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder, step = tmp_path / "mes donn\u00e9es", make_step()
    folder.mkdir()

    def tidy_step():
        shutil.rmtree(folder, ignore_errors=True)
        return step()

    with pytest.warns(Warning, match="was removed") as caught:
        assert recorder.record(tidy_step, folder / "run.h5", steps=3).isnan()
    assert len(caught) == 1
    (rescued,) = tmp_path.glob("nananalyze-*.h5")
    assert json.loads(nananalyze("info", rescued, "--json").stdout)["steps"] >= 1


def test_training_survives_a_full_disk_and_a_killed_run_names_its_culprit(tmp_path):
    code = """
        import os, resource, signal, sys, warnings
        import recorder
        from tests.recorder.tracefile.story import make_step
        os.chdir(sys.argv[1])
        warnings.simplefilter("always")

        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        step = make_step()
        with recorder.Recorder("full.h5"):
            for number in range(3):
                with recorder.step():
                    loss = step()
                resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("full.h5"), limits[1]))
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        print(loss.item(), flush=True)

        step = make_step()
        with recorder.Recorder("killed.h5"):
            for number in range(3):
                with recorder.step():
                    step()
            os.kill(os.getpid(), signal.SIGKILL)
    """
    with start_python(code, tmp_path) as process:
        output, errors = process.communicate()
    assert (process.returncode, output) == (-signal.SIGKILL, "nan\n"), errors
    assert errors.count("stopped writing") == 1
    assert first_bad(tmp_path / "full.h5")["verdict"] == "inconclusive"
    assert json.loads(nananalyze("info", tmp_path / "full.h5", "--json").stdout)["steps"] == 1
    for state in ("unsealed", "sealed"):
        assert json.loads(nananalyze("info", tmp_path / "killed.h5", "--json").stdout)["state"] == state
        answer = first_bad(tmp_path / "killed.h5")
        assert (blamed(answer), answer["complete"]) == (CULPRIT, False)
        assert nananalyze("repair", tmp_path / "killed.h5").exit_code == 0


@pytest.mark.parametrize("state", ["sealed", "unsealed"])
def test_traces_of_format_1_open_for_ever(state):
    """Never record these two again: they stand for the files that users have kept."""
    path = Path(__file__).with_name("format1") / f"{state}.h5"
    info = json.loads(nananalyze("info", path, "--json").stdout)
    assert (info["format"], info["state"], info["steps"], info["gaps"]) == (1, state, 3, [])
    assert blamed(first_bad(path)) == CULPRIT


@pytest.mark.parametrize("state", ["sealed", "unsealed"])
def test_traces_of_format_2_open_for_ever(state):
    """Nor these. Set-up code spoils a row, and `argmax` meets it after five steps that were not kept."""
    path = Path(__file__).with_name("format2") / f"{state}.h5"
    info, answer = json.loads(nananalyze("info", path, "--json").stdout), first_bad(path)
    assert (info["format"], info["state"], info["gaps"]) == (2, state, [])
    assert blamed(answer) == ("aten.div.Tensor", 0, "held_out = held_out / held_out.norm(dim=1, keepdim=True)")
    assert (answer["harm"]["role"], answer["harm"]["step"]) == ("output", 6)
