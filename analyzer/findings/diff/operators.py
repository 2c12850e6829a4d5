"""What a comparison needs to know about an operator: whether it computes, and how it passes on an error."""

from enum import IntFlag

from analyzer.reading.model import Operator


class Trait(IntFlag):
    IDLE = 1  # makes no elements: a view or an allocation
    COPIES = 2  # the same numbers, perhaps in another dtype, memory format or device
    MOVES = 4  # picks or rearranges elements, so it adds no rounding
    COMMUTES = 8
    CANCELS = 16  # adds terms, so its result can be far smaller than the error that they carry
    REDUCES = 32
    JUMPS = 64  # the least change of an input can flip an element of the result
    EXPONENTIAL = 128  # turns the absolute error of an input into a relative one
    INVARIANT = 256  # its result ignores a shift or a scale of the input, or what a mask holds
    FOREIGN = 512  # not one of torch's own kernels
    MATRIX = 1024  # runs in TF32 where that is allowed
    POLES = 2048  # near some inputs it magnifies an error without bound


_FAMILIES = {
    Trait.COPIES: "clone to_copy contiguous lift_fresh lift_fresh_copy detach_copy alias_copy pin_memory",
    Trait.MOVES: "cat stack flip roll index index_select gather embedding repeat copy constant_pad_nd tril triu"
    " slice_backward select_backward where masked_fill",
    Trait.COMMUTES: "add mul maximum minimum eq ne logical_and logical_or bitwise_and bitwise_or dot",
    Trait.CANCELS: "add sub rsub lerp sum mean nansum cumsum mse_loss_backward softmax_backward_data"
    " log_softmax_backward_data log_softmax logsumexp index_add scatter_add",
    Trait.REDUCES: "sum mean nansum amax amin max min prod var std linalg_vector_norm norm any all",
    Trait.JUMPS: "sign sgn round floor ceil trunc frac fmod remainder floor_divide threshold threshold_backward"
    " hardtanh_backward leaky_relu_backward hardswish_backward hardsigmoid_backward prelu_kernel_backward hardshrink"
    " softshrink_backward histc unique unique2 grid_sampler_2d_backward grid_sampler_3d_backward",
    Trait.POLES: "div reciprocal rsqrt log log2 log10 log1p pow tan sin cos acos asin atan2 atanh logit addcdiv"
    " fused_adam fused_adamw fused_adagrad binary_cross_entropy binary_cross_entropy_backward",
    Trait.EXPONENTIAL: "exp exp2 expm1 softmax safe_softmax sigmoid sin cos",
    Trait.INVARIANT: "softmax safe_softmax log_softmax",
    Trait.MATRIX: "mm bmm addmm baddbmm addbmm convolution convolution_backward cudnn_rnn cudnn_rnn_backward",
}
_MEMBERS = {trait: frozenset(names.split()) for trait, names in _FAMILIES.items()}

# Outputs that hold workspace or uninitialised memory, which differs between two equal runs.
_SCRATCH_OUTPUTS = {
    "mkldnn_rnn_layer": (3,),
    "cudnn_rnn": (3, 4),
    "miopen_rnn": (3, 4),
    "cudnn_batch_norm": (3,),
    "ctc_loss": (1,),
    "embedding_bag": (1, 2, 3),
    "embedding_bag_forward_only": (1, 2, 3),
}


def traits_of(operator: Operator) -> Trait:
    family = operator.family
    traits = Trait(sum(trait for trait, members in _MEMBERS.items() if family in members))
    if operator.traits & {"view", "allocates"} and not traits & Trait.COPIES:
        traits |= Trait.IDLE
    if "attention" in family:
        traits |= Trait.EXPONENTIAL | Trait.INVARIANT | Trait.MATRIX
    if family.startswith("linalg_") and not traits & Trait.REDUCES:
        traits |= Trait.POLES
    if not operator.name.startswith(("aten.", "c10d.", "_c10d_functional.")):
        traits = Trait.FOREIGN | traits & Trait.IDLE
    return traits


def scratch_mask(operator: Operator) -> int:
    """A bit for each output that must not be compared."""
    if "attention" in operator.family and "backward" not in operator.family:
        return 0x7FFFFFFE  # padded log-sums and generator offsets, which every backend lays out its own way
    return sum(1 << slot for slot in _SCRATCH_OUTPUTS.get(operator.family, ()))
