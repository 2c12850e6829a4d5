"""Reads options as people type them. Each function raises ValueError, with an example of what it takes."""

import os
import re
from decimal import Decimal
from pathlib import Path

_NUMBER = r"\+?(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9][0-9_]{0,24}(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]{1,2})?"
UNIT = r"(?:([kmgt])i?b?|b|bytes)"
_RANGE = re.compile(r"(.*?)\s*(?::|\.\.|(?<=[0-9\s])[-\N{EN DASH}])\s*(.*)")


def _decimal(text: str) -> Decimal:
    return Decimal(re.sub("[,_]", "", text))


def whole_number(text: str | int) -> int:
    """`1000`, `1,000`, `1_000` or `1e3`. `1.000` is refused, since it is a thousand in some countries."""
    match = re.fullmatch(f"(-?)({_NUMBER})", str(text).strip().lower())
    if not match or re.fullmatch(r"[0-9]+\.[0-9]{3}", match[2]) or (number := _decimal(match[2])) != int(number):
        raise ValueError(f"{text!r} is not a whole number such as 3 or 1e4")
    return -int(number) if match[1] else int(number)


def size(text: str) -> int:
    """K, M, G and T are powers of 1,024."""
    if not (match := re.fullmatch(rf"({_NUMBER})\s*{UNIT}?", text.strip().lower())):
        raise ValueError(f"{text!r} is not a size such as 4096, 500M or 1.5 GiB")
    return int(_decimal(match[1]) * 1024 ** (" kmgt".index(match[2] or " ")))


def ends(text: str) -> tuple[int | None, int | None]:
    """Of `10:20`, `10-20` or `10..20`. Either may be left out."""
    try:
        if match := _RANGE.fullmatch(text.strip()):
            return whole_number(match[1]) if match[1] else None, whole_number(match[2]) if match[2] else None
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a range of steps such as 100:110, 100: or :10")


def path(text: str | Path) -> Path:
    """No shell expands the `~` of `--output=~/run.h5`."""
    return Path(os.path.expanduser(text))
