"""What the user listed as `state`, and snapshots of all of it that an update leaves alone."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from recorder.internals.generators import GENERATORS, Restore, keep_generator, keep_global_generators
from recorder.internals.private import Unobserved
from recorder.internals.tensors import zero
from recorder.loop.framework import Framework
from recorder.loop.scalers import Scaler
from recorder.monitor.copies import Copies, KeptBuffers
from recorder.monitor.holding import parameters_of
from recorder.stacks.modules import named_tensors
from recorder.stacks.variables import variable_name
from recorder.tracefile.schema import Role
from recorder.watching.members import Members

Named = list[tuple[str, torch.Tensor]]

_REFRESHES_PER_CALL = 3  # before it, before its update, and after it


class State:
    def __init__(self, items: object) -> None:
        if not isinstance(items, list | tuple):
            raise TypeError(f"`state` must be a list such as [model, optimizer], not {type(items).__name__}")
        self.items: Sequence[Any] = items
        self.modules = [item for item in items if isinstance(item, Module)]
        self.optimizers = [item for item in items if isinstance(item, Optimizer)]
        self.scalers: list[Scaler] = [item for item in items if isinstance(item, GradScaler)]
        self._tensors = [item for item in items if isinstance(item, torch.Tensor)]
        self._generators = [item for item in items if isinstance(item, GENERATORS)]
        known = (Module, Optimizer, GradScaler, torch.Tensor, *GENERATORS)
        self._others = [item for item in items if item is not None and not isinstance(item, known)]
        for place, item in enumerate(items):
            if any(item is other for other in (*self._others, *self._generators)):
                _require_rewindable(place, item)
        if not (self.modules or self.optimizers or self._tensors):
            raise ValueError("`state` must hold the model or its optimizer")
        labels = (variable_name(module) or type(module).__name__ for module in self.modules[1:])
        self._prefixes = ["", *(f"{label}." for label in labels)]
        self._names: dict[int, str] = {}
        self._has_optimizer: set[int] = set()  # ids of modules; it lasts, since FSDP swaps their parameters at times
        self._find_tensors()

    def adopt(self, item: Optimizer | Scaler) -> bool:
        """Takes in an optimizer or a scaler that the step uses but `state` lacks, and says whether it was new."""
        peers: list[Any] = self.optimizers if isinstance(item, Optimizer) else self.scalers
        is_new = not any(item is peer for peer in peers)
        if is_new:
            peers.append(item)
            self.refresh()
        return is_new

    def refresh(self) -> None:
        """Finds the tensors again, since a program may replace a buffer or add parameters at any time."""
        if self._members.is_current():
            self._quiet_refreshes += 1
        else:
            self._find_tensors()

    def refresh_within_call(self) -> None:
        """Once a whole call has changed nothing, this looks only at optimizers and at modules that have buffers."""
        if self._quiet_refreshes < _REFRESHES_PER_CALL or not self._buffer_members.is_current():
            self.refresh()

    def _find_tensors(self) -> None:
        self._quiet_refreshes = 0
        parts = [part for module in self.modules for part in module.modules()]
        self._buffer_owners = [part for part in parts if part._buffers]
        self.buffers: Named = []  # those that could hold inf or nan
        self._optimized = {id(tensor): tensor for each in self.optimizers for tensor in parameters_of(each)}
        trained, self._copied = dict(self._optimized), list(self._tensors)
        for module, prefix in zip(self.modules, self._prefixes, strict=False):
            own = []
            for role, name, tensor in named_tensors(module, prefix):
                self._names[id(tensor)] = name
                if role is Role.PARAMETER:
                    own.append(tensor)
                elif tensor.dtype.is_floating_point or tensor.dtype.is_complex:
                    self.buffers.append((name, tensor))
            if any(id(tensor) in self._optimized for tensor in own):
                self._has_optimizer.add(id(module))
            if id(module) not in self._has_optimizer:  # an average, or updated by hand
                self._copied += own
                trained.update((id(tensor), tensor) for tensor in own)
        trained.update((id(tensor), tensor) for tensor in self._tensors)
        live = (tensor for tensor in trained.values() if not is_lazy(tensor))
        self.parameters: Named = [(self.name_of(tensor), tensor) for tensor in live]
        self._names = {id(tensor): name for name, tensor in self.parameters}
        self._updatable = [tensor for tensor in self._optimized.values() if not is_lazy(tensor)]
        self._members, self._buffer_members = (
            Members(parts, self.optimizers),
            Members(self._buffer_owners, self.optimizers),
        )

    def name_of(self, tensor: torch.Tensor) -> str:
        if id(tensor) not in self._names:
            self._names[id(tensor)] = variable_name(tensor) or f"parameter {len(self._names)}"
        return self._names[id(tensor)]

    def is_optimized(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._optimized

    def notice_writes(self) -> Callable[[], bool]:
        """Returns a function that says whether an optimizer's parameter has been written since."""
        tensors = self._updatable
        counts = [tensor._version for tensor in tensors]
        return lambda: counts != [tensor._version for tensor in tensors]

    def snapshot(self, *, gradients_matter: bool) -> "Snapshot":
        with Unobserved():
            restores: list[Restore] = [
                KeptBuffers(self._buffer_owners).rewind,
                Copies(self._copied).restore,
                _keep_gradients([tensor for _, tensor in self.parameters], gradients_matter),
                *map(_keep_state_dict, self._others),
                *map(keep_settings, self.optimizers),
                *map(keep_scaler, self.scalers),
            ]
            return Snapshot(restores, [*keep_global_generators(), *map(keep_generator, self._generators)])


