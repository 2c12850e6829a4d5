"""Runs compiled code op by op while it is recorded: on request, and on a torch that has no safe other way."""

from importlib import import_module
from types import CodeType
from typing import Any

import torch

from recorder.tracefile.messages import warn

# Before torch 2.10, Dynamo's guards fail under any mode. It compiles again at each call, and then gives up for good.
COMPILED_CODE_SURVIVES_MODES = hasattr(torch._C._dynamo.guards, "set_is_in_mode_without_ignore_compile_internals")
_LOCAL_OF_COMPILE_WRAPPER = "saved_dynamic_layer_stack_depth"  # its own name is also that of the wrapper that disables


def is_compile_wrapper(code: CodeType) -> bool:
    return _LOCAL_OF_COMPILE_WRAPPER in code.co_varnames


class Eagerness:
    def __init__(self, is_requested: bool, stance: str = "force_eager") -> None:
        self._stance = stance if COMPILED_CODE_SURVIVES_MODES else "force_eager"
        self._is_needed = is_requested or not COMPILED_CODE_SURVIVES_MODES
        self._owes_warning = self._is_needed and not is_requested
        self._earlier_stance: Any = None

    def install(self) -> None:
        if self._is_needed:
            self._earlier_stance = import_module("torch._dynamo.eval_frame")._stance
            torch.compiler.set_stance(self._stance)

    def remove(self) -> None:
        if self._earlier_stance is not None:
            import_module("torch._dynamo.eval_frame")._set_stance(self._earlier_stance)
            self._earlier_stance = None

    def warn_if_compiled(self, stack: list[CodeType]) -> None:
        if self._owes_warning and any(map(is_compile_wrapper, stack)):
            self._owes_warning = False
            warn(
                f"with torch {torch.__version__}, compiled code runs op by op in recorded steps, which is slower and"
                " can change rounding and dropout masks; torch 2.10 keeps it compiled"
            )
