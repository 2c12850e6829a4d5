"""Run by test_triton.py with TRITON_INTERPRET=1, which has to be set before Triton is imported."""

import pytest
import torch

from recorder import stats
from recorder.stats import cuda, patterns, triton_launch
from tests.recorder.stats import examples
from tests.recorder.stats.reference import assert_right


def every_dtype_and_layout_matches_the_reference():
    row = stats.new_buffer(1, "cpu")
    for tensor in examples.for_devices("cpu"):
        if tensor.numel():
            triton_launch.write_dense(tensor, row[0])
            assert_right(stats.read_back(row, 1)[0], tensor)


def a_right_kernel_is_kept():
    kernel, row = cuda.CheckedKernel(), stats.new_buffer(1, "cpu")
    for tensor in (torch.eye(5)[:, 1:], torch.eye(5).bfloat16(), torch.eye(5).double(), torch.eye(5).bool()):
        assert kernel.write(tensor, row[0])
        assert_right(stats.read_back(row, 1)[0], tensor)


def a_wrong_kernel_is_dropped_with_one_warning():
    patterns.tables_on(torch.device("cpu")).signs.neg_()  # only the Triton kernel reads this table
    kernel, row = cuda.CheckedKernel(), stats.new_buffer(1, "cpu")
    with pytest.warns(RuntimeWarning, match="differs from plain torch in projection0") as caught:
        assert [kernel.write(torch.ones(3), row[0]) for _ in range(2)] == [False, False]
    assert sum("Triton" in str(warning.message) for warning in caught) == 1


if __name__ == "__main__":
    every_dtype_and_layout_matches_the_reference()
    a_right_kernel_is_kept()
    a_wrong_kernel_is_dropped_with_one_warning()
