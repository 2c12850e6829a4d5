"""Keeps a replay from changing the live run: whatever it is about to change is kept first, and put back at its end."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from enum import Enum
from operator import is_
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.optim import Optimizer

from recorder.internals.dispatch import Mode, run_with_keys, with_numbers_as_tensors
from recorder.internals.generators import GENERATORS, keep_generator, keep_global_generators
from recorder.internals.operators import Operator
from recorder.internals.private import Unobserved
from recorder.internals.tensors import is_trained_leaf, memory_of
from recorder.loop.frameworks.deepspeed import is_deepspeeds
from recorder.monitor.copies import Copies
from recorder.monitor.holding import parameters_of
from recorder.stacks.modules import is_built
from recorder.taping.models import is_plain_holder, is_the_users, variables_of
from recorder.taping.packing import tensors_in
from recorder.tracefile.schema import OperandFlag
from recorder.tracefile.strings import Strings

_CONTAINERS = (list, dict, set, deque)
_DEPTH_OF_BELONGINGS = 4
_MAX_MEMBERS = 10_000  # a longer container is a dataset
_MAX_ARRAY_BYTES = 16 << 20


class Refused(BaseException):
    """Ends a replay, through any `except Exception` of the program's. It says why, as a clause."""


class Shield:
    """A context manager for the replay's thread. It lies beneath the recorder, and sees each op too."""

    def __init__(
        self, checkpoint: Callable[[], None], *, clears_gradients: bool, is_on_all_ranks: bool, is_optional: bool
    ) -> None:
        self._is_optional = is_optional  # the run is healthy for all that is known
        self._is_on_all_ranks = is_on_all_ranks
        self._checkpoint = checkpoint  # raises once the program has been interrupted
        self._clears_gradients = clears_gradients
        self._mode = Mode(self._handle)
        self._operators: dict[Any, Operator] = {}
        self._strings = Strings()
        self._restores = ExitStack()
        self._kept: dict[object, object] = {}  # each holds what its key has the id of
        self._own_memories: set[int] = set()
        self.on_results: Callable[[list[torch.Tensor]], None] | None = None

    def __enter__(self) -> "Shield":
        for restore in keep_global_generators():
            self._restores.callback(restore)
        self._mode.enter()
        return self

    def __exit__(self, *exception: object) -> None:
        self._mode.leave()
        with Unobserved():
            self._restores.close()

    def keep_elements(self, tensor: torch.Tensor) -> None:
        memory = memory_of(tensor)
        if (memory is None or memory._cdata not in self._own_memories) and self._is_new("elements", tensor):
            if not tensor.is_inference():  # a live graph may have saved it, and would refuse a higher count
                self._restores.callback(torch._C._autograd._unsafe_set_version_counter, (tensor,), (tensor._version,))
            self._restores.callback(Copies([tensor]).restore)

    def keep_tensor(self, tensor: torch.Tensor) -> None:
        """All of a live tensor but its elements."""
        if self._is_new("tensor", tensor) and _is_leaf(tensor) and not torch.nn.parameter.is_lazy(tensor):
            with Unobserved():
                self._restores.callback(_put_back, tensor, tensor.data, tensor.requires_grad, tensor.grad)
                if self._clears_gradients:
                    tensor.grad = None
                hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
            for table in filter(None, hooks):
                self.keep(table)
                for key in [key for key, hook in table.items() if is_deepspeeds(hook)]:
                    del table[key]  # it would put the replay's gradient into ZeRO's buckets

    def keep(self, item: object, depth: int = 0) -> None:
        """A live object that the replay is about to use, and what it holds."""
        kind = type(item)
        if issubclass(kind, torch.Tensor):
            self.keep_tensor(item)  # type: ignore[arg-type]
        elif issubclass(kind, Module):
            self._keep_module(item)  # type: ignore[arg-type]
        elif issubclass(kind, Optimizer):
            self._keep_optimizer(item)  # type: ignore[arg-type]
        elif depth > _DEPTH_OF_BELONGINGS or not self._is_new("object", item):
            return
        elif issubclass(kind, GENERATORS):
            self._restores.callback(keep_generator(item))
        elif issubclass(kind, _CONTAINERS):
            self._keep_container(item, depth)
        elif kind is np.ndarray:
            self._keep_array(item)  # type: ignore[arg-type]
        elif isinstance(item, type):
            self._keep_class(item)
        elif is_plain_holder(kind):
            self._keep_container(vars(item), depth)
            self.keep(kind)
        elif self._is_optional and (issubclass(kind, Iterator) or hasattr(kind, "writerow")):
            raise Refused(f"a module or a hook uses a `{kind.__name__}`, which a replay could not put back")
        else:
            self._keep_variables(item, depth)

    def _is_new(self, aspect: str, item: object) -> bool:
        is_new = (aspect, id(item)) not in self._kept
        self._kept[aspect, id(item)] = item
        return is_new

    def _keep_module(self, module: Module) -> None:
        if self._is_new("module", module) and is_built(module):
            self._keep_container(vars(module), 0)
            self.keep(type(module))
            for member in (*module.parameters(recurse=False), *module.children()):  # a script's tables are no dicts
                self.keep(member)

    def _keep_class(self, kind: type) -> None:
        """Its own attributes, and what its methods name."""
        for base in filter(is_the_users, kind.__mro__):
            for name, item in vars(base).items():
                if not (name.startswith("__") or callable(item)) and not issubclass(base, Enum):
                    self._restores.callback(_set_if_changed, base, name, item)
                self.keep(getattr(item, "__func__", item) if type(item) in (staticmethod, classmethod) else item)

    def _keep_array(self, array: "np.ndarray[Any, Any]") -> None:
        if array.flags.writeable and array.nbytes <= _MAX_ARRAY_BYTES:
            self._restores.callback(np.copyto, array, array.copy())

    def _keep_optimizer(self, optimizer: Optimizer) -> None:
        if self._is_new("optimizer", optimizer):
            self._keep_container(vars(optimizer), 0)
            for parameter in parameters_of(optimizer):
                self.keep_tensor(parameter)

    def _keep_container(self, container: Any, depth: int) -> None:
        members = list(_members(container))
        kept = dict(dict.items(container)) if isinstance(container, dict) else members
        self._restores.callback(_refill, container, kept, members)
        for member in members if len(members) <= _MAX_MEMBERS else ():
            self.keep(member, depth + 1)

    def _keep_variables(self, function: object, depth: int) -> None:
        """A hook or a `forward` may count its calls, or collect what it sees."""
        for home, name, item in variables_of(function):
            if name is not None:
                self._restores.callback(home.__setitem__, name, item)
            elif home is not None:
                self._restores.callback(setattr, home, "cell_contents", item)
            self.keep(item, depth)

    def _handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._checkpoint()
        operator = self._operators.get(func) or self._operators.setdefault(func, Operator(func, self._strings))
        if operator.is_collective and not self._is_on_all_ranks:
            raise Refused(f"it talks to other ranks (`{operator.family}`), so one rank cannot run it alone")
        args = with_numbers_as_tensors(operator, args)
        with Unobserved():
            self._keep_targets(operator, args, kwargs)
            read = _memories(tensors_in((args, kwargs)))
        result = run_with_keys(operator, args, kwargs)
        with Unobserved():
            results = tensors_in(result)
            self._own_memories |= _memories(results) - read
        if self.on_results is not None:
            self.on_results(results)
        return result

    def _keep_targets(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if operator.reshapes_in_place and not _memories(args[:1]) & self._own_memories:
            self.keep_tensor(args[0])
        # FSDP gathers all weights into buffers that it frees again, and copies of them would not fit.
        is_gathering = self._is_on_all_ranks and (operator.is_diverted or operator.key.startswith("fsdp."))
        if (operator.written_names or operator.updates_statistics) and not is_gathering:
            given = dict(zip((argument.name for argument in operator.arguments), args, strict=False)) | kwargs
            for name, item in given.items():
                for tensor in tensors_in(item) if operator.access(name, given) & OperandFlag.WRITTEN else ():
                    self.keep_elements(tensor)


def _memories(tensors: Iterable[torch.Tensor]) -> set[int]:
    return {memory._cdata for memory in map(memory_of, tensors) if memory is not None}


def _set_if_changed(kind: type, name: str, item: object) -> None:
    if vars(kind).get(name) is not item:
        setattr(kind, name, item)


def _members(container: Any) -> Iterable[Any]:
    return dict.values(container) if isinstance(container, dict) else container


def _refill(container: Any, kept: Any, members: list[Any]) -> None:
    if len(container) == len(members) and all(map(is_, _members(container), members)):
        return
    if isinstance(container, dict):
        refill_table(container, kept)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(kept)


def refill_table(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    """Never empties it, since another thread may be using the module that it belongs to."""
    for key in table.keys() - contents.keys():
        del table[key]
    for key, item in contents.items():
        table[key] = item
    if isinstance(table, OrderedDict) and list(table) != list(contents):  # hooks run in this order
        for key in contents:
            table.move_to_end(key)


def _is_leaf(tensor: torch.Tensor) -> bool:
    return not tensor.requires_grad or is_trained_leaf(tensor)


def _put_back(tensor: torch.Tensor, data: torch.Tensor, requires_grad: bool, gradient: torch.Tensor | None) -> None:
    if _geometry(tensor) != _geometry(data):
        tensor.data = data
    if tensor.requires_grad != requires_grad and _is_leaf(tensor):
        tensor.requires_grad = requires_grad
    if _is_leaf(tensor) and tensor.grad is not gradient:
        tensor.grad = gradient


def _geometry(tensor: torch.Tensor) -> tuple[object, ...]:
    memory = memory_of(tensor)
    is_dense = memory is not None and not tensor.is_nested
    return (id(memory), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()) if is_dense else ()
