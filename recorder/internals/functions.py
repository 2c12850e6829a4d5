"""The one place through which every autograd `Function` is applied, even one whose `apply` the program took earlier."""

from collections.abc import Callable
from typing import Any

from torch.autograd.function import _SingleLevelFunction

from recorder.internals.private import leave_frame_to_python


def present_apply() -> Callable[..., Any]:
    """What `_SingleLevelFunction.apply` does now, as a function of the class and its arguments."""
    patched = vars(_SingleLevelFunction).get("apply")
    return _inherited_apply if patched is None else patched.__func__


@leave_frame_to_python
def _inherited_apply(kind: type, *args: Any, **kwargs: Any) -> Any:
    return super(_SingleLevelFunction, kind).apply(*args, **kwargs)  # type: ignore[misc]
