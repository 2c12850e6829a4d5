"""Gives a collective the same name on every rank that takes part: a group and a sequence number."""

from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

_CALLS_PER_PART = 1 << 24
# Only NCCL counts collectives apart from sends and receives, which not every rank of a group makes.
BACKENDS_THAT_COUNT = {"nccl"}


def group_of(given: dict[str, Any]) -> Any:
    """The process group among a collective's arguments."""
    group = given.get("process_group", given.get("group_name"))
    if isinstance(group, str):
        return torch._C._distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    return dist.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


class Sequences:
    """A backend's own count includes the calls that went unrecorded. Ours starts anew in each step instead."""

    def __init__(self) -> None:
        self._part = -1  # the stretch of the run that is being counted
        self._counts: Counter[str] = Counter()
        self._unsure: set[str] = set()  # groups in which this rank has received from an unknown sender
        self._latest: dict[str, int] = {}  # the last number given in each group whose backend counts

    def next(self, role: str | None, given: dict[str, Any], device: torch.device, part: int) -> list[dict[str, Any]]:
        """The notes of a call that has just been made: one, or one for each message of a batch."""
        if part != self._part:
            self._part, self._counts, self._unsure = part, Counter(), set()
        group = group_of(given)
        ranks = dist.get_process_group_ranks(group)
        backend = group._get_backend(device)
        # Groups that one `split_group` call makes can share a name, and each device type has its own backend.
        name = f"{group.group_name}@{ranks[0]}/{device.type}"
        if role == "batch":
            sends = ["recv" not in kind for kind in given["op_list"]]
            messages = zip(sends, given["peer_list"], given["tag_list"], strict=True)
            return [self._message(name, ranks, group.rank(), *message) for message in messages]
        if role in ("send", "receive"):
            peer = given.get("dst", given.get("src"))
            return [self._message(name, ranks, group.rank(), role == "send", peer, given["tag"])]
        if backend.name() in BACKENDS_THAT_COUNT:
            return [self._counted_by_backend(name, ranks, backend._get_sequence_number_for_group())]
        return [self._counted(name, ranks)]

    def _counted_by_backend(self, name: str, ranks: list[int], count: int) -> dict[str, Any]:
        """NCCL counts a coalesced group once, in its first call. Read before a call, the next would share the count."""
        first, latest = count * _CALLS_PER_PART, self._latest.get(name, -1)
        self._latest[name] = latest + 1 if latest // _CALLS_PER_PART == count else first
        return {"group": name, "ranks": ranks, "sequence": self._latest[name]}

    def _message(
        self, name: str, ranks: list[int], own: int, sends: bool, peer: int | None, tag: int
    ) -> dict[str, Any]:
        if peer is None or (not sends and name in self._unsure):
            self._unsure.add(name)  # no send has this name: better unmatched than matched with the wrong one
            return self._counted(f"{name} ?>{ranks[own]}", ranks)
        pair = [ranks[own], ranks[peer]] if sends else [ranks[peer], ranks[own]]
        return self._counted(f"{name} {pair[0]}>{pair[1]} tag {tag}", pair)

    def _counted(self, name: str, ranks: list[int]) -> dict[str, Any]:
        sequence = self._part * _CALLS_PER_PART + self._counts[name]
        self._counts[name] += 1
        return {"group": name, "ranks": ranks, "sequence": sequence}
