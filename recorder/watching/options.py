"""The options of `watch`, where they differ from a Recorder's."""

from collections.abc import Callable
from dataclasses import dataclass

from recorder.options import Options


@dataclass(frozen=True)
class WatchOptions(Options):
    on_bad: str | Callable[..., object] = "raise"
    eager: bool = True
    save_state: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.save_state, bool):
            raise TypeError(f"`save_state` must be True or False, not {self.save_state!r}")
        if self.watch:
            raise ValueError("`watch=True` is an option of `Recorder`; `recorder.watch` always watches")
        if self.keep_last is not None:
            raise ValueError("`watch` records no healthy steps, so `keep_last` has none to keep; use a Recorder")

    def records(self, step: int) -> bool:
        return True  # whatever `watch` runs under the recorder is kept

    def asks_for(self, step: int) -> bool:
        """Whether a step is recorded even if it is healthy."""
        if self.window is None and self.every == 1:
            return self.break_op is not None and self.break_op[0] == step
        return super().records(step)
