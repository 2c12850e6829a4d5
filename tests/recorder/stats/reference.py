"""docs/summaries.md in NumPy, one element at a time and sharing no code with the backends."""

import numpy as np
import pytest
import torch

from recorder.tracefile.schema import PROJECTIONS, SAMPLES, SUMMARY, sample_positions

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64]
DTYPES = [*FLOATS, *INTEGERS, torch.bool]
COMPLEX = [torch.complex64, torch.complex128, torch.complex32]
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fold(words):
    return words ^ (words >> 32)


def mix(numbers):
    return fold(fold((numbers + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)) * np.uint64(0xD6E8FEB86659FD93))


def fingerprint(words):
    positions = np.arange(len(words), dtype=np.uint64)
    keys = mix(positions % 1024 + 2**32) % 2**32 | 1
    terms = fold(words.astype(np.uint64)) * keys * (mix(positions // 1024) | 1)
    return (int(terms.sum()) + int(mix(~np.array([len(words)], np.uint64))[0])) % 2**64


def signs(numel, k):
    positions = np.arange(numel, dtype=np.uint64)
    place, choice = positions % 1024, mix(positions // 1024) >> (32 + 8 * k)
    entry = (choice % 32 * 4 + k) * 8 + place // 16 * 8 + place % 8
    negative = (mix(entry + 2**32) >> 63) ^ (choice >> 7 & 1) ^ (k & place // 8 & 1)
    return 1.0 - 2.0 * negative


def unpack(measurement):
    return np.frombuffer(measurement[0], SUMMARY)[0]


def counts_of(parts):
    """A row holds the parts of one number."""
    nan = np.isnan(parts).any(1)
    pos_inf = (parts == np.inf).any(1) & ~nan
    neg_inf = (parts == -np.inf).any(1) & ~nan & ~pos_inf
    return [int(found.sum()) for found in (nan, pos_inf, neg_inf, (parts == 0).all(1))]


def assert_right(measurement, tensor):
    parts = 2 if tensor.is_complex() else 1
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    size = tensor.element_size()
    words = np.array(tensor.view(WORDS[size]).cpu().numpy(), order="C").reshape(-1)
    flat = torch.from_numpy(words).view(tensor.dtype) if len(words) else torch.empty(0)
    values = flat.double().numpy()
    summary = unpack(measurement)
    counts = counts_of(values.reshape(-1, parts))
    assert [summary[name] for name in ("nan", "pos_inf", "neg_inf", "zero")] == counts
    assert measurement[1] == sum(bit for bit, count in zip((1, 2, 4), counts, strict=False) if count)
    assert summary["fingerprint"] == fingerprint(words.view(f"u{size}"))
    samples = values[list(sample_positions(len(values)))] if len(values) else [np.nan] * SAMPLES
    np.testing.assert_array_equal([summary[f"sample{index}"] for index in range(SAMPLES)], samples)
    assert_right_moments(measurement, values, narrow=size < 8)


def assert_same(measurement, expected):
    found, wanted = unpack(measurement), unpack(expected)
    for name in SUMMARY.names:
        slack = 5e-6 * wanted["rms"] if name.startswith(("mean", "rms", "projection")) else 0
        assert found[name].tobytes() == wanted[name].tobytes() or abs(found[name] - wanted[name]) <= slack, name


def assert_right_moments(measurement, values, narrow):
    summary, finite = unpack(measurement), values[np.isfinite(values)]
    projections = [summary[f"projection{k}"] for k in range(PROJECTIONS)]
    if not len(finite):
        assert np.isnan([summary[name] for name in ("min", "max", "mean", "rms")]).all()
        assert [*measurement[2:], *projections] == [0] * (2 + PROJECTIONS)
        return
    low, high, peak = finite.min(), finite.max(), abs(finite).max()
    assert (summary["min"], summary["max"]) == (low, high)
    assert measurement[2:] == (peak, max(low, -high, 0))
    assert low <= summary["mean"] <= high
    unit = peak or 1.0
    scaled = np.where(np.isfinite(values), values, 0) / unit
    precision = 5e-6 if narrow else 1e-13
    rms = np.sqrt((scaled**2).sum() / len(finite)) * unit
    slack = precision * (abs(scaled).sum() / len(finite) * unit) + 1e-323
    assert summary["rms"] == pytest.approx(rms, rel=precision, abs=1e-323)
    assert summary["mean"] == pytest.approx(scaled.sum() / len(finite) * unit, rel=0, abs=slack)
    expected = [(signs(len(values), k) * scaled).mean() * unit for k in range(PROJECTIONS)]
    assert projections == pytest.approx(expected, rel=0, abs=slack)
