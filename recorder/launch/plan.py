"""What the launcher tells a process that the program starts, so that it records as a rank."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

ENTRY = "nananalyze.ranks"  # the name `recorder` may be the project's


@dataclass(frozen=True)
class Plan:
    output: str  # absolute
    seed: int | None
    deterministic: bool
    options: dict[str, Any]
    rank: int = 0  # a guess, until a process group forms
    world_size: int = 1
    run_id: str = ""
    parent: str | None = None  # the name of the trace of a process that is no rank itself
    search_path: list[str] = field(default_factory=list)

    def to_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> "Plan":
        return cls(**json.loads(text))
