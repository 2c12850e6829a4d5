"""A user's tests, for a pytest process to run. Many fail on purpose."""

import math
import unittest

import numpy as np
import pytest
import torch

import recorder

ZEROS = torch.zeros(2)
LOADED = [ZEROS / ZEROS]


class Share(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(2))

    def forward(self, x):
        return self.gain * x / x.sum()


@pytest.fixture
def model():
    return Share()


@pytest.fixture
def broken_model(model):
    with torch.no_grad():
        model.gain.sub_(2).sqrt_()
    return model


@pytest.fixture
def drawn(model):
    return torch.multinomial(model(ZEROS), 1)


@pytest.mark.parametrize("name", ["a/b", "a b", "../$(é) <&>" + "x" * 300])
def test_odd_ids(model, name):
    assert model(ZEROS).isfinite().all()


def test_close(model):
    torch.testing.assert_close(model(ZEROS), ZEROS)


def test_item(model):
    total = model(ZEROS).sum().item()
    assert total == pytest.approx(1)


def test_assert_over_several_lines():
    # fmt: off
    assert (
        torch.allclose(ZEROS / ZEROS, ZEROS)
    ), "not close"
    # fmt: on


def test_fixture_raises(drawn):
    pass


def test_subtests(model, subtests):
    for shift in (0, 1):
        with subtests.test(shift=shift):
            assert model(ZEROS + shift).isfinite().all()


class TestCase(unittest.TestCase):
    def test_unittest(self):
        total = Share()(ZEROS).sum().item()
        self.assertAlmostEqual(total, 1)


def test_fixture_breaks_the_model(broken_model):
    assert broken_model(ZEROS + 1).isfinite().all()


def test_real_nan_after_a_deliberate_one(model):
    assert model(ZEROS).isnan().all()
    assert not (ZEROS - 1).sqrt().isnan().any()


def test_nan_from_collection():
    assert LOADED[0].isfinite().all()


def test_training(model):
    model(ZEROS).sum().backward()
    pytest.fail("too inaccurate")


def test_nan_on_both_sides(model):
    torch.testing.assert_close(model(ZEROS), model(ZEROS))


def test_masks_compared_by_numpy():
    np.testing.assert_allclose(torch.tensor([0.0, 1.0]).log().numpy(), [-math.inf, 3])


def test_wrong_shape(model):
    out = model(ZEROS)
    assert out.shape == (3,)


def test_wrong_name(model):
    assert model(ZEROS).isnan().all()
    assert type(model).__name__ == "Other"


def test_shape_error():
    ZEROS.log() @ torch.ones(3)


def test_same_mask_on_both_sides():
    torch.testing.assert_close(torch.tensor([0.0, 1.0]).log(), torch.tensor([0.0, 2.0]).log())


def test_no_torch():
    assert math.isfinite(math.inf)


@pytest.mark.no_nananalyze
def test_unrecorded(model):
    assert model(ZEROS).isfinite().all()


@pytest.mark.parametrize("fails", [False, True])
def test_own_recorder(model, capsys, fails):
    recorder.record(lambda: model(ZEROS).sum().backward(), f"own-{fails}.h5")
    assert "went bad" in capsys.readouterr().err
    assert not fails


def test_deliberate_nan(model, capsys, recwarn):
    model(ZEROS).sum().backward()
    assert (1 / ZEROS).isinf().all()
    assert (capsys.readouterr(), recwarn.list) == (("", ""), [])


def test_skip(model):
    model(ZEROS).sum().backward()
    pytest.skip("not today")


@pytest.mark.xfail(strict=True)
def test_xfail(model):
    assert model(ZEROS).isfinite().all()
