"""The summary kernel against `torch.sum` on the same tensors: `python -m tests.benchmarks.kernel [THREADS]`.

With `--kinds MB`: sparse and complex tensors against a dense float32 one of as many bytes, indices included.
"""

import argparse
import math
import sys
import tempfile
import time
import timeit
import warnings
from pathlib import Path

import torch

import recorder
from recorder import stats

SIZES = {"16 KB": (64, 64), "1 MB": (512, 512), "9 MB": (768, 3072), "128 MB": (4096, 8192)}  # as float32


def variants(shape):
    x = torch.randn(shape)
    yield "float32", x
    yield "float16", x.half()
    yield "bfloat16", x.bfloat16()
    yield "float64", x.double()
    yield "bool", x > 0
    yield "transposed", x.t()
    yield "bfloat16 transposed", x.bfloat16().t()
    yield "sliced", x[:, : shape[1] // 2]
    yield "expanded", x[:, :1].expand(shape)
    yield "masked with -inf", x.masked_fill(torch.ones(shape, dtype=torch.bool).triu(), -math.inf)


def best_seconds(calls, number):
    """The rounds are interleaved, so that a busy machine slows every call alike."""
    rounds = [[timeit.timeit(call, number=number) / number for call in calls] for _ in range(7)]
    return [min(times) for times in zip(*rounds, strict=True)]


def compare(x):
    address, plan = x.data_ptr(), stats.plan_for(x.dtype, x.shape, x.stride())
    return best_seconds([lambda: stats.measure_dense(address, plan), x.sum], max(1, 2**23 // (x.numel() + 1000)))


def ascending(count):
    """Places of which about one in ten is taken."""
    return torch.randint(1, 20, (count,)).cumsum_(0)


def coo(size, *, is_sorted):
    count = size // 20
    places = ascending(count) if is_sorted else torch.randint(10 * count, (count,))
    indices = torch.stack([places // 10_000, places % 10_000])
    return torch.sparse_coo_tensor(indices, torch.randn(count), (count // 500 + 1, 10_000), is_coalesced=is_sorted)


def table_rows(size, width, *, is_sorted):
    """As in the gradient of a sparse embedding."""
    count = size // (4 * width + 8)
    places, height = (ascending(count), 20 * count) if is_sorted else (torch.randint(count, (count,)), count)
    return torch.sparse_coo_tensor(places[None], torch.randn(count, width), (height, width), is_coalesced=is_sorted)


def compressed(size, layout, block=()):
    lines = size // (4 * math.prod(block) + 8) // 20
    indices = torch.randint(1, 50, (lines, 20)).cumsum_(1).flatten()
    side = max(lines, 1000) + 1
    starts = (torch.arange(side + 1) * 20).clamp_(max=len(indices))
    shape = [side * each for each in block or (1, 1)]
    return torch.sparse_compressed_tensor(starts, indices, torch.randn(len(indices), *block), shape, layout=layout)


def spectrum(size, dtype=torch.complex64):
    return torch.randn(size // dtype.itemsize // 512, 512, dtype=dtype)


KINDS = {
    "complex64": spectrum,
    "complex64 conjugated": lambda size: spectrum(size).conj(),
    "complex64 transposed": lambda size: spectrum(size).t(),
    "complex64, real only": lambda size: torch.randn(size // 8).to(torch.complex64),
    "complex128": lambda size: spectrum(size, torch.complex128),
    "COO": lambda size: coo(size, is_sorted=True),
    "COO uncoalesced": lambda size: coo(size, is_sorted=False),
    "rows of 128": lambda size: table_rows(size, 128, is_sorted=True),
    "rows of 128 uncoalesced": lambda size: table_rows(size, 128, is_sorted=False),
    "rows of 50": lambda size: table_rows(size, 50, is_sorted=True),
    "CSR": lambda size: compressed(size, torch.sparse_csr),
    "CSC": lambda size: compressed(size, torch.sparse_csc),
    "BSR 4 x 4": lambda size: compressed(size, torch.sparse_bsr, (4, 4)),
    "BSC 32 x 32": lambda size: compressed(size, torch.sparse_bsc, (32, 32)),
}


def cpu_seconds(call):
    return timeit.timeit(call, timer=time.process_time, number=1)


def megabytes(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def growth(call):
    """Of the peak memory, in MB. Only Linux can reset that."""
    if sys.platform != "linux":
        return math.nan
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    call()
    return megabytes("VmHWM") - before


def change(x):
    """An uncoalesced tensor that has been measured before is only recognised."""
    if x.is_sparse:
        x._values().view(-1)[0] += 1


def seconds_of(x, path):
    """For a first summary, for another, and for a recorded step that reads the tensor twice and makes two more."""

    def step():
        for factor in (2, 3):
            x * factor

    change(x)
    first, again = (cpu_seconds(lambda: stats.measure(x)) for _ in range(2))
    change(x)
    return first, again, cpu_seconds(lambda: recorder.record(step, path, overwrite=True))


def compare_kinds(size, rounds):
    warnings.simplefilter("ignore", UserWarning)
    dense = torch.randn(size // 4)
    print(f"{'CPU time over dense':28}{'summary':>10}{'again':>10}{'recorded':>10}{'extra MB':>10}{'dense ms':>16}")
    with tempfile.TemporaryDirectory() as folder:
        for name, make in KINDS.items():
            x = make(size)
            grown = growth(lambda x=x: stats.measure(x))
            times = [[seconds_of(each, f"{folder}/run.h5") for each in (x, dense)] for _ in range(rounds)]
            ours, theirs = torch.tensor(times).amin(0)
            ratios = "".join(f"{ratio:10.1f}" for ratio in ours / theirs)
            print(f"{name:28}{ratios}{grown:10.0f}{theirs[0] * 1e3:9.1f}{theirs[2] * 1e3:7.0f}", flush=True)
            del x


def compare_layouts():
    print(f"threads: {torch.get_num_threads()}; one element: {compare(torch.ones(()))[0] * 1e6:.2f} us")
    print(f"{'GB/s (speed over torch.sum)':28}" + "".join(f"{size:>15}" for size in SIZES))
    cells = {}
    for shape in SIZES.values():
        for name, x in variants(shape):
            ours, theirs = compare(x)
            cells.setdefault(name, []).append(f"{x.nbytes / ours / 1e9:.1f} ({theirs / ours:.2f})")
    for name, row in cells.items():
        print(f"{name:28}" + "".join(f"{cell:>15}" for cell in row))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("threads", type=int, nargs="?", default=torch.get_num_threads())
    parser.add_argument("--kinds", type=float, metavar="MB")
    parser.add_argument("--rounds", type=int, default=3, help="of --kinds")
    options = parser.parse_args()
    if not (stats.NATIVE or options.kinds):
        sys.exit("the C kernel is not built: run `python setup.py build_ext --inplace`")
    torch.set_num_threads(options.threads)
    stats.announce_backend()
    if options.kinds:
        compare_kinds(int(options.kinds * 2**20), options.rounds)
    else:
        compare_layouts()


if __name__ == "__main__":
    main()
