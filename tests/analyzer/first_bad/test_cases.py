"""Whole programs with a known culprit line, and healthy ones. The labels are model-labelled."""

import runpy

import pytest

from tests.support.traces import CASES, analyse, shared_trace

pytestmark = pytest.mark.without_pytest_frames
CAUSES = {
    "acos_cosine_above_one": "out-of-domain",
    "adam_fp16_eps_underflow": "epsilon-rounds-to-zero",
    "autocast_attention_overflow": "overflow",
    "cast_to_fp16_overflow": "cast-overflow",
    "clean_slice_of_nan_table": "log-of-negative",
    "ctc_infeasible_alignment": "no-alignment",
    "culled_perspective_division": "where-trap",
    "dice_zero_over_zero": "zero-over-zero",
    "eigh_repeated_eigenvalues": "repeated-eigenvalues",
    "entropy_zero_times_inf": "zero-times-inf",
    "eps_rounds_to_zero_fp16": "epsilon-rounds-to-zero",
    "foreach_adam_one_bad_tensor": "epsilon-rounds-to-zero",
    "inf_in_batch": "bad-input",
    "label_is_masked_class": "intended-inf-in-loss",
    "lightning_pow_exponent_negative_base": "log-of-negative",
    "log_of_saturated_sigmoid": "log-of-zero",
    "logsumexp_all_neg_inf": "fully-masked-row",
    "mean_of_empty_selection": "empty-mean",
    "nan_in_batchnorm_buffer": "broken-buffer",
    "nan_in_loaded_parameter": "broken-parameter",
    "softmax_fully_masked_row": "fully-masked-row",
    "sqrt_at_zero_distance": "infinite-slope",
    "std_of_one_element": "too-few-elements",
    "transformer_encoder_fast_path": "fully-masked-row",
    "where_hides_log_of_zero": "where-trap",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, tmp_path_factory):
    finding = analyse(shared_trace(path, tmp_path_factory))

    expect = runpy.run_path(str(path))["EXPECT"]
    assert (finding.verdict, finding.gaps) == (expect["verdict"], ())
    if finding.verdict == "bad":
        op = finding.culprit.op
        assert "# culprit" in path.read_text().splitlines()[op.location.line - 1]
        assert op.step == expect["step"]
        assert op.phase in expect["phase"] if isinstance(expect["phase"], list) else op.phase == expect["phase"]
        assert finding.culprit.cause == CAUSES.get(path.stem, finding.culprit.cause)
        assert finding.path[0].id == op.id
