"""The texts that rows refer to by id."""

import json
import math
from typing import Any

from recorder.tracefile.schema import NO_TEXT

_MAX_REMEMBERED_STRINGS = 100_000


def to_json(facts: Any) -> str:
    return json.dumps(facts, separators=(",", ":"), default=str)


def json_number(number: float) -> float | str:
    return number if math.isfinite(number) else str(number)


class Strings:
    """Gives each text an id. Ids are never reused, but a text may get a second one in a very long run."""

    def __init__(self) -> None:
        self._ids = {"": NO_TEXT}
        self._names: dict[int, str] = {}
        self._last_id = NO_TEXT
        self._new: list[tuple[int, str]] = []

    def id_of(self, text: str) -> int:
        string_id = self._ids.get(text)
        if string_id is None:
            if len(self._ids) > _MAX_REMEMBERED_STRINGS:
                self._ids = {"": NO_TEXT}
            string_id = self._last_id = self._last_id + 1
            self._new.append((string_id, text))
            self._ids[text] = string_id
            if not text.startswith("{"):  # layouts and arguments are the only texts that a long run keeps adding
                self._names[string_id] = text
        return string_id

    def text_of(self, name_id: int) -> str:
        return self._names.get(name_id, "")

    def take_new(self) -> list[tuple[int, str]]:
        new, self._new = self._new, []
        return new
