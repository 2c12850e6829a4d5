"""All that we know about ops, for the recorder and the analyzer. `facts.py` says what each fact means.

To teach a new op, add one entry: `_op("mylib.root", "pointwise", fails=_domain(0, of="x"))`.
"""

import math
from collections import defaultdict
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from recorder.rules.facts import Cause, Facts, Fails, Growth

_NAMED: dict[str, dict[str, Any]] = defaultdict(dict)
_GLOBS: list[tuple[str, list[str], dict[str, Any]]] = []


def key_of(name: str) -> str:
    """`aten.div`, for `aten.div.out`, `aten.div_.Tensor` and `aten._foreach_div.List` too."""
    namespace, dot, rest = name.partition(".")
    return namespace + dot + rest.partition(".")[0].removeprefix("_foreach_").strip("_")


@lru_cache(maxsize=4096)
def facts_of(key: str) -> Facts:
    """Those of the op's own entry, on top of those of each glob that matches it."""
    found: dict[str, Any] = {}
    for glob, exceptions, facts in _GLOBS:
        if fnmatchcase(key, glob) and not any(fnmatchcase(key, each) for each in exceptions):
            found |= facts
    return Facts(**found | _NAMED.get(key, {}))


def _op(names: str, true: str = "", *, unless: str = "", **values: Any) -> None:
    """`names` are keys or globs, in `aten` if they have no namespace. `true` lists the facts that simply hold."""
    facts: dict[str, Any] = dict.fromkeys(true.split(), True) | values
    Facts(**facts)  # refuses a misspelt fact
    for key in (name if "." in name else f"aten.{name}" for name in names.split()):
        if "*" in key or "?" in key:
            _GLOBS.append((key, unless.split(), facts))
        else:
            _NAMED[key] |= facts


def _domain(low: float, high: float = math.inf, *, of: str = "self", has_poles: bool = False) -> tuple[Fails]:
    remedy = "clamp the operand to just " + (f"above {low}" if math.isinf(high) else f"inside ({low}, {high})")
    cause = Cause("out-of-domain", "{0} is outside the domain of {op}", remedy)
    return (Fails(of, lambda x: x < low or x > high or (has_poles and x in (low, high)), cause),)


def _log(name: str, pole: float = 0) -> tuple[Fails, Fails]:
    remedy = "clamp the operand above 0, or use a fused form: `log_softmax`, `logsigmoid`, a loss `_with_logits`"
    of_zero = Cause("log-of-zero", "log of 0", remedy, zero=name)
    return Fails(name, lambda x: x == pole, of_zero), Fails(name, lambda x: x < pole, _LOG_OF_NEGATIVE)


def _gamma_poles(of: str = "self") -> tuple[Fails, Fails]:
    at_zero = _GAMMA_POLE._replace(zero=of)
    return Fails(of, lambda x: x == 0, at_zero), Fails(of, lambda x: x < 0 and x % 1 == 0, _GAMMA_POLE)


def _meets_gamma_pole(x: float, dimensions: float) -> bool:
    return any(x - half / 2 <= 0 and (x - half / 2) % 1 == 0 for half in range(int(dimensions)))


