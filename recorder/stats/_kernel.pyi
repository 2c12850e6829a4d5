MEASURE: object  # a capsule for other extensions: see csrc/capsule.h

def plan_for(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], /) -> object | None:
    """Work out how to read a layout. None if the kernel does not serve it."""

def measure_dense(address: int, plan: object, /) -> tuple[bytes, int, float, float]:
    """Summarise the CPU memory at `address`. The caller vouches that all of the plan's elements are there."""

def set_threads(limit: int, /) -> None:
    """How many threads may read one large tensor."""

def choose_instructions(allow_avx2: bool, /) -> str:
    """Choose "avx2" or "portable" again, so that both can be tested on one machine, and return the choice."""
