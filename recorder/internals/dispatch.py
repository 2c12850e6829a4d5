"""The dispatch mode, and how to run an op from inside it with the result that it has outside."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode

from recorder.internals.operators import Operator
from recorder.internals.private import Unobserved, never_compiled

_C: Any = torch._C
_Key = _C.DispatchKey
_LAZY_BITS = _C.DispatchKeySet(_Key.Conjugate) | _C.DispatchKeySet(_Key.Negative) | _C.DispatchKeySet(_Key.ZeroTensor)
_MODE_FLAGS = [name for name in vars(_python_dispatch) if name.startswith("_is_in_")]
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Mode(TorchDispatchMode):
    # With the defaults of these two, compiled code stays uncompiled for good and `cond` raises.
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does the same without a wrapper on every op

    def __init__(self, handler: Handler = lambda func, args, kwargs: func(*args, **kwargs)) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.handler = handler
        self._flags_before: dict[str, bool] = {}

    def enter(self) -> None:
        """Notes torch's "a mode is on" flags for `leave`, since Ctrl-C can keep `__exit__` from resetting them."""
        self._flags_before = {name: getattr(_python_dispatch, name) for name in _MODE_FLAGS}
        self.__enter__()  # type: ignore[no-untyped-call]

    def is_active(self) -> bool:
        return self in _get_current_dispatch_mode_stack()

    def leave(self) -> None:
        """Leaves the mode stack, also from under modes that were entered later and are still on."""
        modes = _get_current_dispatch_mode_stack()
        if self in modes:
            try:
                _set_stack(modes[: modes.index(self) + 1])
                self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
            finally:
                _set_stack([mode for mode in modes if mode is not self])
        vars(_python_dispatch).update(self._flags_before)
        self._flags_before = {}

    def run_replaced_by(self, other: "Mode | None", action: Callable[[], Any]) -> Any:
        """Another mode, or none, takes this one's place in the stack."""
        return _run_under([other if mode is self else mode for mode in _get_current_dispatch_mode_stack()], action)

    def run_on_this_thread(self, action: Callable[[], Any]) -> Any:
        modes = _get_current_dispatch_mode_stack()
        return _run_under(modes if self in modes else [*modes, self], action)

    @never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if types and any(map(_hides_collectives, types)):
            return NotImplemented  # the subclass takes the op apart, and the parts come back here
        return self.handler(func, args, kwargs or {})


def _run_under(modes: list[Any], action: Callable[[], Any]) -> Any:
    """Not a generator, which Ctrl-C can leave suspended, to put an old stack back whenever it is freed."""
    before = _get_current_dispatch_mode_stack()
    try:
        _set_stack(modes)
        return action()
    finally:
        _set_stack(before)


def _set_stack(modes: list[Any]) -> None:
    for _ in range(_C._len_torch_dispatch_stack()):
        _pop_mode()
    for mode in filter(None, modes):
        _push_mode(mode)


@cache
def _hides_collectives(kind: type) -> bool:
    return any(base.__name__ in ("DTensor", "AsyncCollectiveTensor") for base in kind.__mro__)


def with_numbers_as_tensors(operator: Operator, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A mode is handed the constants of a traced model as Python numbers, which few ops will take back."""
    places = [place for place in operator.refuses_numbers_at if place < len(args) and type(args[place]) in _NUMBERS]
    if not places:
        return args
    peer = next((each for each in args if isinstance(each, torch.Tensor)), None)
    given = list(args)
    with Unobserved():
        for place in places:
            number = args[place]
            dtype = _NUMBERS[type(number)] if peer is None else torch.result_type(peer, number)
            given[place] = torch.tensor(number, dtype=dtype, device="cpu")
    return tuple(given)


def run_with_keys(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the op with the keys that the ops inside its kernel need: conjugation, autocast and version counts."""
    if not operator.arguments:  # a higher-order op, whose inner ops are dispatched afresh
        return operator.call(*args, **kwargs)
    excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_BITS
    if operator.restores_versions:
        excluded = excluded.remove(_Key.ADInplaceOrView)
    elif operator.inner_autocasts:
        with _C._RestorePythonTLSSnapshot():
            excluded_by_caller = _C._dispatch_tls_local_exclude_set()
        for name in operator.inner_autocasts:
            key = getattr(_Key, name)
            if not excluded_by_caller.has(key):
                excluded = excluded.remove(key)
    with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
        return operator.call(*args, **kwargs)