_NEVER, _PRODUCT, _QUOTIENT = Growth.NEVER, Growth.PRODUCT, Growth.QUOTIENT
_LOG_OF_NEGATIVE = Cause("log-of-negative", "log of a negative number", "make the operand positive first, or clamp it")
_USE_PROBABILITIES = "p * log(p) needs probabilities; if `kl_div` is given log-probabilities, pass `log_target=True`"
_P_LOG_P = Fails("self other", lambda x, y: x == y < 0, _LOG_OF_NEGATIVE._replace(remedy=_USE_PROBABILITIES))
_CLAMP_BASE = "clamp the base at a small positive number, or raise its `abs()` and restore the sign"
_NO_ROOT = Cause("out-of-domain", "a negative number to a fractional power", _CLAMP_BASE)
_ROOT_OF_NEGATIVE = Fails("self exponent", lambda x, power: x < 0 and power % 1, _NO_ROOT)
_KEEP_POSITIVE = "keep the operand above 0: a count needs its `+ 1`, and a concentration a lower bound"
_GAMMA_POLE = Cause("out-of-domain", "{0} is a pole of {op}", _KEEP_POSITIVE)
_MULTIVARIATE_POLE = _GAMMA_POLE._replace(remedy="keep the operand above (p - 1) / 2")
_NO_SHAPE = Cause("out-of-domain", "{op} is not defined at ({0}, {1})", "keep the first above 0, the second at least 0")
_DIVERGES = Cause("out-of-domain", "the series of {op} diverges for an exponent of {0}", "keep the exponent above 1")
_USE_SCALED = "use the scaled form, `i0e` or `i1e`, and add the operand's magnitude to its log"
_USE_LOGS = "clamp the operand, or stay in log space (`logsumexp`, `softplus`, a sum of logs)"
_SUM = "sums no_pole keeps_sign along_dim cancels reduces"
_ADDITION = "adds keeps_non_finite no_pole cancels"
_MULTIPLIES = "multiplies no_pole underflows"

# Making, viewing, copying and moving.
_op("empty empty_like empty_strided empty_permuted new_empty new_empty_strided empty_quantized", "allocates")
_op("empty_affine_quantized empty_per_channel_affine_quantized", "allocates")
_op("full full_like new_full scalar_tensor", "fills_new")
_op("ones_like", "runs_alone", activations=0)  # the seed of `backward`
_op("zeros_like", "runs_alone")
_op("fill", "overwrites_self pointwise")
_op("zero uniform exponential cauchy log_normal geometric random", "overwrites_self")
_op("lift_fresh", "lifts duplicates", view="other")
_op("detach alias", view="alias")
_op("view reshape_alias squeeze unsqueeze", view="reshape")
_op("unsafe_view", "is_view", view="reshape")
_op("t transpose permute", view="permute")
_op("reshape expand slice select split split_with_sizes unbind flatten unflatten narrow", view="other")
_op("unsafe_split unsafe_split_with_sizes unsafe_chunk", "is_view")
_op("copy fsdp.copy", "copies overwrites_self pointwise keeps_non_finite keeps_zero underflows exact")
_op("compiled.input compiled.output", "copies pointwise keeps_non_finite keeps_zero exact duplicates")
_op("to_copy", "copies pointwise keeps_non_finite keeps_zero keeps_epsilon underflows duplicates")
_op("clone", "copies pointwise keeps_non_finite keeps_zero keeps_epsilon duplicates")
_op("to", "copies")
_op("contiguous", "copies duplicates")
_op("lift_fresh_copy detach_copy alias_copy pin_memory", "duplicates")
_op("where", "moves pointwise exact", mask="applies")
_op("masked_fill", "moves pointwise exact mends", mask="applies")
_op("index index_select gather cat stack", "moves exact keeps_zero")
_op("embedding flip roll repeat constant_pad_nd triu tril slice_backward select_backward", "moves exact")
_op("unsafe_index take masked_select index_put_impl index_copy diag_embed", "moves")
_op("scatter masked_scatter slice_scatter select_scatter", "moves")
_op("index_put", "moves no_pole mends")
_op("index_put index_put_impl index_copy scatter masked_scatter put", "scatters")
_op("index_add scatter_add", "no_pole cancels")
_op("scatter scatter_reduce index_reduce put index_put_impl *index_put_accumulate", "no_pole")
_op("index index_* gather take put scatter scatter_* embedding embedding_bag* nll_loss*_forward", "checks_indices")

