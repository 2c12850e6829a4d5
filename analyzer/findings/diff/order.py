"""The order in which a view holds the elements of the tensor whose summary it borrows."""

from collections.abc import Iterable

from analyzer.reading.model import Layout

Axes = tuple[tuple[int, int], ...]  # sizes and strides, outermost first


def axes(layout: Layout) -> Axes:
    return tuple((size, stride) for size, stride in zip(layout.shape, layout.strides or (), strict=False) if size > 1)


def frame(view: Layout, base: Layout) -> int:
    """0 for the base's own order, and else a hash of the permutation, however the views spell it."""
    ours, theirs = _merged(axes(view)), _merged(axes(base))
    if ours == theirs:
        return 0
    return hash(_in_positions(ours, theirs) or (ours, theirs)) % 2**31 | 1


def _merged(given: Iterable[tuple[int, int]]) -> Axes:
    """Joins the axes that a reshape could have split, since that leaves the order as it is."""
    merged: list[tuple[int, int]] = []
    for size, stride in given:
        outer = merged.pop()[0] if merged and merged[-1][1] == size * stride else 1
        merged.append((outer * size, stride))
    return tuple(merged)


def _in_positions(view: Axes, base: Axes) -> Axes | None:
    """The view's strides counted in the base's row-major positions, not in memory. None if they do not fit."""
    found: list[tuple[int, int]] = []
    for size, stride in reversed(view):
        while size > 1:
            piece = _piece(size, stride, base)
            if piece is None:
                return None
            found.append(piece)
            size, stride = size // piece[0], stride * piece[0]
    return _merged(reversed(found))


def _piece(size: int, stride: int, base: Axes) -> tuple[int, int] | None:
    """The innermost part of a view's axis that stays within one axis of the base."""
    position = 1
    for length, step in reversed(base):
        if step <= stride < step * length and stride % step == 0:
            count = min(size, step * length // stride)
            return (count, position * stride // step) if count > 1 and size % count == 0 else None
        position *= length
    return None
