"""Why a bad step's trace does not show the birth of its harm."""

import sys
from typing import NamedTuple

from recorder.monitor.harm import Harm


class Unreproduced(NamedTuple):
    cause: str
    message: str

    def facts(self, harm: Harm) -> dict[str, object]:
        return {"step": harm.step, "role": harm.role, "name": harm.name, "rank": harm.rank, **self._asdict()}


def _how_to_record(step: int) -> str:
    return f"run again with `window=({step}, {step + 1})` to record it, or use a Recorder with `keep_last`"


def by_update(harm: Harm) -> Unreproduced:
    reason = f"{harm.describe()} after the update, which cannot be rewound"
    return Unreproduced("update", f"{reason}; {_how_to_record(harm.step)}")


def after_update(harm: Harm) -> Unreproduced:
    reason = "an update had been written before that was seen, and with the new weights the step stayed healthy"
    return Unreproduced("update", f"{harm.describe()}, but {reason}; {_how_to_record(harm.step)}")


def in_graph(harm: Harm) -> Unreproduced:
    reason = "the step replays a CUDA graph, which shows no ops and may hold an update"
    return Unreproduced("not-replayed", f"{harm.describe()}, but {reason}; run it without the graph to see the line")


def earlier(harm: Harm) -> Unreproduced:
    reason = f"{harm.describe()}, and no update of step {harm.step} wrote that: it was healthy after the last call"
    return Unreproduced("earlier-step", f"{reason}; a Recorder with `keep_last` also sees what runs between steps")


def stuck(harm: Harm) -> Unreproduced:
    return Unreproduced("earlier-step", f"{harm.describe()}, so no update is being applied")


def compiled_only(harm: Harm) -> Unreproduced:
    return Unreproduced(
        "compiled-only",
        f"{harm.describe()} only when the step runs compiled: run eagerly it is healthy, and compiled it went bad "
        "again. Compiled code rounds differently and draws other random numbers; `eager=False` records it as it is",
    )


def nondeterministic(harm: Harm, *, went_bad_again: bool) -> Unreproduced:
    again = "went bad again without it" if went_bad_again else "again without it"
    return Unreproduced(
        "nondeterministic",
        f"{harm.describe()}, but from the same state the step stayed healthy under the recorder, and {again}: "
        "suspect state that `state` lacks, a nondeterministic kernel, or the hardware",
    )


def not_run_again(harm: Harm, reason: str) -> str:
    return f"step {harm.step} went bad ({harm.describe()}) but was not recorded: {reason}"


def has_compiled_code() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo is not None and bool(dynamo.counters["stats"]["unique_graphs"])