# Arithmetic.
_op("add", f"{_ADDITION} sums_zeros commutes", symbol="+", mask="applies", growth=_PRODUCT, epsilon=("other", "scalar"))
_op("sub", _ADDITION, symbol="-", mask="applies", growth=_PRODUCT)
_op("rsub", _ADDITION, mask="applies")
_op("lerp", "adds no_pole cancels", growth=_PRODUCT)
_op("mul", f"{_MULTIPLIES} keeps_non_finite keeps_zero commutes", symbol="*", mask="scales", growth=_PRODUCT)
_op("addcmul", _MULTIPLIES, growth=_PRODUCT)
_op("div", "ratio keeps_zero underflows steep", symbol="/", divides=("self", "other"), mask="scales", growth=_QUOTIENT)
_op("true_divide", "ratio", divides=("self", "other"))
_op("floor_divide", "pointwise jumps", divides=("self", "other"))
_op("fmod remainder", "jumps", divides=("self", "other"))
_op("addcdiv", "steep", divides=("tensor1", "tensor2"), growth=_QUOTIENT)
_op("reciprocal", "ratio steep", divides=(None, "self"))
_op("rsqrt", "steep", divides=(None, "self"), fails=_domain(0))
_op("sqrt", "keeps_zero keeps_epsilon", fails=_domain(0))
_op("pow", "is_power keeps_zero underflows steep", symbol="**", fails=(_ROOT_OF_NEGATIVE,))
_op("square", "no_pole keeps_zero underflows")
_op("neg", "keeps_non_finite keeps_zero", growth=_NEVER)
_op("abs", "keeps_zero", growth=_NEVER)
_op("exp", "no_pole never_zero exponential", overflow_remedy=_USE_LOGS)
_op("exp2", "no_pole never_zero exponential", overflow_remedy=_USE_LOGS)
_op("expm1", "no_pole exponential", overflow_remedy=_USE_LOGS)
_op("log log2", "logarithm steep", fails=_log("self"))
_op("log10", "logarithm steep decibels", fails=_log("self"))
_op("log1p", "logarithm steep", fails=_log("self", pole=-1))
_op("xlogy", "no_pole", fails=(_P_LOG_P, *_log("other")))
_op("special_xlog1py", "no_pole", fails=_log("other", pole=-1))
_op("logit", "steep", fails=_domain(0, 1, has_poles=True))
_op("acos asin", "steep", fails=_domain(-1, 1))
_op("atanh", "steep", fails=_domain(-1, 1, has_poles=True))
_op("erfinv", fails=_domain(-1, 1, has_poles=True))
_op("acosh", fails=_domain(1))
_op("sin cos", "steep exponential")
_op("tan atan2", "steep")
_op("sinh cosh tanh_backward sigmoid_backward gelu_backward silu_backward embedding_dense_backward", "no_pole")
_op("sign sgn round floor ceil trunc frac unique unique2 grid_sampler_?d_backward", "jumps")
_op("clamp clamp_min", "mends", growth=_NEVER, epsilon=("min", "scalar"))
_op("clamp_max nan_to_num", "mends", growth=_NEVER)
_op("maximum", "commutes", mask="skips")
_op("minimum eq ne logical_and logical_or bitwise_and bitwise_or", "commutes")
_op("gt ge lt le", "compares")
_op("hypot ldexp rad2deg round normal", "no_pole")

# Special functions.
_op("lgamma", "no_pole", fails=_gamma_poles())
_op("digamma polygamma", fails=_gamma_poles())
_op("mvlgamma", "pointwise no_pole", fails=(Fails("self p", _meets_gamma_pole, _MULTIVARIATE_POLE),))
_op("igamma igammac", fails=(Fails("self other", lambda a, x: a < 0 or x < 0 or a == x == 0, _NO_SHAPE),))
_op("special_zeta", fails=(Fails("self", lambda x: x <= 1, _DIVERGES), *_gamma_poles("other")))
_op("special_ndtri logit_backward", fails=_domain(0, 1, has_poles=True))
_op("special_entr", "no_pole", fails=_domain(0))
_op("special_bessel_y? special_modified_bessel_k?", fails=_domain(0, has_poles=True))
_op("special_scaled_modified_bessel_k?", fails=_domain(0, of="x", has_poles=True))
_op("i0 special_i1 special_modified_bessel_i?", "no_pole", overflow_remedy=_USE_SCALED)
_op("special_erfcx special_*_polynomial_*", "no_pole")

