"""One recording: wires the parts of the capture together, and keeps their faults away from the run."""

import os
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock, get_ident
from types import FrameType
from typing import Any

import torch

from recorder import stats
from recorder.capture.devices import BatchedMarks, BatchedObserver
from recorder.capture.evidence.evidence import Evidence
from recorder.capture.evidence.holds import BatchedEvidence
from recorder.capture.fastpath.native import use_twins
from recorder.capture.hooks.autograd import Autograd
from recorder.capture.hooks.collectives import Collectives
from recorder.capture.hooks.cuda_graphs import CudaGraphs
from recorder.capture.hooks.observer import Observer
from recorder.capture.hooks.optimizers import Optimizers
from recorder.capture.hooks.regions import Regions
from recorder.capture.ledger.backlog import BatchedValues, batches_are_needed
from recorder.capture.ledger.calls import Call
from recorder.capture.ledger.modules import Modules
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.sites import Sites
from recorder.capture.ledger.values import Values
from recorder.capture.steps.keeper import Keeper
from recorder.capture.steps.marks import Marks
from recorder.capture.trails.births import Pins
from recorder.capture.trails.meetings import Meetings
from recorder.capture.trails.passages import Setting
from recorder.capture.trails.trails import Trails
from recorder.capture.trails.trained import Trained
from recorder.internals.dispatch import Mode
from recorder.internals.eagerness import Eagerness
from recorder.internals.private import Unobserved, is_unobserved, never_compiled
from recorder.loop.listener import Listener
from recorder.loop.readouts import Readouts
from recorder.loop.scalers import Scalers
from recorder.loop.steps import Steps
from recorder.options import Options
from recorder.rules.harm import How
from recorder.setup import describe_setup
from recorder.sink import Sink
from recorder.stacks.sources import Sources
from recorder.stacks.variables import variable_name
from recorder.tracefile.messages import warn
from recorder.tracefile.schema import OpFlag, Phase, StepFlag, ValueFlag
from recorder.tracefile.strings import Strings

_MAX_MESSAGES = 20
# Not a `WeakSet`, whose callback is Python code and swallows a Ctrl-C that lands in it.
_sessions: "set[weakref.ref[Session]]" = set()


