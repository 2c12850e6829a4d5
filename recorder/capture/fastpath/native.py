"""Puts C twins, from csrc/, in the place of the methods that run for every op.

The Python methods are the definition, and all there is without a compiler. A twin works on the same objects, serves the
common case, and hands any other to its definition. The first line of each C file says what it mirrors. Change both
together: tests/recorder/capture/test_native_twin.py checks that they write the same tables.
"""

from collections.abc import Sequence
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING

import torch

from recorder import stats
from recorder.capture.hooks import observer
from recorder.capture.hooks.autograd import Autograd, node_counter
from recorder.capture.hooks.observer import Observer
from recorder.capture.ledger import arguments
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.graph import ForwardOp
from recorder.capture.ledger.sites import Sites
from recorder.capture.ledger.values import WEIGHT, Storage, Value, Values
from recorder.capture.steps.marks import Marks
from recorder.internals.dispatch import run_with_keys
from recorder.internals.operators import Growth
from recorder.stacks.variables import frames_from

if TYPE_CHECKING:
    from recorder.session import Session

_TENSOR_MEMBERS = "dtype shape is_cpu is_leaf requires_grad is_neg stride storage_offset untyped_storage numel"


def _objects_for_c() -> dict[str, object]:
    named = (Call, Value, Values, Storage, Observer, ForwardOp, torch.Tensor, torch.nn.Parameter)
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
        "ops_per_flush": observer._OPS_PER_FLUSH,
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
        "current_node": observer._current_node,
        "current_fake_mode": observer._current_fake_mode,
        "fake": observer._FAKE,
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


def use_twins(session: "Session") -> None:
    if not ENABLED:
        return
    _shadow(session, type(session), "_run_unobserved")
    _shadow(session.observer, Observer, "handle", "_write_row")
    _shadow(session.sites, Sites, "site_of")
    _shadow(session.values, Values, "read", "written", "returned", "_locate")
    _shadow(session.marks, Marks, "add")
    _shadow(session.autograd, Autograd, "_add_gradients")
    session.values.look = session.values.read


def _shadow(part: object, mirrored: type, *names: str) -> None:
    """Sets the twins on the part itself, which leaves the definitions in its class. A subclass's overrides stay."""
    for name in names:
        if getattr(type(part), name) is getattr(mirrored, name):
            setattr(part, name, MethodType(getattr(_twins, name), part))
