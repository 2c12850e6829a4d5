"""Runs a replay on a thread of its own, for a clean stack and modes, while the program waits."""

import _thread
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TypeVar

import torch
from torch.distributed.utils import _to_kwargs
from torch.nn.parallel import DistributedDataParallel

from recorder.internals.eagerness import Eagerness
from recorder.internals.patches import Patches
from recorder.internals.signals import ENDING_SIGNALS
from recorder.loop.loop import Loop
from recorder.stacks import stand_ins
from recorder.taping.frameworks import bypass_deepspeed
from recorder.taping.shield import Refused, Shield

Result = TypeVar("Result")


class Stage:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop  # the session's, which follows only replays
        self._thread: int | None = None
        self._is_interrupted = self.stays_compiled = False
        self._shield: Shield | None = None

    def run(self, work: Callable[[], Result], *, stays_compiled: bool = False) -> Result:
        """Raises what `work` raises. Ctrl-C ends it early, but reaches the program only once all is put back."""
        self.stays_compiled = stays_compiled
        done, outcome = _thread.allocate_lock(), list[Any]()
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        in_backward = torch._C._current_graph_task_id() != -1

        def perform() -> None:
            try:
                torch._C._set_multithreading_enabled(not in_backward)  # the device's thread may be the one that waits
                outcome[:] = self._perform(work, stream), None
            except BaseException as error:
                outcome[:] = None, error
            finally:
                done.release()

        done.acquire()
        self._is_interrupted, stand_ins.waiting[:] = False, [sys._getframe()]
        try:
            with _signals_held():
                self._start_and_wait(perform, done)
        finally:
            stand_ins.waiting.clear()
        result: Result = outcome[0]
        if outcome[1] is not None:
            raise outcome.pop()
        return result

    @contextmanager
    def shield(
        self, *, clears_gradients: bool, is_on_all_ranks: bool = False, is_optional: bool = False
    ) -> Iterator[Shield]:
        try:
            with Shield(
                self._checkpoint,
                clears_gradients=clears_gradients,
                is_on_all_ranks=is_on_all_ranks,
                is_optional=is_optional,
            ) as self._shield:
                yield self._shield
        finally:
            self._shield, self._loop.scalers.update_will_follow = None, False

    def keep(self, used: object) -> None:
        """For a module or an optimizer that a box calls, of which the tape may know nothing."""
        if (
            self._shield is not None
            and self.is_this_thread()
            and isinstance(used, torch.nn.Module | torch.optim.Optimizer)
        ):
            self._shield.keep(used)

    def is_this_thread(self) -> bool:
        return _thread.get_ident() == self._thread

    def _start_and_wait(self, perform: Callable[[], None], done: _thread.LockType) -> None:
        try:
            _start(perform)
            done.acquire()
        except Refused:
            raise
        except BaseException:
            self._is_interrupted = True
            # A second Ctrl-C gives up on a replay that is stuck in the program's own code.
            while not done.acquire(timeout=0.1) and self._thread is not None:
                pass
            raise

    def _checkpoint(self) -> None:
        if self._is_interrupted:
            raise Refused("the program was interrupted")

    def _perform(self, work: Callable[[], Result], stream: "torch.cuda.Stream | None") -> Result:
        self._thread = _thread.get_ident()
        self._loop.follow_this_thread()
        with ExitStack() as stack:
            stack.callback(setattr, self, "_thread", None)
            stack.callback(self._loop.close)
            if stream is not None:
                torch.cuda.set_stream(stream)
                torch.cuda.synchronize()  # another stream may still be filling a batch
                stack.callback(torch.cuda.synchronize)
            stack.enter_context(redirect_stdout(_Muted(sys.stdout, self)))
            stack.enter_context(redirect_stderr(_Muted(sys.stderr, self)))
            if "torch._dynamo" in sys.modules:
                eagerness = Eagerness(True, "eager_on_recompile" if self.stays_compiled else "force_eager")
                stack.callback(eagerness.remove)
                eagerness.install()
            patches = Patches()
            stack.callback(patches.undo)
            patches.apply(DistributedDataParallel, "forward", _forward_alone)
            bypass_deepspeed(patches)
            patches.apply(logging.Logger, "handle", self._muted(logging.Logger.handle))
            torch._C._set_graph_executor_optimize(False)  # on this thread, or TorchScript would count the run
            return work()

    def _muted(self, handle: Callable[..., None]) -> Callable[..., None]:
        return lambda *args: None if self.is_this_thread() else handle(*args)


def _start(perform: Callable[[], None]) -> None:
    """Not through `threading`, whose frames would show in every stack."""
    try:
        _thread.start_new_thread(perform, ())
    except RuntimeError as error:
        raise Refused(f"no thread could be started for it ({error})") from None


@contextmanager
def _signals_held() -> Iterator[None]:
    """A handler may save a checkpoint, and must not find the run rewound."""
    if sys.platform == "win32":
        yield
        return
    held = {number for number in signal.valid_signals() - {signal.SIGINT} if callable(signal.getsignal(number))}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, held | ENDING_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Muted:
    """Drops what the replay prints, and passes on what other threads do."""

    def __init__(self, stream: Any, stage: Stage) -> None:
        self._stream, self._stage = stream, stage

    def write(self, text: str) -> Any:
        return len(text) if self._stage.is_this_thread() else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _forward_alone(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    """Without this the reducer would be made ready, and the backward pass would wait for the other ranks."""
    if wrapper.device_ids:
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        (args, *_), (kwargs, *_) = _to_kwargs(args, kwargs, device, False)
    return wrapper.module(*args, **kwargs)
