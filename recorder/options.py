"""The options of a recording, checked before anything runs."""

import difflib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

RESPONSES = ("raise", "continue", "skip", "pdb")
MIN_FILE_BYTES = 1 << 20

AnyOptions = TypeVar("AnyOptions", bound="Options")


@dataclass(frozen=True)
class Options:
    """docs/recording.md and docs/long-runs.md explain each one."""

    overwrite: bool = False
    first_step: int = 0
    save_ops: Sequence[str] = ()
    save_modules: Sequence[str] = ()
    tensor_budget: int = 64 << 20
    keep_source: bool = True
    keep_data: bool = True
    eager: bool = False
    on_bad: str | Callable[..., object] = "continue"
    above: float | None = None
    break_at: str | None = None
    keep_last: int | None = None
    window: tuple[int, int | None] | None = None  # the first step to record, and the first not to
    every: int = 1
    max_bytes: int | None = None
    rank_timeout: float = 60.0
    watch: bool = False

    @classmethod
    def from_keywords(cls: type[AnyOptions], keywords: dict[str, Any]) -> AnyOptions:
        known = [field.name for field in fields(cls)]
        for name in keywords.keys() - known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean `{nearest[0]}`?" if nearest else f"the options are {', '.join(known)}"
            raise TypeError(f"unknown option `{name}`; {hint}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        for name in ("overwrite", "keep_source", "keep_data", "eager", "watch"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"`{name}` must be True or False, not {getattr(self, name)!r}")
        for name in ("first_step", "tensor_budget"):
            require_count(name, getattr(self, name), least=0)
        for name in ("save_ops", "save_modules"):
            object.__setattr__(self, name, _patterns(name, getattr(self, name)))
        if (self.save_ops or self.save_modules) and not self.keep_data:
            raise ValueError("`save_ops` and `save_modules` save data, which `keep_data=False` forbids")
        require_count("every", self.every, least=1)
        for name, least in (("keep_last", 0), ("max_bytes", MIN_FILE_BYTES)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least=least)
        object.__setattr__(self, "window", _window(self.window))
        if self.max_bytes is not None:  # so that a bad step fits with its evidence
            object.__setattr__(self, "tensor_budget", min(self.tensor_budget, self.max_bytes // 16))
        self._check_responses()
        for name, unset in (("keep_last", None), ("window", None), ("every", 1), ("break_at", None)):
            if self.watch and getattr(self, name) != unset:
                raise ValueError(f"`{name}` chooses steps to record in full, which `watch` does not do; give only one")

    def _check_responses(self) -> None:
        if not callable(self.on_bad) and self.on_bad not in RESPONSES:
            raise ValueError(f"`on_bad` must be one of {', '.join(RESPONSES)} or a function, not {self.on_bad!r}")
        if self.above is not None:
            _require_positive("above", self.above)
        _require_positive("rank_timeout", self.rank_timeout)
        if self.break_at is not None:
            if not isinstance(self.break_at, str) or not re.fullmatch("[0-9]+:[0-9]+", self.break_at):
                raise ValueError(f"`break_at` must be an op id such as '412:37', not {self.break_at!r}")
            if (op := self.break_op) and op[0] < self.first_step:
                raise ValueError(f"`break_at` names step {op[0]}, but `first_step` is {self.first_step}")

    @property
    def break_op(self) -> tuple[int, int] | None:
        """`break_at` as the step and the op's index."""
        step, _, index = (self.break_at or "").partition(":")
        return (int(step), int(index)) if index else None

    def records(self, step: int) -> bool:
        if self.break_at and (op := self.break_op) and op[0] == step:
            return True
        start, stop = self.window or (0, None)
        return start <= step and (stop is None or step < stop) and (step - start) % self.every == 0

    def describe(self) -> dict[str, Any]:
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return given | ({"on_bad": "function"} if callable(self.on_bad) else {})


def require_count(name: str, given: object, *, least: int) -> None:
    if not isinstance(given, int) or isinstance(given, bool):
        raise TypeError(f"`{name}` must be a whole number, not {given!r}")
    if given < least:
        raise ValueError(f"`{name}` must be at least {least}, not {given}")


def _require_positive(name: str, given: object) -> None:
    if not isinstance(given, int | float) or isinstance(given, bool):
        raise TypeError(f"`{name}` must be a number, not {given!r}")
    if not 0 < given < math.inf:
        raise ValueError(f"`{name}` must be finite and more than 0, not {given}")


def _window(given: object) -> tuple[int, int | None] | None:
    if given is None:
        return None
    if isinstance(given, range) and given.step == 1:
        given = (given.start, given.stop)
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError(f"`window` must be (start, stop) or (start, None), not {given!r}")
    start, stop = given
    require_count("window[0]", start, least=0)
    if stop is not None:
        require_count("window[1]", stop, least=start + 1)
    return start, stop


def _patterns(name: str, given: object) -> tuple[str, ...]:
    patterns = (given,) if isinstance(given, str) else given
    if not isinstance(patterns, list | tuple | set) or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"`{name}` must be a pattern or a list of patterns, not {given!r}")
    return tuple(patterns)
