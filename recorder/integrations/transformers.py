"""`Trainer(..., callbacks=[RecorderCallback("run.h5")])`, for transformers."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import TYPE_CHECKING, Any

from recorder.capture.variables import frames_from, locals_of
from recorder.integrations.driving import Driver

if TYPE_CHECKING:

    class TrainerCallback: ...  # checking types must not need the library

else:
    from transformers import TrainerCallback

# No event tells a callback of an exception, so these methods of the trainer are wrapped. Older versions lack the first.
_GUARDED_METHODS = ("_run_epoch", "training_step")


class RecorderCallback(TrainerCallback):
    """Records each `train` to `path`, with the options of `Recorder`.

    A step is one update with all its micro-batches, and its number is `state.global_step` as it begins.
    """

    def __init__(self, path: str | os.PathLike[str] = "run.h5", **options: Any) -> None:
        self._driver = Driver(path, options)
        self._patches = ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop(None)
        self._driver.start(state.global_step)
        trainer = _calling_trainer()
        for name in _GUARDED_METHODS:
            if hasattr(trainer, name):
                self._guard(trainer, name)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.begin_step(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.end_step()
        self._pause_for_evaluation(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._pause_for_evaluation(control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.resume()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.pause()  # a second evaluation set, or an evaluation that a later callback asked for

    def on_predict(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.resume()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop(None)

    def _pause_for_evaluation(self, control: Any) -> None:
        if control.should_evaluate:
            self._driver.pause()

    def _guard(self, trainer: Any, name: str) -> None:
        method: Callable[..., Any] = getattr(trainer, name)

        @wraps(method)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except BaseException as error:
                self._stop(error)
                raise

        if name in vars(trainer):
            self._patches.callback(setattr, trainer, name, method)
        else:
            self._patches.callback(vars(trainer).pop, name, None)
        setattr(trainer, name, guarded)

    def _stop(self, error: BaseException | None) -> None:
        self._patches.close()
        self._driver.stop(error)


def _calling_trainer() -> object:
    """Events do not say which trainer sent them."""
    owners = (locals_of(frame).get("self") for frame in frames_from(sys._getframe(1)))
    return next((owner for owner in owners if hasattr(type(owner), "training_step")), None)
