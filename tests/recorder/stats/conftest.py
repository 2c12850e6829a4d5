import pytest

from recorder import stats


def measure_in_torch(tensor):
    return stats.Flight([stats.Elements.of(tensor)]).measurements()[0]


def kernel_using(instructions):
    if not stats.NATIVE:
        pytest.skip("the C kernel is not built")
    from recorder.stats import _kernel

    if _kernel.choose_instructions(instructions == "avx2") != instructions:
        pytest.skip("this processor has no AVX2")
    yield _kernel
    _kernel.choose_instructions(True)
    stats.announce_backend()


@pytest.fixture(params=["avx2", "portable"])
def kernel(request):
    """The C module, set to each instruction set in turn."""
    yield from kernel_using(request.param)


@pytest.fixture(params=["avx2", "portable", "torch"])
def measure(request):
    if request.param == "torch":
        yield measure_in_torch
    else:
        for _ in kernel_using(request.param):
            yield stats.measure
