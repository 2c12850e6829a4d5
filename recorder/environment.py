"""Which rank this process is before it has a process group. It needs no torch, since seeds are chosen first."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# Not SLURM_NTASKS: a batch script and an `salloc` shell have that too, and are one process.
_VARIABLES = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))


@dataclass(frozen=True)
class Rank:
    number: int = 0
    world_size: int = 1

    def path_of(self, path: Path) -> Path:
        """`run.h5` becomes `run.rank2.h5`, unless this rank is the only one."""
        if self.world_size == 1 or path.is_dir():  # the writer says what is wrong with a folder
            return path
        return path.with_name(f"{path.stem}.rank{self.number}{path.suffix}")


class Guess(NamedTuple):
    """What the launcher makes of a process that the program has started. The variables may be its parent's."""

    rank: Rank
    run_id: str


guess: Guess | None = None


def expected_rank() -> Rank:
    if guess is not None:
        return guess.rank
    for number, world_size in _VARIABLES:
        try:
            rank = Rank(int(os.environ[number]), int(os.environ[world_size]))
        except (KeyError, ValueError):
            continue
        is_shell = number != "RANK" and "SLURM_PTY_PORT" in os.environ and os.isatty(0)  # of `srun --pty bash`
        return rank if 0 <= rank.number < rank.world_size and not is_shell else Rank()
    return Rank()
