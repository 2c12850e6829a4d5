"""The tables of a trace, shared by the journal and the sealed file. docs/trace-format.md explains each column.

Rows belong to a step and refer to each other by their index within that step. So a step can be dropped or lost
without shifting any other, and the structure of a training loop repeats byte for byte and compresses to nearly nothing.
Only string ids and storage ids span steps.
"""

from enum import IntEnum, IntFlag
from typing import Final

import numpy as np

FORMAT_NAME: Final = "nananalyze"
FORMAT_VERSION: Final = 2

NO_ROW: Final = -1
NO_TEXT: Final = 0  # the id of the empty string, which is never written
PROJECTIONS: Final = 4
SAMPLES: Final = 3


class Phase(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    OPTIMIZER = 2


class Kind(IntFlag):
    """The non-finite classes that a value holds."""

    NAN = 1
    POS_INF = 2
    NEG_INF = 4


class OpFlag(IntFlag):
    GRAD_ENABLED = 1
    EXPECTED = 2  # inside `recorder.expected()`
    RAISED = 4  # the op raised, so it has no outputs
    ACCUMULATES = 8  # the engine's sum of gradients, after the op's node has returned
    SCALES_LOSS = 16  # inside `GradScaler.scale`
    OWN_STACK = 32  # a backward op that the user's code ran: a custom backward, a hook or a recomputation
    RERUN = 64  # of a compiled region's graph, run again op by op; it is no part of the run


class OperandFlag(IntFlag):
    READ = 1  # the op reads the elements, not only the shape
    WRITTEN = 2  # an input that the op overwrites, or an output whose elements it made (so not a view)
    REQUIRES_GRAD = 4  # inputs only: an output has no autograd state yet when it is seen


class ValueFlag(IntFlag):
    OUTSIDE = 1  # no recorded op made this version of the storage
    UNWRITTEN = 2  # allocated, as by `empty`, and not yet written
    REORDERED = 4  # the summary of `like` holds, but for its fingerprint, projections and samples
    PARAMETER = 8  # first seen as an `nn.Parameter`
    NAMED = 16  # the name was given by the user
    PENDING = 32  # a collective will write it later


class Role(IntEnum):
    ROOT = 0
    RESULT = 1
    PARAMETER = 2
    GRADIENT = 3
    STATE = 4
    BUFFER = 5


class MarkFlag(IntFlag):
    REQUIRES_GRAD = 1
    NOT_LEAF = 2
    NESTED = 4  # the root of a backward pass that runs inside another
    BEFORE_UPDATE = 8  # as the optimizer found it
    AFTER_UPDATE = 16  # as the optimizer left it


class StepFlag(IntFlag):
    COMMITTED = 1  # without it, a crash cut the step short
    RAISED = 2
    TAIL = 4  # ops after the last step, which do not count as one
    DAMAGED = 8  # a part was lost, so the step has no rows


SUMMARY: Final = np.dtype(
    [
        ("nan", "<i8"),
        ("pos_inf", "<i8"),
        ("neg_inf", "<i8"),
        ("zero", "<i8"),
        ("min", "<f8"),  # this and the next three are over the finite elements, and nan if there are none
        ("max", "<f8"),
        ("mean", "<f8"),
        ("rms", "<f8"),
        ("fingerprint", "<u8"),
        *[(f"projection{index}", "<f8") for index in range(PROJECTIONS)],
        *[(f"sample{index}", "<f8") for index in range(SAMPLES)],
    ]
)

NOTE: Final = np.dtype([("kind", "<u4"), ("op", "<i4"), ("text_size", "<u4"), ("data_size", "<u8")])
BYTES: Final = np.dtype([("byte", "u1")])

STEP_TABLES: Final[dict[str, np.dtype[np.void]]] = {
    "ops": np.dtype(
        [
            ("operator", "<u4"),
            ("arguments", "<u4"),
            ("stack", "<u4"),
            ("module", "<u4"),
            ("node", "<i4"),
            ("inputs", "<u4"),  # the op owns the next `inputs + outputs` rows of `operands`
            ("outputs", "<u4"),
            ("scalars", "<u4"),  # and this many rows of `scalars`
            ("phase", "u1"),
            ("flags", "u1"),
        ]
    ),
    "operands": np.dtype([("value", "<i4"), ("flags", "u1")]),
    "scalars": np.dtype([("number", "<f8")]),
    "values": np.dtype(
        [
            ("storage", "<i8"),
            ("version", "<u4"),  # how many writes the storage had seen
            ("layout", "<u4"),
            ("offset", "<i8"),
            ("like", "<i4"),  # a value with the same elements, whose summary serves for this one
            ("name", "<u4"),
            ("flags", "u1"),
        ]
    ),
    "summaries": np.dtype([("value", "<i4"), *SUMMARY.descr]),
    "generators": np.dtype([("op", "<i4"), ("digest", "<u8")]),
    "nodes": np.dtype(
        [
            ("name", "<u4"),
            ("sequence", "<i8"),
            ("steps_back", "<i4"),  # the forward op ran this many steps earlier
            ("forward_op", "<i4"),
            ("stack", "<u4"),  # the forward op's, since its step may not be kept
            ("module", "<u4"),
            ("leaf", "<i4"),  # the value whose gradient an `AccumulateGrad` collects
        ]
    ),
    "edges": np.dtype([("node", "<i4"), ("slot", "<u4"), ("target", "<i4"), ("target_slot", "<u4")]),
    "gradients": np.dtype([("node", "<i4"), ("emitted", "u1"), ("slot", "<u4"), ("value", "<i4")]),
    "marks": np.dtype(
        [
            ("position", "<i4"),  # how many ops of the step had run
            ("role", "u1"),
            ("name", "<u4"),
            ("value", "<i4"),  # NO_ROW for a gradient that is None
            ("optimizer", "<u4"),
            ("flags", "u1"),
        ]
    ),
    # Rare or irregular facts. A note owns the next `text_size` bytes of JSON and `data_size` bytes of data.
    "notes": NOTE,
    "note_text": BYTES,
    "note_data": BYTES,
}

# Facts about the whole run (set-up, source files, gaps, an exception) are notes that belong to no step.
RUN_TABLES: Final[dict[str, np.dtype[np.void]]] = {
    "run_notes": NOTE,
    "run_note_text": BYTES,
    "run_note_data": BYTES,
}

# Only in a sealed file. `steps` gives, for each step, how many rows it has in each of STEP_TABLES.
INDEX_TABLES: Final[dict[str, np.dtype[np.void]]] = {
    "steps": np.dtype([("number", "<i8"), ("flags", "u1"), *[(name, "<i8") for name in STEP_TABLES]]),
    "strings": np.dtype([("id", "<u4"), ("size", "<u4")]),
    "string_text": BYTES,
}


def sample_positions(numel: int) -> tuple[int, ...]:
    """The row-major positions of a summary's samples, spread so that they seldom share a row or a column."""
    return tuple(numel * share // 1009 for share in (131, 523, 887))
