"""The options of a recording, checked before anything runs."""

import difflib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Options:
    """docs/recording.md explains each one."""

    overwrite: bool = False
    first_step: int = 0
    save_ops: Sequence[str] = ()
    save_modules: Sequence[str] = ()
    tensor_budget: int = 64 << 20
    keep_source: bool = True
    keep_data: bool = True

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "Options":
        known = [field.name for field in fields(cls)]
        for name in keywords.keys() - known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean `{nearest[0]}`?" if nearest else f"the options are {', '.join(known)}"
            raise TypeError(f"unknown option `{name}`; {hint}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        for name in ("overwrite", "keep_source", "keep_data"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"`{name}` must be True or False, not {getattr(self, name)!r}")
        for name in ("first_step", "tensor_budget"):
            require_count(name, getattr(self, name), least=0)
        for name in ("save_ops", "save_modules"):
            object.__setattr__(self, name, _patterns(name, getattr(self, name)))
        if (self.save_ops or self.save_modules) and not self.keep_data:
            raise ValueError("`save_ops` and `save_modules` save data, which `keep_data=False` forbids")

    def describe(self) -> dict[str, Any]:
        return asdict(self)


def require_count(name: str, given: object, *, least: int) -> None:
    if not isinstance(given, int) or isinstance(given, bool):
        raise TypeError(f"`{name}` must be a whole number, not {given!r}")
    if given < least:
        raise ValueError(f"`{name}` must be at least {least}, not {given}")


def _patterns(name: str, given: object) -> tuple[str, ...]:
    patterns = (given,) if isinstance(given, str) else given
    if not isinstance(patterns, list | tuple | set) or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"`{name}` must be a pattern or a list of patterns, not {given!r}")
    return tuple(patterns)
