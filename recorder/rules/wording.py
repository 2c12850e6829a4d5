"""How a meeting is put into words, in the run's log and in the analyzer's answer alike."""

from recorder.rules.harm import CHOICES, How

_PHRASES = {
    How.REFUSED: "`{name}` raised on it",
    How.RAISED: "`{name}` was raised over it",
    How.CAUGHT: "an exception, later caught, was raised over it",
    How.EXITED: "the program exited over it",
    How.TESTED: "tested",
    How.COMPARED: "compared by `{name}`",
    How.DECIDED: "`{name}` chose from it",
    How.CAST: "cast to integers",
    How.READ: "read by `.{name}()`",
    How.PRINTED: "printed",
    How.SAVED: "saved",
    How.RETURNED: "returned as `{name}`",
    How.LEFT: "left in `{name}`",
}

_TARGETS = {
    "loss": "a loss that was never trained on",
    "gradient": "a gradient",
    "output": "a model's output",
    "exception": "a check",
}


def what_it_reached(role: str, how: How) -> str:
    if how is How.REFUSED:
        return "an op that refuses it"
    return "a decision" if role == "output" and how in CHOICES else _TARGETS[role]


def how_met(how: How, name: str, place: str) -> str:
    """`multinomial` raised on it at sample.py:31"""
    phrase = _PHRASES[how].format(name=name)
    return phrase if how in (How.RETURNED, How.LEFT) else f"{phrase} at {place}"
