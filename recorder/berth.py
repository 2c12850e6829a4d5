"""Which file a recording has, and as which rank. Both can change while it runs, as when a process group forms."""

import os
from contextlib import suppress
from pathlib import Path

from recorder import environment
from recorder.paths import for_the_shell, unused
from recorder.ranks import RunIds, group_store, this_rank
from recorder.tracefile import files
from recorder.tracefile.journal import JournalWriter
from recorder.tracefile.messages import warn


class Berth:
    """A rank that is only guessed writes under a passing name, since another machine's may have the same guess."""

    def __init__(self, path: Path, *, overwrite: bool) -> None:
        self._asked_for, self._overwrite = path, overwrite
        self._home = path.expanduser().absolute()  # the program may change its folder
        self._ids = RunIds(path)
        self.rank = this_rank()
        self.run_id = self._ids.of(self.rank)
        self.has_group = group_store() is not None
        self._is_guess = self.is_passing = environment.guess is not None and not self.has_group
        free = path if self.is_passing else self._unused(path)
        self._passing_file = Path(f"{self._home}.starting-{os.urandom(4).hex()}")
        file = self._passing_file if self.is_passing else self.rank.path_of(free)
        self.journal = JournalWriter(file, self._header(), overwrite=overwrite)
        self._given_path, self._shell_path, self._expected_file = free, for_the_shell(free), self.journal.path
        self._clear_the_way()

    @property
    def given_path(self) -> Path:
        return self._unless_moved(self._given_path)

    @property
    def shell_path(self) -> Path:
        return self._unless_moved(self._shell_path)

    def join_group(self) -> None:
        """The first group decides. Every rank must come to the same run id, also one whose number stays."""
        rank = this_rank()
        if self.has_group or group_store() is None or rank.world_size == 1:
            return
        self.has_group = True
        if is_another_run := self._is_guess or rank.world_size != self.rank.world_size:
            self.run_id = self._ids.of(rank)
        if not is_another_run and rank == self.rank:
            return
        self.rank = rank
        if self._is_own(self._home) or not files.is_in_use(rank.path_of(self._home)):
            self.move()
        else:  # the rank that had this number may be about to leave it
            self.journal.move(self._passing_file, self._header(), overwrite=False)
            self.is_passing = True

    def move(self, name: str | None = None) -> None:
        """To another name in the same folder, or to the one that was asked for. The rank is added to either."""
        self.is_passing = False
        wanted = self._home.with_name(name or self._home.name)
        free = wanted if self._is_own(wanted) else self._unused(wanted)
        self.journal.move(self.rank.path_of(free), self._header(), overwrite=self._overwrite)
        self._given_path = self._asked_for.with_name(free.name)
        self._shell_path, self._expected_file = self._shell_path.with_name(free.name), self.journal.path
        self._clear_the_way()

    def _header(self) -> dict[str, object]:
        return {"run_id": self.run_id, "rank": self.rank.number, "world_size": self.rank.world_size}

    def _is_own(self, path: Path) -> bool:
        """Testing whether our own file is in use would drop its lock."""
        return files.absolute(self.rank.path_of(path)) == self.journal.path

    def _unused(self, path: Path) -> Path:
        if (free := unused(path, self.rank.path_of)) != path:
            warn(f"another process is recording to {path}, so this one records to {free}")
        return free

    def _clear_the_way(self) -> None:
        """An earlier run's `run.h5` would be read in place of the ranks' files."""
        if self.rank.number == 0 and self.rank.world_size > 1 and not self.is_passing:
            with suppress(OSError):
                files.retire(self._home.with_name(self._given_path.name))

    def _unless_moved(self, path: Path) -> Path:
        self.journal.follow_move()
        is_moved = self.journal.path != self._expected_file and self.rank.world_size == 1
        return path.with_name(self.journal.path.name) if is_moved else path
