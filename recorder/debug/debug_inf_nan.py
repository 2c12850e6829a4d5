"""`debug_inf_nan`, a drop-in for RETURNN's function of that name."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import TextIO

import torch

from recorder.debug.inspector import Inspector
from recorder.debug.reports import Reports
from recorder.debug.verdict import Verdict
from recorder.internals.dispatch import Mode


def debug_inf_nan(
    func: Callable[[], object],
    *,
    with_grad: bool = False,
    report_every_op_call: bool = True,
    stop_reporting_after_first_inf_nan: bool = True,
    file: TextIO | None = None,
) -> None:
    """Calls `func()`, and prints to `file` (or stdout) each op that gives inf or nan, with its stack.

    With `with_grad`, `func` returns the loss and its `backward()` is checked too. A backward op is shown with the
    forward stack. Masks and values that were broken before the call are mentioned, but do not count as the first.
    The last line says whether any of it did harm, as `first-bad` would.
    """
    if not callable(func):
        raise TypeError(f"`func` must be a function that takes no arguments, not {type(func).__name__}")
    if file is not None and not hasattr(file, "write"):
        raise TypeError(f"`file` must be an open text file, not {type(file).__name__}")
    reports = Reports(sys.stdout if file is None else file, only_first=stop_reporting_after_first_inf_nan)
    inspector = Inspector(reports, lists_ops=report_every_op_call)
    verdict = Verdict()
    try:
        with ExitStack() as exits:
            exits.enter_context(verdict.judging())
            if "torch._dynamo" in sys.modules:  # a compiled kernel shows no ops
                exits.enter_context(torch.compiler.set_stance("force_eager"))
            exits.enter_context(torch.autograd.set_detect_anomaly(True, check_nan=False))  # nodes keep their stacks
            exits.enter_context(reports.judging_nodes())
            exits.enter_context(Mode(inspector.handle))
            result = func()
            if with_grad:
                _as_loss(result).backward()
            verdict.add_result(result)
        inspector.conclude(result)
    finally:
        if verdict.harm or reports.found:
            reports.write(f"harm: {verdict.harm or 'none'}")


def _as_loss(result: object) -> torch.Tensor:
    if not isinstance(result, torch.Tensor):
        raise TypeError(f"with `with_grad`, `func` must return the loss as a tensor, not {type(result).__name__}")
    return result