# Reductions, and what chooses or reads out.
_op("sum", f"{_SUM} adds_row sums_zeros runs_alone")
_op("mean", f"{_SUM} adds_row sums_zeros runs_alone averages")
_op("nansum", _SUM)
_op("nanmean", "sums averages")
_op("cumsum", "no_pole keeps_sign along_dim cancels")
_op("prod", "no_pole along_dim underflows reduces", overflow_remedy=_USE_LOGS)
_op("cumprod", "no_pole along_dim underflows", overflow_remedy=_USE_LOGS)
_op("std var", "spread no_pole along_dim reduces")
_op("std_mean var_mean", "spread no_pole along_dim")
_op("norm linalg_vector_norm", "no_pole along_dim keeps_zero reduces")
_op("any all powsum", "reduces")
_op("max", "picks keeps_sign along_dim reduces decides", mask="skips")
_op("min", "picks keeps_sign along_dim reduces decides")
_op("amax", "picks keeps_sign along_dim reduces sums_zeros", mask="skips")
_op("amin", "picks keeps_sign along_dim reduces")
_op("aminmax", "picks")
_op("max_pool2d_with_indices", "picks", mask="skips")
_op("cummax", mask="skips")
_op("topk", "decides picks", mask="skips")
_op("kthvalue", "decides picks")
_op("median", "decides picks averages")
_op("argmax sort", "decides", mask="skips")
_op("argmin argsort mode bucketize searchsorted", "decides")
_op("multinomial poisson", "decides refuses")
_op("bernoulli", "decides refuses overwrites_self")
_op("normal", "refuses overwrites_self")
_op("binomial standard_gamma sample_dirichlet histogram histogramdd_bin_edges assert_async", "refuses")
_op("histc", "refuses jumps")
_op("histogram histogramdd_from_bin_*", kernel="histogram")
_op("local_scalar_dense", "runs_alone", gives="number")
_op("item", gives="number")
_op("is_nonzero equal allclose", gives="truth")

# Linear algebra.
_op("mm bmm", "matmul mixes_in no_pole tf32 runs_alone")
_op("addmm", "matmul mixes_in no_pole tf32 has_addend runs_alone", mask="applies")
_op("baddbmm", "matmul mixes_in no_pole tf32 has_addend", mask="applies")
_op("addbmm cudnn_rnn_backward", "tf32")
_op("dot", "sums no_pole commutes")
_op("mv addmv linear matmul cdist_forward euclidean_dist linalg_matrix_exp", "no_pole")
_op("cholesky inverse linalg_cholesky linalg_inv linalg_solve linalg_svd linalg_svdvals linalg_lstsq", "refuses")
_op("linalg_eig linalg_eigvals linalg_eigh linalg_eigvalsh linalg_pinv", "refuses")
_op(
    "addbmm addr vdot trace trilinear linalg_cross ormqr linalg_householder_product fft_?2? dist pdist_forward",
    "no_pole",
)
_op("linalg_det", "no_pole", overflow_remedy="use `torch.linalg.slogdet`, which gives the log of its magnitude")
_op("linalg_inv_ex linalg_solve_ex", kernel="pivot", solves="A")
_op("linalg_solve_triangular", kernel="triangular", solves="self")
_op("triangular_solve", kernel="triangular", solves="A")
_op("cholesky_solve", kernel="triangular", solves="input2")
_op("cholesky_solve_helper", kernel="triangular", solves="A")
_op("linalg_lu_solve", kernel="triangular", solves="LU")
_op("linalg_ldl_solve", kernel="triangular", solves="LD")
_op("linalg_slogdet", kernel="determinant")

