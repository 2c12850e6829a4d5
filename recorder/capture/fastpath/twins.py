"""Puts C twins, from csrc/, in the place of the methods that run for every op.

The Python methods are the definition, and all there is without a compiler. A twin works on the same objects, serves the
common case, and hands any other to its definition. The first line of each C file says what it mirrors. Change both
together: test_native_twin.py checks that they write the same tables.
interface.py lists the attributes that they use.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from operator import is_
from types import MethodType
from typing import Any

import torch

from recorder import stats
from recorder.capture.gate import Gate
from recorder.capture.hooks.autograd import Autograd
from recorder.capture.hooks.observer import Observer
from recorder.capture.ledger import arguments
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.graph import ForwardOp, node_counter
from recorder.capture.ledger.storages import WEIGHT, Storage, Value
from recorder.capture.ledger.values import Values
from recorder.capture.steps.marks import Marks
from recorder.capture.writer import OPS_PER_FLUSH, OpWriter
from recorder.internals.dispatch import run_with_keys
from recorder.internals.operators import Growth
from recorder.stacks.sites import Sites
from recorder.stacks.variables import frames_from
from recorder.stats import Measurement

_TENSOR_MEMBERS = "dtype shape device is_cpu is_leaf requires_grad is_neg stride storage_offset untyped_storage numel"


def _objects_for_c() -> dict[str, object]:
    named = (Call, Value, Storage, Measurement, ForwardOp, torch.Tensor, torch.nn.Parameter, torch.OutOfMemoryError)
    return {
        **{each.__name__: each for each in named},
        **{name: getattr(torch._C.TensorBase, name) for name in _TENSOR_MEMBERS.split()},
        **{name: getattr(torch._C.StorageBase, name) for name in ("data_ptr", "nbytes")},
        "exchange": getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        "is_contiguous": torch._C.TensorBase.is_contiguous,
        "float32": torch.float32,
        "partial": partial,
        "frames_from": frames_from,
        "run_with_keys": run_with_keys,
        "ops_per_flush": OPS_PER_FLUSH,
        "weight": WEIGHT,
        "split": arguments.split,
        "own_keys": dict.fromkeys(arguments._OWN_KEYS),
        "tensor_key": arguments._TENSOR,
        "float_key": arguments._FLOAT,
        "true_key": arguments._TRUE,
        "false_key": arguments._FALSE,
        "growth_never": Growth.NEVER,
        "growth_product": Growth.PRODUCT,
        "growth_quotient": Growth.QUOTIENT,
        "node_counter": node_counter,
        "current_node": torch._C._current_autograd_node,
        "current_fake_mode": torch._C._get_dispatch_mode,
        "fake": torch._C._TorchDispatchModeKey.FAKE,
        "is_grad_enabled": torch.is_grad_enabled,
        "set_grad_enabled": torch._C._set_grad_enabled,
        "DisableTorchFunction": torch._C.DisableTorchFunction,
        "DisableTorchDispatch": torch._C._DisableTorchDispatch,
    }


try:
    import recorder.capture.fastpath._twins as _twins
except ImportError:
    ENABLED = False
else:
    ENABLED = stats.NATIVE

if ENABLED:
    _twins.bind(_objects_for_c())


def cpu_norms(tensors: Sequence[torch.Tensor]) -> list[float | None]:
    return _twins.cpu_norms(tensors) if ENABLED else [None] * len(tensors)


def still_hold(tables: list[dict[str, Any]], members: list[Any]) -> bool:
    """Whether the tables' values, one table after the other, are these very objects."""
    if ENABLED:
        return _twins.still_hold(tables, members)
    present = list(chain.from_iterable(map(dict.values, tables)))
    return len(present) == len(members) and all(map(is_, present, members))


def use_twins(
    gate: Gate, observer: Observer, writer: OpWriter, sites: Sites, values: Values, marks: Marks, autograd: Autograd
) -> None:
    """Sets the twins on the parts themselves, which leaves the definitions in their classes."""
    mirrored: list[Any] = [gate._run_unobserved, observer.handle, writer._write_row, sites.site_of, marks.add]
    mirrored += (values.read, values.written, values.returned, values._locate, autograd._add_gradients)
    for method in mirrored if ENABLED else ():
        setattr(method.__self__, method.__name__, MethodType(getattr(_twins, method.__name__), method.__self__))
    values.look = values.read
