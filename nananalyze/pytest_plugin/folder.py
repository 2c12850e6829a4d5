"""Where a test's trace lies: in a temporary folder while it runs, and under the test's name once it has failed."""

import hashlib
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

_LONGEST_NAME = 80


class TraceFolder:
    def __init__(self, config: pytest.Config) -> None:
        self._shell_folder = config.invocation_params.dir
        given = config.getoption("nananalyze_dir")
        self._kept = self._shell_folder / Path(given).expanduser() if given else config.rootpath / "nananalyze-traces"
        self._scratch = Path(tempfile.mkdtemp(prefix="nananalyze-"))

    def scratch_file(self) -> Path:
        for earlier in self._scratch.iterdir():
            earlier.unlink()
        return self._scratch / "test.h5"

    def keep(self, trace: Path, test_id: str) -> str:
        """Returns the new path, as the user's shell would name it."""
        with suppress(FileExistsError):
            self._kept.mkdir(parents=True)
            (self._kept / ".gitignore").write_text("*\n")
        path = self._kept / (_stem(test_id) + "".join(trace.suffixes))  # they hold the rank, if there is one
        shutil.move(trace, path)
        return self.shown(path)

    def forget(self, test_id: str) -> None:
        """The trace of an earlier failure would pass for this run's."""
        with suppress(OSError):
            (self._kept / f"{_stem(test_id)}.h5").unlink()

    def shown(self, path: Path) -> str:
        return str(path.relative_to(self._shell_folder) if path.is_relative_to(self._shell_folder) else path)

    def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)


def _stem(test_id: str) -> str:
    """Safe for any file system and shell. The digest tells apart ids that differ only in what is left out."""
    readable = re.sub(r"\W+", "-", test_id.partition("::")[2], flags=re.ASCII)[:_LONGEST_NAME].strip("-")
    return f"{readable or 'test'}-{hashlib.sha256(test_id.encode('utf-8', 'backslashreplace')).hexdigest()[:8]}"
