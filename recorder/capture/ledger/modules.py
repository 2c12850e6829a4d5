"""Names modules, parameters and buffers. Modules are found in the running frames, so the model gets no hooks."""

import weakref
from collections.abc import Iterator
from functools import partial
from itertools import chain, count
from types import FrameType

import torch
from torch.nn import Module

from recorder.capture.ledger.values import Values
from recorder.internals.private import Unobserved
from recorder.stacks.modules import is_built, named_parts, named_tensors, running_modules
from recorder.stacks.sites import Site, module_in
from recorder.stacks.variables import attributes_of_callers, user_scopes, user_variables
from recorder.tracefile.schema import NO_TEXT, Role, ValueFlag
from recorder.tracefile.strings import Strings


class Modules:
    """The first model's parts go by their own paths; any other's start with the variable that holds it."""

    def __init__(self, strings: Strings, values: Values) -> None:
        self._strings = strings
        self._values = values
        self._name_ids: dict[int, int] = {}  # by `id(module)`
        self._watchers: dict[int, weakref.ref[Module]] = {}
        self._roots: list[tuple[weakref.ref[Module], str, str]] = []  # with the label, and the prefix of its parts
        self._given: list[tuple[weakref.ref[Module], str]] = []  # names from the user, which win
        self._throwaways: dict[tuple[int, type], int] = {}

    def name_in(self, frame: FrameType, site: Site) -> int:
        """The name of the module whose method is running in `frame`."""
        module = module_in(frame)
        if (name_id := self._name_ids.get(id(module))) is not None:
            return name_id
        return self._discover(module, site.stack_id) if isinstance(module, Module) and is_built(module) else NO_TEXT

    def meet(self, module: Module) -> None:
        """Names a model that is about to run unrecorded, while the frames that know its name are there."""
        if id(module) not in self._name_ids and _has_contents(module):
            self._discover(module, NO_TEXT)

    def _discover(self, module: Module, stack_id: int) -> int:
        """Names a new module, with all the others of its model."""
        if (stack_id, type(module)) in self._throwaways and not _has_contents(module):
            return self._throwaways[stack_id, type(module)]
        running = running_modules()
        variables = [(name, item) for name, item in user_variables() if issubclass(type(item), Module)]
        held = [(name, item) for name, item in attributes_of_callers() if issubclass(type(item), Module)]
        known = [root for root, _, _ in self._live_roots()]
        visible = {id(each): each for each in chain(known, running, (item for _, item in variables), [module])}
        parts = {key: {id(part) for part in _parts(each)} for key, each in visible.items()}
        root = max((each for key, each in visible.items() if id(module) in parts[key]), key=lambda m: len(parts[id(m)]))
        has_twin = any(_are_twins(root, each) for each in chain(visible.values(), (each for _, each in held)))
        label = _label(root, [*_outermost_first(), *held, *variables] if has_twin else variables)
        if root is module and not _has_contents(module):  # such as `nn.Softmax()(x)`, made anew for each call
            name_id = self._throwaways[stack_id, type(module)] = self._strings.id_of(label)
            return name_id
        others = [each for key, each in visible.items() if key not in parts[id(root)] and _has_contents(each)]
        is_main = len(parts[id(root)]) > 1 or not others
        self._add_root(root, label, may_go_unprefixed=is_main and (not has_twin or _is_being_trained(root)))
        for entry in self._given_names():
            self._name_parts(*entry)
        return self._name_ids[id(module)]

    def give_name(self, module: Module, name: str) -> None:
        self._given = [*(entry for entry in self._given if entry[0]() is not None), (weakref.ref(module), name)]
        self._name_parts(module, name, f"{name}.")

    def tensors(self) -> Iterator[tuple[Role, str, torch.Tensor]]:
        """Every known parameter and buffer, once."""
        seen: set[int] = set()
        for root, _, prefix in self._given_names() + self._live_roots():
            for role, name, tensor in named_tensors(root, prefix):
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield role, name, tensor

    def roots(self) -> list[Module]:
        return [root for root, _, _ in self._given_names() + self._live_roots()]

    def _given_names(self) -> list[tuple[Module, str, str]]:
        return [(module, name, f"{name}.") for reference, name in self._given if (module := reference()) is not None]

    def _live_roots(self) -> list[tuple[Module, str, str]]:
        return [(root, label, prefix) for reference, label, prefix in self._roots if (root := reference()) is not None]

    def _add_root(self, root: Module, label: str, *, may_go_unprefixed: bool) -> None:
        roots = self._live_roots()
        if again := [entry for entry in roots if entry[0] is root]:  # it has gained a part
            self._name_parts(*again[0])
            return
        inside = {id(part) for part in _parts(root)}
        outer = [entry for entry in roots if id(entry[0]) not in inside]
        taken = {label for _, label, _ in outer}
        label = next(name for name in chain([label], (f"{label}#{n}" for n in count(2))) if name not in taken)
        prefix = "" if may_go_unprefixed and not outer else f"{label}."
        self._roots = [(weakref.ref(entry[0]), entry[1], entry[2]) for entry in [*outer, (root, label, prefix)]]
        self._name_parts(root, label, prefix)

    def _name_parts(self, root: Module, label: str, prefix: str) -> None:
        for path, part in named_parts(root):
            key = id(part)
            self._name_ids[key] = self._strings.id_of(prefix + path if path else label)
            self._watchers[key] = weakref.ref(part, partial(self._name_ids.pop, key))
        self._watchers = {key: watcher for key, watcher in self._watchers.items() if key in self._name_ids}
        with Unobserved():
            for role, name, tensor in named_tensors(root, prefix):
                flags = ValueFlag.PARAMETER if role is Role.PARAMETER else 0
                self._values.give_name(tensor, self._strings.id_of(name), flags)


def _label(root: Module, variables: list[tuple[str, Module]]) -> str:
    """The user's variable, unless a part has that name too, as `model.model` does; otherwise the user's class."""
    model = _inside_wrappers(root)
    names = (name for name, item in variables if item is root and name != "self" and name not in model._modules)
    return next(names, type(model).__name__)


def _inside_wrappers(root: Module) -> Module:
    return [part for path, part in named_parts(root) if not path][-1]


def _are_twins(root: Module, other: Module) -> bool:
    """As a policy and its reference are, or a model and its moving average."""
    if other is root or not (_has_contents(root) and is_built(other)):
        return False
    kinds = [type(_inside_wrappers(each)) for each in (root, other)]
    if kinds[0] is not kinds[1] or any(part is other for part in _parts(root)):
        return False
    is_torchs = kinds[0].__module__.startswith("torch.nn.")  # two `Sequential`s need have nothing in common
    return not is_torchs or _outline(root) == _outline(other)


def _outline(module: Module) -> list[tuple[str, int]]:
    with Unobserved():
        return [(name, tensor.numel()) for _, name, tensor in named_tensors(module, "")]


def _is_being_trained(root: Module) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for _, _, tensor in named_tensors(root, ""))


def _outermost_first() -> list[tuple[str, Module]]:
    """Both twins have one name in a function that takes either."""
    return [(name, item) for scope in user_scopes()[::-1] for name, item in scope if issubclass(type(item), Module)]


def _parts(module: Module) -> Iterator[Module]:
    return module.modules() if is_built(module) else iter([module])


def _has_contents(module: Module) -> bool:
    return is_built(module) and bool(module._parameters or module._buffers or module._modules)
