"""What the rules of harm need to know about ops, by family: `div` stands for `div_` and `_foreach_div` too."""


def _families(text: str) -> frozenset[str]:
    return frozenset(text.split())


COPIES = _families("clone copy to_copy to contiguous")
FILLS_NEW = _families("full full_like new_full scalar_tensor")
DIVISIONS = _families("div true_divide reciprocal")
LOGARITHMS = _families("log log2 log10 log1p")
SPREADS = _families("std var std_mean var_mean")
SUMS = _families("sum nansum mean nanmean dot")
ORDERINGS = _families("gt ge lt le")
# Their results answer with a Python number or truth value.
ITEMS = _families("local_scalar_dense item")
TRUTHS = _families("is_nonzero equal allclose")
# Among ops with an integer or sampled result, those that choose for the program; a pooling's indices do not.
DECISIONS = _families(
    "argmax argmin argsort max min topk sort kthvalue mode median multinomial bernoulli poisson bucketize searchsorted"
)
# Any other built-in op raises over shapes, dtypes or indices, whatever numbers it is given.
REFUSES_NUMBERS = _families(
    "multinomial bernoulli poisson normal binomial standard_gamma sample_dirichlet binary_cross_entropy histc histogram"
    " histogramdd_bin_edges assert_async cholesky inverse linalg_cholesky linalg_inv linalg_solve linalg_svd"
    " linalg_svdvals linalg_eig linalg_eigvals linalg_eigh linalg_eigvalsh linalg_lstsq linalg_pinv"
)


def is_loss(family: str) -> bool:
    return not family.endswith("backward") and ("loss" in family or "cross_entropy" in family or family == "kl_div")
