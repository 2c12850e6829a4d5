"""Decides what a trace may run. A trace can come from anyone, so whatever is not listed here is refused."""

import re
from fnmatch import fnmatchcase
from typing import Any

import torch

from analyzer.findings.replay.recipe import ITEM_SIZES, CannotReplay
from analyzer.reading.model import Op, TensorArgument, TorchArgument

_TAGS = ("pointwise", "reduction")
# Families of arithmetic that torch does not tag, without their leading and trailing underscores.
_FAMILIES = """
    *_backward *_backward_data *_backward_cpu foreach_* fused_adam fused_adamw fused_adagrad fused_sgd amp_*
    mm bmm mv dot vdot addmm addmv addbmm baddbmm addr matmul linear bilinear trilinear scaled_mm addmm_activation
    convolution conv?d conv_transpose?d im2col col2im *pool?d *pool?d_with_indices upsample_* grid_sampler_?d
    affine_grid_generator *_pad?d constant_pad_nd pixel_shuffle pixel_unshuffle
    *softmax *norm *_norm_legit *_norm_legit_* batch_norm_* weight_norm_interface renorm
    *_loss *_loss_forward nll_loss2d_forward *cross_entropy* kl_div
    scaled_dot_product_* native_multi_head_attention transformer_encoder_layer_fwd transform_bias_rescale_qkv
    mkldnn_rnn_layer thnn_fused_*_cell embedding embedding_bag embedding_bag_forward_only embedding_renorm
    sum nansum mean prod std var std_mean var_mean max min amax amin aminmax argmax argmin all any logsumexp
    cumsum cumprod cummax cummin logcumsumexp median nanmedian mode kthvalue topk sort trace histc count_nonzero
    dist cdist_forward pdist_forward euclidean_dist linalg_* cholesky* triangular_solve fft_* special_*
    to_copy copy clone cat stack flip roll repeat tril triu diag_embed where masked_* nonzero
    index index_select index_add index_copy index_fill index_put index_put_impl index_reduce
    gather take put scatter scatter_add scatter_reduce select_scatter slice_scatter
    fill zero full full_like zeros zeros_like ones ones_like new_full new_zeros new_ones scalar_tensor eye
    arange linspace logspace rand rand_like randn randn_like randint randperm normal uniform bernoulli multinomial
    exponential log_normal cauchy geometric poisson standard_gamma sample_dirichlet dropout native_dropout
    gelu glu elu celu silu mish softplus softshrink hard* leaky_relu prelu_kernel rrelu_with_noise threshold
    log_sigmoid_forward floor_divide polar complex abs eq ne lt le gt ge copysign heaviside add_relu
    cudnn_convolution* cudnn_grid_sampler cudnn_rnn slow_conv* conv_depthwise?d *_attention_forward fused_dropout
    grouped_mm int_mm fake_quantize_* segment_reduce standard_gamma_grad dirichlet_grad geqrf ormqr lu_unpack
    bincount bucketize searchsorted isin repeat_interleave rot90 block_diag diagonal_scatter *_window
    random randint_like
""".split()
_TYPES = {"Tensor", "int", "SymInt", "float", "bool", "complex", "number", "Device", "Generator", "str"}
# Text only ever chooses a variant of the arithmetic. No operator that takes a path or a message passes this.
_TEXT_ARGUMENTS = {"approximate", "rounding_mode", "reduce", "UPLO", "mode", "driver", "padding", "ord", "norm"}
_CONSTANTS = {
    "dtype": set(ITEM_SIZES),
    "layout": {"strided"},
    "memory_format": {"contiguous_format", "preserve_format", "channels_last", "channels_last_3d"},
}


def find_operator(name: str) -> Any:
    match = re.fullmatch(r"aten\.(\w+)\.(\w+)", name, re.ASCII)
    if not match:
        raise CannotReplay(f"only torch's own `aten` operators are run, and `{name}` is not one")
    base, overload = match[1], "" if match[2] == "default" else match[2]
    # The registry is asked first, so that a name from the trace never reaches `getattr` unless it is an operator.
    if not any(schema.overload_name == overload for schema in torch._C._jit_get_schemas_for_operator(f"aten::{base}")):
        raise CannotReplay(f"torch {torch.__version__} has no operator `{name}`")
    operator = getattr(getattr(torch.ops.aten, base), match[2])
    if not (_is_arithmetic(operator, base.strip("_")) and all(map(_is_plain, operator._schema.arguments))):
        raise CannotReplay(f"`{name}` is not among the arithmetic operators that replay may run")
    return operator


def _is_arithmetic(operator: Any, family: str) -> bool:
    listed = any(tag.name in _TAGS for tag in operator.tags) or any(fnmatchcase(family, glob) for glob in _FAMILIES)
    return listed and torch._C._dispatch_has_kernel(operator.name())


def _is_plain(parameter: Any) -> bool:
    types = set(re.findall(r"\w+", str(parameter.type))) - {"Optional", "List"}
    return types <= _TYPES and ("str" not in types or parameter.name in _TEXT_ARGUMENTS)


def checked_arguments(operator: Any, op: Op) -> tuple[list[Any], dict[str, Any]]:
    """The op's arguments, by position and by keyword. Every name is the schema's, and every value is plain."""
    parameters = operator._schema.arguments
    if extra := set(op.arguments) - {parameter.name for parameter in parameters}:
        raise CannotReplay(f"`{op.name}` has no argument `{min(extra)}` in torch {torch.__version__}")
    positional, keywords = [], {}
    for parameter in parameters:
        if "Generator" in str(parameter.type):
            argument = None  # its state is restored into the default generator
        elif parameter.name in op.arguments:
            argument = _checked(op.arguments[parameter.name], parameter.name, len(op.inputs))
        elif parameter.has_default_value():
            argument = parameter.default_value
        else:
            raise CannotReplay(f"the trace lacks the argument `{parameter.name}` of `{op.name}`")
        if not parameter.kwarg_only:
            positional.append(argument)
        elif argument is not None or not parameter.has_default_value():
            keywords[parameter.name] = argument
    return positional, keywords


def _checked(argument: Any, name: str, inputs: int) -> Any:
    if isinstance(argument, list):
        return [_checked(item, name, inputs) for item in argument]
    if isinstance(argument, TensorArgument):
        plain = type(argument.position) is int and 0 <= argument.position < inputs
    elif isinstance(argument, TorchArgument):
        argument = TorchArgument(argument.kind, str(argument.name).removeprefix("torch."))
        plain = argument.kind == "device" or argument.name in _CONSTANTS.get(argument.kind, ())
    elif isinstance(argument, str):
        plain = name in _TEXT_ARGUMENTS and re.fullmatch(r"[a-zA-Z]{1,20}", argument) is not None
    else:
        plain = argument is None or isinstance(argument, int | float | complex)
    if not plain:
        raise CannotReplay(f"the argument `{name}` is not a tensor, a number or a plain option")
    return argument
