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
    """Records each `fit` to `path`, with the options of `Recorder`.

    A step is one update with all its micro-batches, and its number is `trainer.global_step` as it begins.
    """

    def __init__(self, path: str | os.PathLike[str] = "run.h5", **options: Any) -> None:
        self._driver = Driver(path, options)
        self._global_step = 0
        self._has_updated = False
        self._hooks: list[Any] = []

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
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
        self._driver.pause()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._driver.resume()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop(exception)

    def _note_update(self, *hook_arguments: object) -> None:
        self._has_updated = True

    def _stop(self, error: BaseException | None) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._driver.stop(error)


def _has_no_optimizer(trainer: Any) -> bool:
    """Lightning stands in an optimizer without parameters for a module that configures none."""
    return not any(group["params"] for optimizer in trainer.optimizers for group in optimizer.param_groups)
