"""What the recorder needs to know about an operator, worked out once from its schema and the op table."""

from typing import Any

import torch

from recorder.internals.methods import method_of
from recorder.rules import ops
from recorder.rules.facts import Growth as Growth
from recorder.tracefile.schema import OperandFlag
from recorder.tracefile.strings import Strings, to_json

_TENSOR_TYPES = ("Tensor", "Optional[Tensor]")
_RUNNING_STATISTICS = ("running_mean", "running_var")


class Operator:
    def __init__(self, func: Any, strings: Strings) -> None:
        """A name as `func` stands for work that passes no dispatcher. It writes only its argument `mutated`."""
        self.func = func
        schema = func._schema if isinstance(func, torch._ops.OpOverload) else None
        self.name = str(func) if schema or isinstance(func, str) else f"higher_order.{func.name()}"
        namespace, base = self.name.split(".")[:2]
        self.is_foreach = base.startswith(("_foreach_", "_fused_", "_amp_foreach_"))
        self.key = key = ops.key_of(self.name)
        self.family = key.partition(".")[2]
        self.facts = facts = ops.facts_of(key)
        self.arguments: list[Any] = list(schema.arguments) if schema else []
        tags = func.tags if schema else ()
        declared_writes = {a.name for a in self.arguments if a.alias_info is not None and a.alias_info.is_write}
        declared_writes |= {"mutated"} if isinstance(func, str) else set()
        self.reshapes_in_place = reshapes_in_place = torch.Tag.inplace_view in tags

        self.is_custom = schema is not None and namespace not in ("aten", "prims") and not facts.collective
        self.is_ignored = namespace in ("profiler", "prim") or key == "aten.record_stream"  # which writes nothing
        self.is_collective = facts.collective
        self.is_diverted = self.is_collective or self.name == "fsdp.all_gather_copy_in.default"  # to `Collectives`
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.allocates = facts.allocates
        # A composite such as `reshape` or `to`, which arrives whole under inference mode, may copy instead.
        may_copy = schema is not None and _has_kernel(func, "CompositeImplicitAutograd")
        is_view = schema is not None and func.is_view and not may_copy
        self.is_view = is_view or reshapes_in_place or facts.is_view
        self.keeps_elements = facts.view is not None
        self.reorders = facts.view == "permute"
        self.moves = facts.moves
        elementwise_list = base.startswith("_foreach_") and not facts.reduces
        self.is_pointwise = torch.Tag.pointwise in tags or elementwise_list or facts.pointwise
        self.growth = Growth.NEVER if facts.moves or facts.overwrites_self or isinstance(func, str) else facts.growth
        self.written_names = set() if reshapes_in_place else declared_writes
        self.updates_statistics = facts.updates_statistics
        self.only_reads_out = key in ("aten.local_scalar_dense", "aten.detach")
        self.updates_scale = key == "aten.amp_update_scale"
        self.is_clone = key == "aten.clone"
        self.hands_over = facts.gives is not None
        self.lifts = facts.lifts
        self.adopts_storage = self.name.startswith("aten.set_.source_Storage")
        # A device's summaries are launched before it: it may write what its schema omits, or assert.
        self.needs_launch = self.is_custom or self.is_diverted or facts.refuses or facts.checks_indices
        # The C twin of `Observer.handle` leaves every other to the Python code.
        is_special = self.is_ignored or self.is_diverted or self.is_random or self.updates_scale
        is_special = is_special or self.lifts or self.adopts_storage or facts.refuses
        self.is_ordinary = namespace == "aten" and not is_special

        # The handler runs with the higher dispatch keys off. That matters only to kernels that call other ops.
        self.restores_versions = self.is_foreach and bool(declared_writes)
        simple = self.is_view or self.is_pointwise or self.allocates or facts.runs_alone
        self.runs_bare = schema is None or (namespace == "aten" and simple and not (self.restores_versions or may_copy))
        self.call = func._op if namespace in ("aten", "profiler") else func
        takes_numbers = namespace == "aten" and torch._C._should_allow_numbers_as_tensors(base)
        tensor_places = [place for place, each in enumerate(self.arguments) if str(each.type) in _TENSOR_TYPES]
        self.refuses_numbers_at = [] if takes_numbers or namespace == "prims" else tensor_places
        self.method = method_of(self.name)
        self.inner_autocasts = [
            key
            for key in ("AutocastCPU", "AutocastCUDA")
            if schema and _has_kernel(func) and not _has_kernel(func, key)
        ]
        self.string_id = strings.id_of(to_json({"name": self.name, "traits": self._traits()}))
        self.forms: dict[Any, Any] = {}

    def _traits(self) -> list[str]:
        traits = {
            "view": self.is_view,
            "pointwise": self.is_pointwise,
            "random": self.is_random,
            "allocates": self.allocates,
            "writes": bool(self.written_names),
            "moves": self.moves,
            "collective": self.is_collective,
        }
        return [trait for trait, present in traits.items() if present]

    def access(self, name: str, given: dict[str, Any]) -> OperandFlag:
        """What the op does with the tensors of the argument `name`, in a call with these arguments."""
        if name in self.written_names:
            is_out = any(argument.name == name and argument.is_out for argument in self.arguments)
            overwritten = is_out or (name == "self" and self.facts.overwrites_self)
            return OperandFlag.WRITTEN if overwritten else OperandFlag.READ | OperandFlag.WRITTEN
        if self.updates_statistics and name in _RUNNING_STATISTICS:  # a write that the schema omits
            training = given.get("training", given.get("use_input_stats", True))
            return OperandFlag.READ | OperandFlag.WRITTEN if training else OperandFlag.READ
        if name == "all_gather_output" and self.key == "fsdp.all_gather_copy_in":  # whose schema omits it
            return OperandFlag.WRITTEN
        if self.is_view or self.facts.reads_shape or name in self.facts.ignores:
            return OperandFlag(0)
        return OperandFlag.READ


def _has_kernel(func: Any, key: str | None = None) -> bool:
    name = func.name()
    if not torch._C._dispatch_has_kernel(name):
        return False
    return key is None or torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
