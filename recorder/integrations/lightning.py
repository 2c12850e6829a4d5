"""`Trainer(callbacks=[RecorderCallback("run.h5")])`, for `lightning` and `pytorch_lightning` alike."""

import os
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from recorder.integrations.driving import Driver

if TYPE_CHECKING:

    class Callback: ...  # checking types must not need the library

elif "lightning" not in sys.modules and ("pytorch_lightning" in sys.modules or not find_spec("lightning")):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback


class RecorderCallback(Callback):
    """Records each `fit`, `validate`, `test` and `predict`, with the options of `Recorder`.

    A step is one update with all its micro-batches, and its number is `trainer.global_step` as it begins.
    """

    def __init__(self, path: str | os.PathLike[str] = "run.h5", **options: Any) -> None:
        self._driver = Driver(path, options)
        self._global_step = 0
        self._has_updated = self._has_checked_sanity = False
        self._hooks: list[Any] = []

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._driver.start(trainer.global_step)
        self._has_checked_sanity = True

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._has_checked_sanity:
            self._driver.start(trainer.global_step)
        if not pl_module.automatic_optimization:  # `global_step` misses the updates of a raw optimizer
            self._hooks = [optimizer.register_step_post_hook(self._note_update) for optimizer in trainer.optimizers]

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._global_step, self._has_updated = trainer.global_step, False
        self._driver.begin_step(trainer.global_step)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        never_updates = not pl_module.automatic_optimization and _has_no_optimizer(trainer)
        if trainer.global_step != self._global_step or self._has_updated or never_updates:
            self._driver.end_step()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit":
            self._driver.begin_batch(trainer.global_step)
        else:
            self._driver.start_stage(trainer.state.fn.value)

    def on_validation_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._driver.stage is not None:
            self._driver.begin_step(None)

    def on_validation_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *args: Any, **kwargs: Any) -> None:
        self._driver.hand_over("outputs", outputs)
        self._driver.end_batch()
        if self._driver.stage is None:  # at once, so that loading the next batch is a part of it
            self._driver.begin_batch(trainer.global_step)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        for name, metric in trainer.callback_metrics.items():
            self._driver.hand_over(name, metric)
        self._driver.end_batch()
        if self._driver.stage is not None:
            self._stop(None)

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end
    on_test_end = on_predict_end = on_validation_end

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._stop(None)  # a `fit` may end after its sanity check

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop(exception)

    def _note_update(self, *hook_arguments: object) -> None:
        self._has_updated = True

    def _stop(self, error: BaseException | None) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._has_checked_sanity = False
        self._driver.stop(error)


def _has_no_optimizer(trainer: Any) -> bool:
    """Lightning stands in an optimizer without parameters for a module that configures none."""
    return not any(group["params"] for optimizer in trainer.optimizers for group in optimizer.param_groups)
