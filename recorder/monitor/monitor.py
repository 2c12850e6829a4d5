"""What every way in does about a bad step: the ranks agree on it, and `on_bad` answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from recorder.capture.gate import Gate
from recorder.monitor.announcer import Announcer
from recorder.monitor.debugger import open_debugger
from recorder.monitor.harm import BadStep, Harm
from recorder.monitor.holding import Hold
from recorder.monitor.votes import Votes
from recorder.options import RESPONSES, Options
from recorder.sink import Sink


@dataclass(eq=False)
class Monitor:
    options: Options
    gate: Gate
    sink: Sink
    _save_step: Callable[[int], None]

    def __post_init__(self) -> None:
        self.votes = Votes(self.sink, self.options.rank_timeout)
        self.announcer = Announcer(self._save_step)
        self.hold = Hold()
        self._has_passed_limit = self._all_ranks_raise = False

    def report(self, harm: Harm, remarks: Sequence[str] = ()) -> BadStep:
        if harm.kind == "large" and not self._has_passed_limit:  # so that `first-bad` applies `above` unasked
            self._has_passed_limit = True
            self.gate.safely(self.sink.write_note, "limit", {"above": self.options.above})
        return BadStep(harm, self.sink.given_path, self.options.above, tuple(remarks), self.sink.shell_path)

    def tell_of_meeting(self, step: int, news: str) -> None:
        self.announcer.announce_meeting(step, news, self.sink.shell_path)

    def respond(
        self,
        bad_step: BadStep,
        close: Callable[[], None],
        *,
        is_agreed: bool,
        is_last_poll: bool,
        instead_of_skipping: BadStep | None,
        debug: Callable[[], None] = open_debugger,
    ) -> str:
        """Returns "skip" or "continue", or calls `close` and raises. `is_agreed` says that every rank is here too."""
        with self.gate.paused():
            response = self._ask(bad_step)
            if is_agreed and callable(self.options.on_bad):
                response = self.votes.agree_on(response, last=is_last_poll)
            if response == "pdb":
                self.announcer.announce(bad_step, response)
                debug()
                response = "skip"
        if response == "skip" and instead_of_skipping is not None:
            response, bad_step = "raise", instead_of_skipping
        if response == "raise":
            self._all_ranks_raise = is_agreed
            close()
            raise bad_step
        self.announcer.announce(bad_step, response)
        return response

    def wait_until_all_have_sealed(self) -> None:
        """A launcher kills all ranks once one has raised."""
        if self._all_ranks_raise:
            self._all_ranks_raise = False
            self.votes.any(False)

    def _ask(self, bad_step: BadStep) -> str:
        """A function given as `on_bad` may return one of RESPONSES; anything but a text is "continue"."""
        on_bad = self.options.on_bad
        answer = on_bad(bad_step) if callable(on_bad) else on_bad
        if isinstance(answer, str) and answer not in RESPONSES:
            raise ValueError(f"the `on_bad` function must return None or one of {', '.join(RESPONSES)}, not {answer!r}")
        return answer if isinstance(answer, str) else "continue"
