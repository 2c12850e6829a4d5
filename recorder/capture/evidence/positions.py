"""Where a tensor's inf and nan are, so that a harmful one can be told from a harmless one beside it.

Call inside `Unobserved`.
"""

import numpy as np
import torch

from recorder.capture.evidence.witnesses import KIND_TESTS, numbers_of
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.storages import Value
from recorder.internals.tensors import PLAIN_TYPES
from recorder.tracefile.schema import Kind

_MAX_ELEMENTS = 1 << 22
_MAX_MASK_ELEMENTS = 1 << 12  # a tensor with only -inf is most often a mask, which every healthy step makes
_MAX_ROUTES = 1 << 16
_INDEX_DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64)


def is_worth_mapping(value: Value) -> bool:
    layout = value.layout
    return bool(value.kinds) and layout.is_plain and layout.numel <= _limit(value) and max(value.counts) < layout.numel


def is_worth_routing(call: Call) -> bool:
    result = call.outputs[0]
    return result.layout.numel <= _limit(result) and sum(result.counts) <= _MAX_ROUTES


def _limit(value: Value) -> int:
    return _MAX_MASK_ELEMENTS if value.kinds == Kind.NEG_INF else _MAX_ELEMENTS


def position_map(tensor: torch.Tensor) -> bytes:
    numbers = numbers_of(tensor)
    return b"".join(np.packbits(test(numbers).cpu().numpy()).tobytes() for test in KIND_TESTS.values())


def route(call: Call) -> bytes | None:
    """For an op that only moves elements, which input element each non-finite output element is.

    The op is run again on labels: negative numbers that count the inputs' elements, or 0 where it fills in a constant.
    """
    arguments, places = call.form.arguments, call.read_positions(0)
    if len(call.results) != 1 or arguments.get("accumulate") or "reduce" in arguments or "out" in arguments:
        return None
    carriers = [place for place in places if call.inputs[place].layout.dtype not in _INDEX_DTYPES]
    sizes = [call.inputs[place].layout.numel for place in carriers]
    is_plain = all(type(tensor) in PLAIN_TYPES for tensor in call.tensors)
    if not (is_plain and all(value.layout.is_plain for value in call.inputs)):
        return None
    if sum(sizes) > _limit(call.outputs[0]) or not is_worth_routing(call):
        return None
    starts = np.cumsum([0, *sizes])
    stand_ins = [tensor if place in carriers else tensor.cpu() for place, tensor in enumerate(call.tensors)]
    for place, start, size in zip(carriers, starts.tolist(), sizes, strict=False):
        labels = -1 - torch.arange(start, start + size, dtype=torch.float64, device="cpu")  # MPS has no float64
        stand_ins[place] = labels.view(call.tensors[place].shape)
    args, kwargs = call.form.rebuild(stand_ins, [0.0] * len(call.scalars))
    moved = call.operator.func(*args, **kwargs)
    targets = (~torch.isfinite(numbers_of(call.results[0]))).reshape(-1).nonzero().reshape(-1).cpu()
    sources = (-1 - moved.reshape(-1)[targets]).numpy().astype(np.int64)
    is_moved = sources >= 0
    owners = np.searchsorted(starts, sources[is_moved], side="right") - 1
    columns = (targets.numpy()[is_moved], np.array(carriers)[owners], sources[is_moved] - starts[owners])
    return np.stack(columns, axis=1).astype("<i8").tobytes()
