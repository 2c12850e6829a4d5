"""Tells the user of bad steps while the run goes on."""

import sys
from collections.abc import Callable
from pathlib import Path

from recorder.monitor.harm import BadStep
from recorder.paths import first_bad_command
from recorder.tracefile import messages

_STEPS_ALWAYS_ANNOUNCED = 10


class Announcer:
    """Prints bad steps, ever more rarely, so that a ruined run does not flood its log."""

    def __init__(self, save: Callable[[int], None]) -> None:
        self._save = save  # puts a step on disk, since the program may not outlive the message
        self._count = 0
        self._last_continued: int | None = None

    def announce(self, bad_step: BadStep, response: str) -> None:
        if response == "continue":
            previous, self._last_continued = self._last_continued, bad_step.step
            if previous == bad_step.step - 1:
                return
        self._count += 1
        if self._count <= _STEPS_ALWAYS_ANNOUNCED or self._count.bit_count() == 1 or response == "pdb":
            outcome = {"skip": "skipping", "continue": "continuing", "pdb": "stopping"}[response]
            tally = f" (bad step number {self._count})" if self._count > _STEPS_ALWAYS_ANNOUNCED else ""
            self._save(bad_step.step)
            say(f"{outcome}{tally}: {bad_step}")

    def announce_meeting(self, step: int, news: str, path: Path) -> None:
        """For harm that `on_bad` does not act on. Each comes once for its line, so none is left out."""
        self._save(step)
        say(f"step {step} went bad: {news}\nnext: {first_bad_command(path)}")


def say(message: str) -> None:
    if messages.is_muted:
        return
    try:
        print(f"nananalyze: {message}", file=sys.stderr, flush=True)
    except (OSError, ValueError):  # a closed log must not end the run
        return