class Snapshot:
    def __init__(self, restores: list[Restore], generator_restores: list[Restore]) -> None:
        self.restores = restores
        self._generator_restores = generator_restores

    def restore(self) -> None:
        for restore in self.restores:
            restore()
        self.restore_generators()
        torch.clear_autocast_cache()  # or a run inside the caller's autocast block would lack the casts of weights

    def restore_generators(self) -> None:
        for restore in self._generator_restores:
            restore()


def _require_rewindable(place: int, item: Any) -> None:
    what = f"`state[{place}]` ({type(item).__name__}) cannot be rewound"
    keep: Callable[[Any], Restore]
    if isinstance(item, GENERATORS):
        keep = keep_generator
    elif all(callable(getattr(item, method, None)) for method in ("state_dict", "load_state_dict")):
        keep = _keep_state_dict
    else:
        raise TypeError(f"{what}: it is no tensor or generator, and lacks `state_dict` and `load_state_dict`")
    try:
        keep(item)()
    except Exception as error:
        raise TypeError(f"{what}: {type(error).__name__}: {' '.join(str(error).split())[:200]}") from error


def _keep_state_dict(item: Any) -> Restore:
    kept = copy.deepcopy(item.state_dict())
    return lambda: item.load_state_dict(copy.deepcopy(kept))


def _keep_gradients(parameters: list[torch.Tensor], values_matter: bool) -> Restore:
    """After an update, gradients are either zero or about to be cleared. Keeping them would double their memory."""
    leaves = [parameter for parameter in parameters if parameter.is_leaf]
    had = [parameter.grad is not None for parameter in leaves]
    gradients = [parameter.grad for parameter in leaves] if values_matter else []
    copies = Copies(gradient for gradient in gradients if gradient is not None)

    def restore() -> None:
        copies.restore()
        for place, parameter in enumerate(leaves):
            if values_matter:
                parameter.grad = gradients[place]
            elif not had[place]:
                parameter.grad = None
            elif parameter.grad is not None:
                zero(parameter.grad)

    return restore


def keep_settings(optimizer: Optimizer) -> Restore:
    """The learning rate and the like, which a scheduler writes. Not the parameters, which ZeRO swaps as it updates."""
    groups = [
        (group, {key: item for key, item in group.items() if key != "params"}) for group in optimizer.param_groups
    ]
    tensors = Copies(item for _, kept in groups for item in kept.values() if isinstance(item, torch.Tensor))

    def restore() -> None:
        for group, kept in groups:
            group.update(kept)
        tensors.restore()

    return restore


def keep_scaler(scaler: Scaler) -> Restore:
    """Not through `state_dict`, which waits for the device and lacks what `unscale_` has noted."""
    if isinstance(scaler, Framework):
        return scaler.keep()
    tensors = {name: getattr(scaler, name, None) for name in ("_scale", "_growth_tracker")}
    copies = Copies(tensor for tensor in tensors.values() if tensor is not None)

    def restore() -> None:
        if scaler.is_enabled():
            copies.restore()
            vars(scaler).update(tensors)
            scaler._per_optimizer_states.clear()

    return restore
