"""`Trainer(..., callbacks=[RecorderCallback("run.h5")])`, for transformers."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

from recorder.integrations.driving import Driver
from recorder.stacks.frames import locals_of
from recorder.stacks.variables import frames_from
from recorder.tracefile.messages import warn

if TYPE_CHECKING:

    class TrainerCallback: ...  # checking types must not need the library

else:
    from transformers import TrainerCallback

# No event tells a callback of an exception, so these methods of the trainer are wrapped. Older versions lack the first.
_GUARDED_METHODS = ("_run_epoch", "training_step")


class RecorderCallback(TrainerCallback):
    """Records each `train`, `evaluate` and `predict`, with the options of `Recorder`.

    A step is one update with all its micro-batches, and its number is `state.global_step` as it begins.
    """

    def __init__(self, path: str | os.PathLike[str] = "run.h5", **options: Any) -> None:
        self._driver = Driver(path, options)
        self._patches = ExitStack()
        self._is_evaluating = False

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._follow_evaluation(_calling_trainer())

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop(None)
        self._driver.start(state.global_step)
        trainer = _calling_trainer()
        self._follow_evaluation(trainer)
        for name in _GUARDED_METHODS:
            if hasattr(trainer, name):
                self._guard(trainer, name)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.begin_step(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._driver.end_step()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self._is_evaluating and self._follow_evaluation(_calling_trainer()):
            warn("this evaluation is not recorded; pass the callback to `Trainer` instead of `add_callback`")
        if self._is_evaluating:
            self._driver.begin_batch(state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stop(None)

    def _follow_evaluation(self, trainer: Any) -> bool:
        """No event comes before an evaluation's first batch, so its loop is wrapped. False if it was already."""
        loop = getattr(trainer, "evaluation_loop", None)
        if loop is None or getattr(loop, "func", None) == self._evaluate:
            return False
        trainer.evaluation_loop = partial(self._evaluate, trainer, loop)
        return True

    def _evaluate(self, trainer: Any, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self not in trainer.callback_handler.callbacks:
            return loop(*args, **kwargs)
        if not self._driver.is_running:
            callers = {frame.f_code.co_name for frame in frames_from(sys._getframe())}
            self._driver.start_stage("predict" if "predict" in callers else "evaluate")
        self._is_evaluating = True
        try:
            self._driver.begin_batch(trainer.state.global_step)
            output = loop(*args, **kwargs)
        except BaseException as error:
            self._stop(error)
            raise
        finally:
            self._is_evaluating = False
        self._driver.end_batch()
        if self._driver.stage is not None:
            self._stop(None)
        return output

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
