"""`--seed` and `--deterministic`. Each library is pinned as it is imported, so the program's own seeds come later."""

import os
import random
import sys
from typing import Any

from recorder.environment import expected_rank


def restart_with_pinned_hashes(seed: int) -> None:
    """The order of a set of strings, and so of many a vocabulary, is fixed when the interpreter starts."""
    if os.name == "posix" and not os.environ.get("PYTHONHASHSEED"):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONHASHSEED": str(seed)})


class Pins:
    def __init__(self, seed: int | None, deterministic: bool) -> None:
        offset = expected_rank().number  # ranks that drew different numbers must still do so
        self._seed = None if seed is None else (seed + offset) % 2**32
        self._deterministic = deterministic

    def pin_python(self) -> None:
        if self._seed is not None:
            random.seed(self._seed)
        if self._deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    def pin_numpy(self, numpy: Any) -> None:
        if self._seed is not None:
            numpy.random.seed(self._seed)

    def pin_torch(self, torch: Any) -> None:
        if self._seed is not None:
            torch.manual_seed(self._seed)
        if self._deterministic:
            torch.use_deterministic_algorithms(True, warn_only=True)  # a kernel with no such form must not end the run
            torch.utils.deterministic.fill_uninitialized_memory = False  # it would put nan where the run had none
            torch.backends.cudnn.deterministic = True
            torch.backends.cudnn.benchmark = False
