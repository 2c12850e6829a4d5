"""What backward passes have gone through, which tells a loss from a metric."""

from collections.abc import Callable, Iterable

_MAX_STACKS = 100_000


class Trained:
    def __init__(self, line_of: Callable[[int], int]) -> None:
        self._line_of = line_of
        self._stacks: set[int] = set()
        self._lines: set[int] = set()
        self.number = 1  # of the forward pass under way: one more than the backward passes so far

    def add_lines(self, stacks: Iterable[int]) -> None:
        """`stacks` are the string ids of the forward ops of a backward pass's nodes."""
        if len(self._stacks) > _MAX_STACKS:
            self._stacks.clear()
        new = set(stacks) - self._stacks
        self._stacks |= new
        self._lines.update(filter(None, map(self._line_of, new)))

    def has_line(self, stack: int) -> bool:
        """Whether training runs the same line, from wherever it is called."""
        return self._line_of(stack) in self._lines
