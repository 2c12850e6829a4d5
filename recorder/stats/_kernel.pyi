MEASURE: object  # a capsule for other extensions: see csrc/capsule.h

def plan_for(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], conjugate: bool = False, /) -> object | None:
    """Work out how to read a layout. None if the kernel does not serve it."""

def measure_dense(address: int, plan: object, /) -> tuple[bytes, int, float, float]:
    """Summarise the CPU memory at `address`. The caller vouches that all of the plan's elements are there."""

def measure_sparse(
    values: tuple[int, object, bool],  # address, plan, whether they are bools
    indices: tuple[int, int, int, int],  # address, itemsize, both strides in bytes
    entries: tuple[int, int, int, int],  # numel, how many entries, run, run_step
    dimensions: tuple[tuple[int, ...], tuple[int, ...]],  # sizes, steps
    lines: tuple[int, int, int, int],  # the address of their starts or 0, batches, lines in each, step
    merge: bool,
    /,
) -> tuple[bytes, int, float, float] | None:
    """Summarise `entries.Entries`. None if they are out of order, unless `merge` adds up those that share a place."""

def set_threads(limit: int, /) -> None:
    """How many threads may read one large tensor."""

def choose_instructions(allow_avx2: bool, /) -> str:
    """Choose "avx2" or "portable" again, so that both can be tested on one machine, and return the choice."""
