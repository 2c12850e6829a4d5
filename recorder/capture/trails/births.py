"""Where each inf and nan that is still alive was born, so that those steps are not dropped before it does harm."""

import weakref
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from recorder.rules.standing import Standing

_STEPS_PER_SITE = 4
_MAX_STEPS = 32
_MAX_STRANDS = 8

Site = tuple[int, int]  # the string ids of an op's stack and operator


@dataclass(eq=False)
class Part:
    """Rows that are kept or dropped together: a step, or one evaluation batch within it."""

    step: int
    is_dropped: bool = False


@dataclass(eq=False)
class Pin:
    """Shared by the births at one site in one part. It lives as long as any tensor holds what came of them."""

    site: Site
    part: Part


@dataclass(eq=False)
class Birth:
    pin: Pin
    op: int  # for a value from outside, its first reader
    value: int
    is_nan: bool
    is_gradient: bool
    was_absorbed: bool = False
    was_told: bool = False  # the user has heard of its harm

    def describe(self) -> dict[str, object]:
        part, (stack, operator) = self.pin.part, self.pin.site
        place = {"op": None, "value": None} if part.is_dropped else {"op": self.op, "value": self.value}
        return {"step": part.step, **place, "is_nan": self.is_nan, "stack": stack, "operator": operator}


class Strand(NamedTuple):
    """What came of one birth, in one tensor."""

    birth: Birth
    standing: Standing


def merged(strands: list[Strand]) -> tuple[Strand, ...]:
    """The earliest of each site and standing. If they are many, masks give way."""
    first: dict[tuple[Site, Standing], Strand] = {}
    for strand in sorted(
        strands, key=lambda each: (each.standing.is_intended, each.birth.pin.part.step, each.birth.op)
    ):
        first.setdefault((strand.birth.pin.site, strand.standing), strand)
    nans, infs = ([each for each in first.values() if each.standing.is_nan is is_nan] for is_nan in (True, False))
    return (*nans[:_MAX_STRANDS], *infs[:_MAX_STRANDS])


class Pins:
    def __init__(self, step: int) -> None:
        self.part = Part(step)
        self._new: dict[Site, weakref.ref[Pin]] = {}
        self._held: list[weakref.ref[Pin]] = []

    def at(self, site: Site) -> Pin:
        pin = self._new[site]() if site in self._new else None
        if pin is None:
            pin = Pin(site, self.part)
            self._new[site] = weakref.ref(pin)
        return pin

    def surviving_sites(self) -> set[Site]:
        """Those of the running part's births that something still holds."""
        return {site for site, pin in self._new.items() if pin() is not None}

    def steps(self) -> set[int]:
        """The steps with births that something still holds: the earliest few of each site."""
        if not (self._held or self._new):
            return set()
        steps: set[int] = set()
        per_site: Counter[Site] = Counter()
        self._held, candidates = [], [*self._held, *self._new.values()]
        for reference in candidates:
            pin = reference()
            has_room = pin is not None and per_site[pin.site] < _STEPS_PER_SITE
            if pin is not None and has_room and (pin.part.step in steps or len(steps) < _MAX_STEPS):
                per_site[pin.site] += 1
                steps.add(pin.part.step)
                if pin.part is not self.part:
                    self._held.append(reference)
        return steps

    def begin_part(self, step: int) -> None:
        if not self.part.is_dropped:
            self._held += self._new.values()
        self.part, self._new = Part(step), {}
        self.steps()
