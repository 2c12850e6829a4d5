"""Which rank of which run this process is, found out without waiting for any other rank."""

import os
import re
import uuid
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from recorder import environment
from recorder.environment import Rank
from recorder.internals.patches import Patches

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


def group_store() -> Any:
    """The key-value store through which the process group met, or None without a group."""
    return dist.distributed_c10d._get_default_store() if dist.is_available() and dist.is_initialized() else None


def this_rank() -> Rank:
    if group_store() is not None:
        return Rank(dist.get_rank(), dist.get_world_size())
    return environment.expected_rank()


def when_a_group_forms(patches: Patches, action: Callable[[], None]) -> None:
    """Programs import `init_process_group` by name, so it is a function that it calls last that is wrapped."""
    if not dist.is_available():
        return
    original = dist.distributed_c10d._update_default_pg

    def update(group: Any) -> None:
        original(group)
        action()

    patches.apply(dist.distributed_c10d, "_update_default_pg", update)


class RunIds:
    """The same on every rank that starts its nth recording under this file name, and on no other launch."""

    def __init__(self, path: Path) -> None:
        self._name = re.sub(r"\d+", "", path.name)  # the user may have put the rank in it
        self._number: int | None = None

    def of(self, rank: Rank) -> str:
        if rank.world_size == 1:
            return uuid.uuid4().hex
        if self._number is None:
            self._number = _recordings[self._name] = _recordings[self._name] + 1
        return blake2b(repr((_launch_id(), self._name, self._number)).encode(), digest_size=16).hexdigest()


def _launch_id() -> str:
    try:
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            return _id_from_agent()
        if (store := group_store()) is not None:
            return _first_proposal(store)
    except (RuntimeError, KeyError, ValueError):
        pass
    if environment.guess is not None:
        return environment.guess.run_id
    on_one_machine = os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE")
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
