import os
import stat
import tempfile
from pathlib import Path

import pytest

from recorder.tracefile.errors import TraceError
from recorder.tracefile.journal import JournalWriter
from recorder.tracefile.seal import seal
from tests.recorder.tracefile.support import HEADER, committed_steps, write_journal, write_step

NOBODY = 65534


@pytest.fixture
def own_journal(journal):
    """A journal and a test that belong to an ordinary user, since permissions do not hold root back."""
    user = os.geteuid()
    written = journal.read_bytes()
    committed_steps(journal)  # imports what reading needs while the installation is within reach
    os.seteuid(user or NOBODY)
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "run.h5").write_bytes(written)
            yield Path(folder, "run.h5")
    finally:
        os.seteuid(user)


@pytest.mark.parametrize("name", ["my run.h5", "caf\u00e9.h5", "\udcff.h5", "a%d[*].h5", "two\nlines", "n" * 255])
def test_odd_names_work(tmp_path, name):
    write_journal(tmp_path / name)
    assert committed_steps(tmp_path / name) == 3
    seal(tmp_path / name)
    assert committed_steps(tmp_path / name) == 3
    assert os.listdir(tmp_path) == [name]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_journal("~/run.h5")
    seal("~/run.h5")
    assert os.listdir(tmp_path) == ["run.h5"]
    assert committed_steps("~/run.h5") == 3


def test_a_run_may_change_its_directory(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    writer = JournalWriter("run.h5", HEADER)
    monkeypatch.chdir("elsewhere")
    write_step(writer, 0)
    writer.close()
    seal(writer.path)
    assert writer.failed is None
    assert committed_steps(tmp_path / "run.h5") == 1


def test_earlier_traces_are_kept_unless_overwrite_is_asked_for(tmp_path):
    for steps in (1, 2, 3):
        write_journal(tmp_path / "run.h5", steps)
    JournalWriter(tmp_path / "run.h5", HEADER, overwrite=True).close()
    assert {path.name: committed_steps(path) for path in tmp_path.iterdir()} == {
        "run.h5.1": 1,
        "run.h5.2": 2,
        "run.h5": 0,
    }


def test_a_link_stays_a_link(tmp_path):
    link = tmp_path / "latest.h5"
    link.symlink_to("run.h5")
    write_journal(link)
    seal(link)
    assert link.is_symlink()
    assert committed_steps(tmp_path / "run.h5") == 3


def test_sealing_keeps_the_permissions(journal):
    journal.chmod(0o640)
    seal(journal)
    assert stat.S_IMODE(journal.stat().st_mode) == 0o640


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing/run.h5", "the folder .*missing does not exist"),
        (".", "is a folder"),
        ("", "path is empty"),
        ("file/run.h5", "not a directory"),
        ("pipe", "not a regular file"),
        ("n" * 300, "name too long"),
        ("nul\0", "not a usable path"),
        (None, "not a usable path"),
    ],
)
def test_a_bad_output_path_fails_at_once(tmp_path, monkeypatch, path, cause, overwrite):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    os.mkfifo("pipe")
    with pytest.raises(TraceError, match=cause):
        JournalWriter(path, HEADER, overwrite=overwrite)
    assert sorted(os.listdir()) == ["file", "pipe"]


def test_a_read_only_folder_can_be_read_but_not_written(own_journal):
    written = own_journal.read_bytes()
    own_journal.chmod(0o444)
    own_journal.parent.chmod(0o555)
    assert committed_steps(own_journal) == 3
    with pytest.raises(TraceError, match="permission denied; the unsealed trace is still readable"):
        seal(own_journal)
    with pytest.raises(TraceError, match="permission denied"):
        JournalWriter(own_journal, HEADER, overwrite=True)
    assert own_journal.read_bytes() == written


def test_an_unreadable_file_says_so(own_journal):
    own_journal.chmod(0)
    with pytest.raises(TraceError, match=r"cannot read .*: permission denied"):
        committed_steps(own_journal)
