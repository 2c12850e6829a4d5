"""Which rank of which run this process is, found out without waiting for any other rank."""

import os
import re
import uuid
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

_CONNECT_TIMEOUT = timedelta(seconds=10)
_LAUNCH_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_RESTART_COUNT",
)
_recordings: Counter[str] = Counter()


@dataclass(frozen=True)
class Rank:
    number: int = 0
    world_size: int = 1

    def path_of(self, path: Path) -> Path:
        """`run.h5` becomes `run.rank2.h5`, unless this rank is the only one."""
        if self.world_size == 1 or path.is_dir():  # the writer says what is wrong with a folder
            return path
        return path.with_name(f"{path.stem}.rank{self.number}{path.suffix}")


def group_store() -> Any:
    """The key-value store through which the process group met, or None without a group."""
    return dist.distributed_c10d._get_default_store() if dist.is_available() and dist.is_initialized() else None


def this_rank() -> Rank:
    if group_store() is not None:
        return Rank(dist.get_rank(), dist.get_world_size())
    try:
        rank = Rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    except (KeyError, ValueError):
        return Rank()
    return rank if 0 <= rank.number < rank.world_size else Rank()


def new_run_id(rank: Rank, path: Path) -> str:
    """The same on every rank that starts its nth recording under this file name, and on no other launch."""
    if rank.world_size == 1:
        return uuid.uuid4().hex
    name = re.sub(r"\d+", "", path.name)  # the user may have put the rank in it
    _recordings[name] += 1
    return blake2b(repr((_launch_id(), name, _recordings[name])).encode(), digest_size=16).hexdigest()


def _launch_id() -> str:
    try:
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            return _id_from_agent()
        if (store := group_store()) is not None:
            return _first_proposal(store)
    except (RuntimeError, KeyError, ValueError):
        pass
    on_one_machine = os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE")
    return repr([*map(os.environ.get, _LAUNCH_VARIABLES), os.getppid() if on_one_machine else None])


@cache
def _id_from_agent() -> str:
    """torchrun serves a store before any rank starts. Its own run id is `none` in every static rendezvous."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return _first_proposal(
        torch._C._distributed_c10d.TCPStore(address, port, timeout=_CONNECT_TIMEOUT, wait_for_workers=False)
    )


def _first_proposal(store: Any) -> str:
    key = f"nananalyze/launch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    return bytes(store.compare_set(key, "", uuid.uuid4().hex)).decode()
