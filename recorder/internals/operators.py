"""What the recorder needs to know about an operator, worked out once from its schema."""

import re
from enum import Enum, auto
from typing import Any

import torch

from recorder.internals.methods import method_of
from recorder.rules import ops
from recorder.tracefile.schema import OperandFlag
from recorder.tracefile.strings import Strings, to_json


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ALLOCATES = _names(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided empty_quantized"
    " empty_affine_quantized empty_per_channel_affine_quantized"
)
_READS_ONLY_SHAPE = re.compile(
    r".*_like|new_.*|sym_.*|is_same_size|record_stream|has_compatible_shallow_copy_type|(monitored_)?barrier"
)
_OVERWRITES_SELF = _names("copy fill zero normal uniform bernoulli exponential cauchy log_normal geometric random")
_UNDECLARED_VIEWS = _names(
    "unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk wait_tensor wrap_tensor_autograd"
)
_COLLECTIVE_NAMESPACES = _names("c10d _c10d_functional _dtensor")
_MOVES_NO_DATA = _names(
    "barrier monitored_barrier check_for_nan wait_tensor wrap_tensor_autograd mesh_get_process_group"
)
_KEEPS_ORDER = _names(
    "view unsafe_view reshape reshape_alias detach alias squeeze unsqueeze expand slice select split"
    " split_with_sizes unbind flatten unflatten narrow lift_fresh"
)
_PERMUTES = _names("t transpose permute")
_MOVES = _names(
    "where masked_fill index unsafe_index index_select gather take masked_select embedding cat stack flip roll repeat"
    " constant_pad_nd triu tril index_put index_put_impl index_copy scatter masked_scatter slice_scatter select_scatter"
    " slice_backward select_backward diag_embed"
)
_ALSO_POINTWISE = _names(
    "to_copy copy clone masked_fill where fill native_dropout native_dropout_backward gelu softplus softplus_backward"
    " leaky_relu leaky_relu_backward elu elu_backward hardswish hardtanh hardtanh_backward log_sigmoid_forward"
    " floor_divide amp_foreach_non_finite_check_and_unscale fused_adam fused_adamw fused_sgd fused_adagrad"
)
_FOREACH_REDUCTIONS = _names("norm max powsum")
_TENSOR_TYPES = ("Tensor", "Optional[Tensor]")
_RUNNING_STATISTICS = ("running_mean", "running_var")
_UPDATES_RUNNING_STATISTICS = re.compile(r"(?!.*(backward|no_training|no_update|functional)).*(batch|instance)_norm.*")
_CALLS_NO_OTHER_OP = _names("mm addmm bmm sum mean local_scalar_dense ones_like zeros_like")


class Growth(Enum):
    """How an in-place op can turn finite operands into inf or nan."""

    NEVER = auto()
    PRODUCT = auto()  # only through huge operands
    QUOTIENT = auto()  # or through a tiny last operand
    ANY = auto()


_GROWTH = {
    **dict.fromkeys(_OVERWRITES_SELF | _MOVES, Growth.NEVER),
    **dict.fromkeys(_names("relu clamp clamp_min clamp_max neg abs tanh sigmoid hardtanh nan_to_num"), Growth.NEVER),
    **dict.fromkeys(_names("add sub mul lerp addcmul silu leaky_relu hardswish"), Growth.PRODUCT),
    **dict.fromkeys(_names("div addcdiv"), Growth.QUOTIENT),
}


class Operator:
    def __init__(self, func: Any, strings: Strings) -> None:
        self.func = func
        schema = func._schema if isinstance(func, torch._ops.OpOverload) else None
        self.name = str(func) if schema else f"higher_order.{func.name()}"
        namespace, base = self.name.split(".")[:2]
        self.is_foreach = base.startswith(("_foreach_", "_fused_", "_amp_foreach_"))
        self.family = family = base.removeprefix("_foreach_").strip("_")
        self.arguments: list[Any] = list(schema.arguments) if schema else []
        tags = func.tags if schema else ()
        declared_writes = {a.name for a in self.arguments if a.alias_info is not None and a.alias_info.is_write}
        self.reshapes_in_place = reshapes_in_place = torch.Tag.inplace_view in tags

        self.is_ignored = namespace in ("profiler", "prim")
        self.is_collective = namespace in _COLLECTIVE_NAMESPACES and family not in _MOVES_NO_DATA
        self.is_diverted = self.is_collective or self.name == "fsdp.all_gather_copy_in.default"  # to `Collectives`
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.allocates = namespace == "aten" and family in _ALLOCATES
        # A composite such as `reshape` or `to`, which arrives whole under inference mode, may copy instead.
        may_copy = schema is not None and _has_kernel(func, "CompositeImplicitAutograd")
        is_view = schema is not None and func.is_view and not may_copy
        self.is_view = is_view or reshapes_in_place or family in _UNDECLARED_VIEWS
        self.keeps_elements = family in _KEEPS_ORDER or family in _PERMUTES
        self.reorders = family in _PERMUTES
        self.moves = namespace == "aten" and family in _MOVES
        elementwise_list = base.startswith("_foreach_") and family not in _FOREACH_REDUCTIONS
        self.is_pointwise = torch.Tag.pointwise in tags or elementwise_list or family in _ALSO_POINTWISE
        self.growth = _GROWTH.get(family, Growth.ANY)
        self.written_names = set() if reshapes_in_place else declared_writes
        self.updates_statistics = bool(_UPDATES_RUNNING_STATISTICS.fullmatch(family))
        self.only_reads_out = family in ("local_scalar_dense", "detach")
        self.updates_scale = family == "amp_update_scale"
        self.is_clone = family == "clone"
        self.hands_over = namespace == "aten" and family in ops.ITEMS | ops.TRUTHS
        self.lifts = family == "lift_fresh"
        self.adopts_storage = self.name.startswith("aten.set_.source_Storage")
        # The C twin of `Observer.handle` leaves every other to the Python code.
        is_special = self.is_ignored or self.is_diverted or self.is_random or self.updates_scale
        is_special = is_special or self.lifts or self.adopts_storage
        self.is_ordinary = namespace == "aten" and not is_special

        # The handler runs with the higher dispatch keys off. That matters only to kernels that call other ops.
        self.restores_versions = self.is_foreach and bool(declared_writes)
        simple = self.is_view or self.is_pointwise or self.allocates or family in _CALLS_NO_OTHER_OP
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
            overwritten = is_out or (name == "self" and self.family in _OVERWRITES_SELF)
            return OperandFlag.WRITTEN if overwritten else OperandFlag.READ | OperandFlag.WRITTEN
        if self.updates_statistics and name in _RUNNING_STATISTICS:  # a write that the schema omits
            training = given.get("training", given.get("use_input_stats", True))
            return OperandFlag.READ | OperandFlag.WRITTEN if training else OperandFlag.READ
        if name == "all_gather_output" and self.family == "all_gather_copy_in":  # FSDP's, whose schema omits it
            return OperandFlag.WRITTEN
        if self.is_view or _READS_ONLY_SHAPE.fullmatch(self.family):
            return OperandFlag(0)
        return OperandFlag.READ


def _has_kernel(func: Any, key: str | None = None) -> bool:
    name = func.name()
    if not torch._C._dispatch_has_kernel(name):
        return False
    return key is None or torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