# Layers, losses and optimizers.
_op("relu tanh", growth=_NEVER)
_op("sigmoid", "never_zero exponential", growth=_NEVER)
_op("hardtanh", "pointwise", growth=_NEVER)
_op("leaky_relu hardswish silu", "pointwise", growth=_PRODUCT)
_op("softplus", "pointwise no_pole never_zero")
_op("gelu elu elu_backward softplus_backward log_sigmoid_forward native_dropout_backward fused_sgd", "pointwise")
_op("native_dropout amp_foreach_non_finite_check_and_unscale", "pointwise no_pole")
_op("leaky_relu_backward hardtanh_backward", "pointwise jumps")
_op("threshold threshold_backward hardshrink softshrink_backward", "jumps")
_op("hardswish_backward hardsigmoid_backward prelu_kernel_backward", "jumps")
_op("convolution convolution_backward", "no_pole tf32")
_op("native_layer_norm native_group_norm fused_rms_norm *batch_norm native_batch_norm_legit*", kernel="variance")
_op("batch_norm_with_update batch_norm_no_update", kernel="variance")
_op(
    "*avg_pool?d *avg_pool?d_backward *max_pool?d*_backward upsample_* *_pad?d_backward col2im unfold_backward",
    "no_pole",
)
_op("grid_sampler_?d* native_layer_norm_backward native_group_norm_backward", "no_pole")
_op("*batch_norm_backward *attention*backward* *_rnn*_backward thnn_fused_*_cell_backward*", "no_pole")
_op("mish_backward elu_backward glu_backward hardswish_backward leaky_relu_backward", "no_pole")
_op("gelu glu hardswish leaky_relu prelu_kernel* native_dropout_backward fused_sgd", "no_pole")
_op("embedding_bag embedding_bag_forward_only embedding_bag_*backward binary_cross_entropy_with_logits", "no_pole")
_op("*grid_sampler* fractional_max_pool*", "looks_up")
_op("weight_norm_interface", kernel="weight_norm")
_op("cudnn_batch_norm mkldnn_rnn_layer", scratch=(3,))
_op("cudnn_rnn", "tf32", scratch=(3, 4))
_op("miopen_rnn", scratch=(3, 4))
_op("embedding_bag embedding_bag_forward_only", scratch=(1, 2, 3))
_op("softmax", "softmax along_dim exponential invariant never_zero")
_op("safe_softmax", "softmax along_dim exponential invariant")
_op("masked_softmax", "softmax")
_op("log_softmax", "softmax in_log_space no_pole keeps_sign along_dim cancels invariant")
_op("softmax_backward_data log_softmax_backward_data", "no_pole along_dim cancels")
_op("logsumexp", "in_log_space keeps_sign along_dim picks cancels")
_op("logcumsumexp", "in_log_space keeps_sign along_dim")
_op("logaddexp cross_entropy_loss", "in_log_space")
_op("mse_loss smooth_l1_loss huber_loss", "averages distance no_pole elementwise_loss")
_op("l1_loss", "averages distance")
_op("mse_loss_backward", "elementwise_loss no_pole cancels")
_op("smooth_l1_loss_backward huber_loss_backward soft_margin_loss soft_margin_loss_backward", "elementwise_loss")
_op("binary_cross_entropy", "elementwise_loss averages refuses steep")
_op("binary_cross_entropy_backward", "elementwise_loss steep")
_op("binary_cross_entropy_with_logits", "elementwise_loss averages")
_op("nll_loss_forward", "averages no_pole")
_op("nll_loss2d_forward multi_margin_loss* multilabel_margin_loss*", "no_pole")
_op("soft_margin_loss", "no_pole", overflow_remedy="use `F.softplus(-target * input)`, which is the same and stable")
_op("ctc_loss", kernel="ctc", scratch=(1,))
_op("fused_adam fused_adamw", "pointwise steep", kernel="adam", growth=_QUOTIENT)
_op("fused_adagrad", "pointwise steep")

