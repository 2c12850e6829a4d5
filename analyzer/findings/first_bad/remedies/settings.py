"""An optimizer's setting that is itself an inf or a nan."""

import math

from analyzer.reading.model import Op
from analyzer.reading.step import Step
from analyzer.words import number
from recorder.rules.facts import Cause

_NAMES = {"lr": "the learning rate"}


def broken_setting(step: Step, op: Op) -> Cause | None:
    """For an op of an update that was given such a number."""
    update = next((note.facts for note in step.notes("update") if note.op > op.index), None)
    if update is None or op.phase != "optimizer":
        return None
    for group in update["groups"]:
        for key, setting in group.items():
            if math.isnan(float(setting)) or (key in _NAMES and math.isinf(float(setting))):
                explanation = f"{_NAMES.get(key, f'the setting `{key}`')} is {number(float(setting))}"
                remedy = f"correct the schedule or code that sets `{key}` of `{update['optimizer']}` for step {op.step}"
                return Cause("literal", explanation, f"{remedy}; it may have run past its planned end")
    return None
