"""The summary kernel against `torch.sum` on the same tensors: `python -m tests.benchmarks.kernel [THREADS]`."""

import math
import sys
import timeit

import torch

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


def main():
    if not stats.NATIVE:
        sys.exit("the C kernel is not built: run `python setup.py build_ext --inplace`")
    if len(sys.argv) > 1:
        torch.set_num_threads(int(sys.argv[1]))
    stats.announce_backend()
    print(f"threads: {torch.get_num_threads()}; one element: {compare(torch.ones(()))[0] * 1e6:.2f} us")
    print(f"{'GB/s (speed over torch.sum)':28}" + "".join(f"{size:>15}" for size in SIZES))
    cells = {}
    for shape in SIZES.values():
        for name, x in variants(shape):
            ours, theirs = compare(x)
            cells.setdefault(name, []).append(f"{x.nbytes / ours / 1e9:.1f} ({theirs / ours:.2f})")
    for name, row in cells.items():
        print(f"{name:28}" + "".join(f"{cell:>15}" for cell in row))


if __name__ == "__main__":
    main()
