"""Saves the state from before a bad step as a NumPy archive. Unlike a pickle, it can run no code when it is loaded."""

import json
import os
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recorder.internals.private import Unobserved
from recorder.internals.tensors import can_be_touched, unwrapped
from recorder.tracefile import files
from recorder.tracefile.errors import TraceError

_STRUCTURE = "structure.json"


def save_state(items: Sequence[Any], trace: Path, *, overwrite: bool) -> Path:
    path = trace.with_name(f"{trace.stem}.state.npz")
    states = [
        item.state_dict() if hasattr(item, "state_dict") else item if torch.is_tensor(item) else None for item in items
    ]
    tensors: list[torch.Tensor] = []
    structure = json.dumps(_encode(states, tensors))
    if not overwrite:
        files.move_aside(path)
    with files.replacing(path, trace.stat().st_mode) as file, zipfile.ZipFile(file, "w") as archive, Unobserved():
        archive.writestr(_STRUCTURE, structure)
        for place, tensor in enumerate(tensors):  # one at a time, since a model may not fit in host memory
            elements = tensor.to_dense().to("cpu", copy=True).resolve_conj().contiguous().view(-1)
            with archive.open(f"{place}.npy", "w", force_zip64=True) as member:
                np.save(member, elements.view(torch.uint8).numpy(), allow_pickle=False)
    return path


def load_state(path: str | os.PathLike[str]) -> list[Any]:
    """What `watch(save_state=True)` saved: for each item of `state` its `state_dict()`, on the CPU, or None."""
    try:
        with zipfile.ZipFile(path) as archive:
            return list(_decode(json.loads(archive.read(_STRUCTURE)), archive))
    except (OSError, zipfile.BadZipFile, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise TraceError(f"cannot read {files.shown(path)} as a saved state: {files.reason(error)}") from error


def _encode(item: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(item, np.generic):
        item = item.item()
    if item is None or isinstance(item, bool | int | float | str):
        return item
    if isinstance(item, torch.Tensor):
        tensors.append(plain := unwrapped(item))
        if plain.is_nested or plain.is_quantized or not can_be_touched(plain):
            raise TypeError(f"a state holds a {type(item).__name__} whose elements are not plain numbers in memory")
        return {"tensor": len(tensors) - 1, "dtype": str(plain.dtype).removeprefix("torch."), "shape": [*plain.shape]}
    if isinstance(item, Mapping):
        pairs = [[_encode(key, tensors), _encode(part, tensors)] for key, part in item.items()]
        return {"counter" if isinstance(item, Counter) else "dict": pairs}
    if isinstance(item, list | tuple):
        parts = [_encode(part, tensors) for part in item]
        return parts if isinstance(item, list) else {"tuple": parts}
    raise TypeError(f"a state holds a {type(item).__name__}, which cannot be saved")


def _decode(item: Any, archive: zipfile.ZipFile) -> Any:
    if isinstance(item, list):
        return [_decode(part, archive) for part in item]
    if not isinstance(item, dict):
        return item
    if "tuple" in item:
        return tuple(_decode(item["tuple"], archive))
    if "tensor" not in item:
        pairs = dict(_decode(item.get("counter", item.get("dict")), archive))
        return Counter(pairs) if "counter" in item else pairs
    dtype = vars(torch).get(item["dtype"])
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{item['dtype']!r} is no dtype")
    with archive.open(f"{item['tensor']}.npy") as member:
        data = torch.from_numpy(np.load(member, allow_pickle=False))
    return (data.view(dtype) if len(data) else torch.empty(0, dtype=dtype)).reshape(item["shape"])