# What a remedy needs to know of the op that made a zero, or that hid an inf.
_op("sin tan tanh sinh asin atan expm1 log1p max amax min amin", "keeps_zero")
_op("sin cos tan acos acosh log log2 log10", "has_roots")
_op("norm linalg_vector_norm cdist_forward euclidean_dist", "measures_length")
_op("maximum minimum fmax fmin relu threshold hardtanh nansum clamp clamp_min clamp_max", "branches")
_op("dot vdot mv", "multiplies")
_op("sigmoid", log_form="`F.logsigmoid(x)`", complement_form="`torch.sigmoid(-x)`, or `F.logsigmoid(-x)` for its log")
_op("softmax safe_softmax", log_form="`log_softmax`", complement_form="the sum of the other classes' probabilities")
_op("exp", log_form="its operand", complement_form="`-torch.expm1(x)`, with `x` in float32 and clamped below 0")
_op("tanh", complement_form="`2 * (math.log(2) - x - F.softplus(-2 * x))` is the log of `1 - tanh(x) ** 2`")
_op("prod cumprod", log_form="a sum of logs")

# Between ranks.
_NO_DATA = "*barrier *.check_for_nan *.wait_tensor *.wrap_tensor_autograd *.mesh_get_process_group"
_op("c10d.* _c10d_functional.* _dtensor.*", "collective", unless=_NO_DATA)
_op("c10d.barrier c10d.monitored_barrier symm_mem.barrier", "reads_shape")
_op("c10d.send _c10d_functional.isend", role="send")
_op("c10d.recv c10d.recv_any_source _c10d_functional.irecv", role="receive")
_op("_c10d_functional.batch_p2p_ops", role="batch")
_op("c10d.allreduce c10d.allreduce_coalesced c10d.reduce", role="reduce")  # in place, which their schemas omit
_op("c10d.broadcast _c10d_functional.broadcast", role="broadcast")
_op("*c10d*.*all*reduce* c10d.reduce *c10d*.broadcast c10d.recv* _c10d_functional.irecv", shares="whole")
_op("*c10d*.*reduce*", "combines")
_op("*c10d*.*gather*", shares="gathered")
_op("*c10d*.*scatter*", shares="scattered")
_op("_c10d_functional.wait_tensor c10d_functional.wait_tensor", "is_view", role="wait")
_op("_c10d_functional.wrap_tensor_autograd", "is_view")

# Whole families.
_op("*_like new_* sym_* is_same_size record_stream has_compatible_shallow_copy_type", "reads_shape")
_op("linalg_*", "steep", unless="*.linalg_vector_norm")
_op("nll_loss*", activations=1)  # the second result is the total weight
_op("nll_loss*_forward", "picks_targets")
_op("*attention*", "exponential invariant tf32")

# These words mean the same in any library, whose fused kernels would otherwise be taken for faults.
_op("*.*attention* *.*transformer*", "attends")
_op("*.*attention* *.*flash_attn*", scratch=tuple(range(1, 31)), unless="*backward*")  # log-sums, generator offsets
_op("*.*attention*backward* *.*flash_attn*backward*", ignores=("logsumexp", "softmax_lse", "lse"))  # padded with inf
_op("*.*attention* *.*ctc_loss* *.*rnn* *.*batch_norm*", "work_space", unless="*backward*")
_ONLY_READS = "*backward* *no_training* *no_update* *functional*"
_op("*.*batch_norm* *.*instance_norm*", "updates_statistics", unless=_ONLY_READS)
_op("*.*_norm*", activations=1)  # not 1 / std
_op("*.*loss* *.*cross_entropy* kl_div", "is_loss", unless="*backward")
_op("*.*loss*", "mixes_in")

# The arithmetic that torch does not tag as such. A trace from anyone may run these, so they stand in one list to audit.
_ARITHMETIC = """
    *_backward *_backward_data *_backward_cpu fused_adam fused_adamw fused_adagrad fused_sgd amp_*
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
    *grouped_mm int_mm fake_quantize_* segment_reduce standard_gamma_grad dirichlet_grad geqrf ormqr lu_unpack
    bincount bucketize searchsorted isin repeat_interleave rot90 block_diag diagonal_scatter *_window
    random randint_like scaled_*mm_v2
"""
_op(_ARITHMETIC, "replayable")
