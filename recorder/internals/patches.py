"""Replaces attributes of torch's classes and modules, and puts them back."""

from collections.abc import Iterator
from typing import Any

_INHERITED = object()


class Patches:
    """Each is noted before it is made and forgotten after it is undone, so an interrupted call can be made again."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def __bool__(self) -> bool:
        return bool(self._made)

    def apply(self, owner: Any, name: str, replacement: Any) -> None:
        self._made.append((owner, name, vars(owner).get(name, _INHERITED), replacement))
        setattr(owner, name, replacement)

    def undo(self) -> None:
        while self._made:
            owner, name, original, replacement = self._made[-1]
            if vars(owner).get(name) is replacement:  # unless another patch has wrapped this one
                delattr(owner, name) if original is _INHERITED else setattr(owner, name, original)
            self._made.pop()


def with_subclasses(base: type) -> Iterator[type]:
    yield base
    subclasses: list[type] = base.__subclasses__()
    for subclass in subclasses:
        yield from with_subclasses(subclass)