class Session:
    def __init__(self, sink: Sink, strings: Strings, options: Options) -> None:
        self.sink = sink
        self.strings = strings
        self.options = options
        self.lock = RLock()  # autograd runs a thread for each device
        self.is_recording = False
        self.is_closed = False
        self.expected_depth = 0
        self.rows = Rows(strings, options.first_step)
        self.values = (BatchedValues if batches_are_needed() else Values)(self.rows, variable_name, options.keep_data)
        self.modules = Modules(strings, self.values)
        self.sources = Sources(strings, sink.write_note, options.keep_source)
        self._eagerness = Eagerness(options.eager)
        self.sites = Sites(self.sources, self.modules, self._eagerness.warn_if_compiled)
        self.values.report_failure = self._report_unmeasured
        self.trained = Trained(self.sources.line_of)
        self.meetings = Meetings(self.rows, self.sources, self.trained, lambda: self.keeps_step, self._deliver_safely)
        self._pins = Pins(options.first_step)
        self.trails = Trails(self.rows, self.values, self._pins, self.trained, self.meetings, self._setting_of)
        self.marks, self.evidence, self.observer = self._parts_that_read_summaries()
        self.keeper = Keeper(sink, self.rows, self.values, self.evidence, self.trails, self._pins)
        self._readouts = Readouts(self._note_readout)
        self.autograd = Autograd(self)
        self.optimizers = Optimizers(self)
        self.scalers = Scalers(self)
        self.listener = Listener()
        self.keeps_step = options.records(options.first_step)
        self.before_op: Callable[[str], None] | None = None  # gets the op's name; what it raises reaches the program
        self.before_every_op: Callable[[str], None] | None = None  # what `before_op` goes back to after an interrupt
        self.steps = Steps(self.end_step, lambda: self.autograd.depth > 0)
        self.collectives = Collectives(self)
        self.regions = Regions(self)
        self.cuda_graphs = CudaGraphs(self)
        use_twins(self)
        self.mode = Mode(self.observer.handle)
        self._is_flushing = False
        self._last_step = options.first_step - 1
        self._thread = get_ident()
        self._messages: defaultdict[str, set[str]] = defaultdict(set)
        self._has_warned = self._has_passed_limit = False
        self._noted_error: int | None = None  # its id, since its traceback holds the step's tensors
        _sessions.add(weakref.ref(self, _sessions.discard))
        stats.announce_backend()
        self.safely(self._write_setup)

    def _parts_that_read_summaries(self) -> tuple[Marks, Evidence, Observer]:
        rows, values, options = self.rows, self.values, self.options
        if not isinstance(values, BatchedValues):
            evidence = Evidence(rows, values, options, self.report_remark)
            return Marks(rows, values, self.modules, self.trails, options.above), evidence, Observer(self)
        values.report_fault = self.report_fault
        self.meetings.see_every_op()
        evidence = BatchedEvidence(rows, values, options, self.report_remark)
        return (
            BatchedMarks(rows, values, self.modules, self.trails, options.above),
            evidence,
            BatchedObserver(self, values, evidence),
        )

    def open(self) -> None:
        """Starts following updates on this thread, which is all that a step that is not recorded needs."""
        self._thread = get_ident()
        self.optimizers.install()
        self.scalers.install()

    def release(self) -> None:
        """Leaves no hook or patch behind. Called from inside an op, a backward pass or an update, it needs another."""
        self.detach()
        self.optimizers.remove()
        self.scalers.remove()

    def attach(self) -> None:
        """Starts seeing ops."""
        self.detach()  # Ctrl-C may have cut the last call of either short
        self.values.distrust()
        self.autograd.install()
        self.regions.install()
        self.cuda_graphs.install()
        self._readouts.install()
        self._eagerness.install()
        self.mode.enter()
        self.is_recording = True

    def detach(self) -> None:
        self.is_recording = False
        self.regions.remove()
        self.collectives.remove()
        self.cuda_graphs.remove()
        self.autograd.remove()
        self._readouts.remove()
        if torch._C._current_graph_task_id() == -1:  # the engine would put the mode back
            self.mode.leave()
        self._eagerness.remove()

    def follow_window(self) -> None:
        """Call between steps, outside any op."""
        if self.keeps_step != self.is_recording and self.owns_this_thread():
            self.attach() if self.keeps_step else self.detach()

    def follow_window_after_update(self) -> None:
        """Without explicit steps, the next one begins inside an op, where the mode cannot be switched."""
        if not self.steps.end_is_due or not self.owns_this_thread():
            return
        if self.options.records(self.rows.step + 1):
            if not self.is_recording:
                self.attach()
        elif not self.scalers.update_will_follow:
            self.safely(self.end_step)
            self.follow_window()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For the user's own code that is no part of the run, such as what they type into the debugger."""
        was_recording, self.is_recording = self.is_recording, False
        try:
            yield
        finally:
            self.is_recording = was_recording and not self.is_closed

    def interrupt_next_op(self, action: Callable[[], None]) -> None:
        def interrupt(operator: str) -> None:
            self.before_op = self.before_every_op
            action()

        self.before_op = interrupt

    def owns_this_thread(self) -> bool:
        return not self.is_closed and get_ident() == self._thread

    def sees_this_thread(self) -> bool:
        """Another thread's training is not recorded, but autograd's own workers are."""
        return self.is_recording and (get_ident() == self._thread or self.mode.is_active())

    @never_compiled
    def safely(self, action: Callable[..., object], *args: Any) -> None:
        """Runs the recorder's own code so that neither its ops nor its errors reach the run."""
        if self.is_closed:
            return
        try:
            self._run_unobserved(action, args)
        except Exception as error:
            self.report_fault(error)

    def _run_unobserved(self, action: Callable[..., object], args: tuple[Any, ...]) -> None:
        with self.lock, Unobserved():
            action(*args)

    def report_fault(self, error: Exception) -> None:
        if self.is_closed:  # a signal handler closed the trace under the code that it interrupted
            return
        if os.environ.get("NANANALYZE_TRACEBACK"):
            traceback.print_exception(error)
        reason = _reason(error)
        self.report_gap(f"the recorder failed in step {self.rows.step} ({reason})", once_for=reason)
        if not self._has_warned:
            self._has_warned = True
            warn(f"the recorder failed ({reason}); training goes on, and the trace will have a gap")

    def _report_unmeasured(self, error: Exception) -> None:
        reason = _reason(error)
        self.report_gap(f"a tensor could not be measured in step {self.rows.step} ({reason})", once_for=reason)

    def report_gap(self, message: str, once_for: str | None = None) -> None:
        """Notes something that the trace lacks and that could change an answer."""
        self._report("gap", message, once_for or message)

    def note_limit_passed(self) -> None:
        """So that `first-bad` applies `above` without being told."""
        if not self._has_passed_limit:
            self._has_passed_limit = True
            self.sink.write_note("limit", {"above": self.options.above})

    def report_remark(self, message: str) -> None:
        self._report("remark", message, message)

    def report_unseen(self, message: str) -> None:
        """A remark that `first-bad` repeats, since it narrows what a clean answer means."""
        self._report("unseen", message, message)

    def _report(self, kind: str, message: str, key: str) -> None:
        if key not in (said := self._messages[kind]) and len(said) < _MAX_MESSAGES:
            said.add(key)
            self.sink.write_note(kind, {"message": message})

    def give_name(self, target: torch.Tensor | torch.nn.Module, name: str) -> None:
        if isinstance(target, torch.nn.Module):
            self.modules.give_name(target, name)
            return
        is_parameter = isinstance(target, torch.nn.Parameter)
        flags = ValueFlag.NAMED | ValueFlag.PARAMETER if is_parameter else ValueFlag.NAMED
        self.values.give_name(target, self.strings.id_of(name), flags)
        node: Any = target.grad_fn
        facts = {
            "name": name,
            "value": self.values.read(target).index,
            "requires_grad": target.requires_grad,
            "leaf": target.is_leaf,
            "sequence": None if node is None else node._sequence_nr(),
            "slot": target.output_nr,
        }
        self.rows.add_note("name", self.rows.op_count, facts)

    def _note_readout(self, how: How, tensor: torch.Tensor, name: str, result: object, caller: FrameType) -> None:
        if caller.f_globals.get("__name__") != "copy":  # which takes a tensor apart as pickle does
            self.read_out(how, tensor, name)

    @never_compiled
    def read_out(self, how: How, tensor: torch.Tensor, name: str) -> None:
        """The program takes the tensor's elements out of torch, in a way that runs no op."""
        if self.is_recording and self.mode.is_active() and not is_unobserved():
            self.safely(self.trails.read_out, how, tensor, name)
            self.safely(self.meetings.after_op)

    def _setting_of(self, call: Call) -> Setting:
        in_backward = self.autograd.depth > 0
        is_scaling = call.site.flags & OpFlag.SCALES_LOSS != 0
        on_gradients = self.scalers.update_will_follow and (in_backward or call.site.phase == Phase.OPTIMIZER)
        return Setting(self.expected_depth > 0, in_backward, is_scaling or on_gradients)

    def _deliver_safely(self) -> None:
        self.safely(self._deliver)

    def _deliver(self) -> None:
        new, self.meetings.new = self.meetings.new, []
        for met in new:
            if met.role is None:
                self.keeper.want(is_harm=False)
            else:
                self.listener.met(met)

    def save_step(self, number: int) -> None:
        """Call before the user is told that a step went bad. One that has ended is on disk already."""
        if number == self.rows.step and self.keeps_step and not self._is_flushing:
            self._is_flushing = True
            self.keeper.save_now()
            self._is_flushing = False

    def begin_batch(self) -> None:
        """An evaluation batch, which stays in the step only if the program meets an inf or nan in it or keeps one."""
        self.end_batch()
        self.keeper.begin_batch(self.keeps_step, self.marks.step_looks_bad)

    def end_batch(self) -> None:
        if self.keeper.in_batch:
            self._conclude_meetings()
            self.keeper.end_batch(self.keeps_step)

    def _conclude_meetings(self) -> None:
        self.values.settle()
        self.meetings.conclude()
        self._deliver()

    def flush(self) -> None:
        was_flushing, self._is_flushing = self._is_flushing, True
        self.keeper.flush(self.keeps_step)
        self._is_flushing = was_flushing
        self.steps.note_length(self.rows.op_count, skips_batches=self.meetings.skips_again)

    def end_step(self, flags: int = 0) -> None:
        is_bad = False
        if self.keeps_step:
            self.safely(self.marks.add_model_tensors)
            self.values.settle()
            is_bad = self.listener.end_step()
        self.safely(self._conclude_meetings)
        self._is_flushing = True  # a signal handler's `close` must not end this step a second time
        self.keeper.end_step(flags, is_kept=self.keeps_step, is_bad=is_bad, looks_bad=self.marks.step_looks_bad)
        self._last_step = self._last_step if flags & StepFlag.TAIL else self.rows.step
        self.begin_step(self.rows.step + 1)
        self._is_flushing = False

    def begin_step(self, number: int) -> None:
        self.rows.begin(number)
        self.keeper.begin_step()
        self.values.begin_step()
        self.marks.begin_step()
        self.steps.begin_step()
        self.autograd.end_step()
        self.scalers.scaled_this_step = False
        self.keeps_step = self.options.records(number)
        self.listener.begin_step()

    def renumber(self, number: int) -> None:
        if number > self.rows.step and not self.keeper.has_flushed:
            self.rows.step, self.keeps_step = number, self.options.records(number)
            self._pins.part.step = number
            self.listener.begin_step()

    def note_error(self, error: BaseException) -> None:
        self.values.settle()
        self.meetings.raised(error)

    def note_raised(self, error: BaseException) -> None:
        """Ends a step that raised. The program may catch the error and go on."""
        self._noted_error = id(error)
        self.note_error(error)
        self._write_exception(error)
        self.end_step(StepFlag.RAISED)

    def close(self, error: BaseException | None) -> None:
        """Writes what is left. Call after `release`."""
        if error is not None:
            self.safely(self.note_error, error)
        if isinstance(error, SystemExit) and not error.code:
            error = None
        if error is not None and id(error) != self._noted_error:
            self.safely(self._write_exception, error)
        rows, flags = self.rows, StepFlag(0) if error is None else StepFlag.RAISED
        if (self.steps.did_work or rows.op_count or rows.notes or self.meetings.has_open) and not self._is_flushing:
            is_tail = not self.steps.did_work and rows.step > self.options.first_step
            self.safely(self.end_step, flags | StepFlag.TAIL if is_tail else flags)
        self.safely(self.sink.write_note, "extent", {"first": self.options.first_step, "stop": self._last_step + 1})
        self.safely(self._write_setup)  # again, since a script sets its seeds and flags after it has started
        self.is_closed = True
        self.values.close()

    def _write_setup(self) -> None:
        self.sink.write_note("setup", describe_setup() | {"options": self.options.describe()})

    def _write_exception(self, error: BaseException) -> None:
        facts = {
            "type": type(error).__name__,
            "message": traceback.format_exception_only(error)[-1].partition(": ")[2].strip()[:2000],
            "step": self.rows.step,
            "stack": self.sources.stack_id(list(traceback.walk_tb(error.__traceback__))),
        }
        self.sink.write_note("exception", facts)


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"


def _stop_in_child() -> None:
    """A forked DataLoader worker inherits the mode and the hooks, and perhaps a lock that no thread will release."""
    for session in filter(None, [reference() for reference in list(_sessions)]):
        session.is_recording, session.is_closed = False, True
        session.lock = RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
