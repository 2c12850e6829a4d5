"""One recording. This file only wires its parts together; none of them knows the session."""

import math
import os
import weakref
from functools import partial
from threading import RLock

from recorder import stats
from recorder.capture.caveats import Caveats
from recorder.capture.evidence.evidence import Evidence
from recorder.capture.fastpath.twins import use_twins
from recorder.capture.gate import Gate
from recorder.capture.hooks.autograd import Autograd, note_if_backward_is_unseen
from recorder.capture.hooks.batches import Batches
from recorder.capture.hooks.collectives import Collectives
from recorder.capture.hooks.cuda_graphs import CudaGraphs
from recorder.capture.hooks.foreign import Foreign
from recorder.capture.hooks.foreign_call import Ledger
from recorder.capture.hooks.observer import Observer
from recorder.capture.hooks.optimizers import Optimizers
from recorder.capture.hooks.readouts import Readouts
from recorder.capture.hooks.regions import Regions
from recorder.capture.hooks.replicas import Replicas
from recorder.capture.hooks.reruns import Reruns
from recorder.capture.hooks.resizes import Resizes
from recorder.capture.hooks.starts import Starts
from recorder.capture.ledger.backlog import Backlog
from recorder.capture.ledger.graph import Graph
from recorder.capture.ledger.modules import Modules
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.values import Values
from recorder.capture.steps.keeper import Keeper
from recorder.capture.steps.marks import Marks
from recorder.capture.steps.stepper import Stepper
from recorder.capture.trails.births import Pins
from recorder.capture.trails.meetings import Meetings
from recorder.capture.trails.trails import Trails
from recorder.capture.trails.trained import Trained
from recorder.capture.window import Hook, Window
from recorder.capture.writer import OpWriter
from recorder.internals.eagerness import Eagerness
from recorder.loop.loop import Loop
from recorder.monitor.breakpoint import Breakpoint
from recorder.monitor.detector import HarmDetector
from recorder.monitor.monitor import Monitor
from recorder.options import Options
from recorder.setup import describe_setup
from recorder.sink import Sink
from recorder.stacks.sites import Sites
from recorder.stacks.sources import Sources
from recorder.tracefile.strings import Strings

# Not a `WeakSet`, whose callback is Python code and swallows a Ctrl-C that lands in it.
_sessions: "set[weakref.ref[Session]]" = set()


class Session:
    def __init__(self, sink: Sink, strings: Strings, options: Options) -> None:
        self.sink, self.options = sink, options
        self.rows = rows = Rows(strings, options)
        self.gate = gate = Gate(Caveats(sink, rows))
        self.loop = loop = Loop(gate.mode.is_active)

        self.backlog = backlog = Backlog(rows, options.tensor_budget, gate.report_fault, gate.caveats.lost_summaries)
        self.values = values = Values(rows, backlog, gate.caveats.unmeasured)
        self.modules = modules = Modules(strings, values)
        graph, eagerness = Graph(), Eagerness(options.eager)
        self.sources = sources = Sources(strings, sink.write_note, options.keep_source)
        sites = Sites(sources, eagerness.warn_if_compiled, partial(note_if_backward_is_unseen, gate, loop))

        pins = Pins(options.first_step)
        self.trained = trained = Trained(sources.line_of)
        self.meetings = meetings = Meetings(gate, rows, backlog, sources, trained)
        trails = Trails(gate, loop, rows, values, backlog, pins, trained, meetings)
        self.evidence = evidence = Evidence(rows, values, backlog, options, gate.caveats.remark)
        self.marks = marks = Marks(rows, values, backlog, modules, trails, options.above or math.inf)
        keeper = Keeper(sink, rows, values, backlog, evidence, trails, pins)
        self.stepper = stepper = Stepper(gate, loop, sink, rows, values, graph, sources, marks, meetings, keeper)
        writer = OpWriter(gate, loop, rows, values, backlog, graph, sites, modules, evidence, trails, stepper)

        collectives = Collectives(gate, rows, values, stepper.steps, writer)
        observer = Observer(gate, strings, writer, collectives)
        reruns = Reruns(gate, options, lambda: sink.path)
        regions = Regions(gate, rows, values, backlog, sources, writer, observer, collectives, reruns)
        foreign = Foreign(gate, observer, Ledger(strings, values, backlog, writer, options.tensor_budget))
        hooks: list[Hook] = [regions, foreign, collectives, eagerness, Resizes(gate, backlog), Replicas(gate)]
        autograd = Autograd(gate, rows, values, backlog, graph, modules, marks, stepper.steps, meetings, trained)
        optimizers = Optimizers(gate, rows, values, modules, marks)
        self.batches = Batches(gate, rows, values)
        self.readouts = Readouts(gate, trails, meetings)
        self.window = Window(options, gate, loop, rows, values, graph, stepper, hooks)
        self.detector = HarmDetector(options, gate, loop, rows, sources, marks, meetings)
        self.breakpoint = Breakpoint(options, gate, rows, keeper)

        loop.listeners += (self.window, autograd, optimizers, self.batches, self.readouts, self.detector)
        loop.listeners += (CudaGraphs(gate, values, backlog), Starts(gate, sink, modules, lambda: rows.step))
        meetings.subscribers += (keeper.hear, self.detector.hear)
        use_twins(gate, observer, writer, sites, values, marks, autograd)
        gate.mode.handler = observer.handle
        _sessions.add(weakref.ref(self, _sessions.discard))
        stats.announce_backend()
        gate.safely(self._write_setup)

    def new_monitor(self) -> Monitor:
        return Monitor(self.options, self.gate, self.sink, partial(self.gate.safely, self.stepper.save_step))

    def release(self) -> None:
        """Leaves no hook or patch behind. Called from inside an op, a backward pass or an update, it needs another."""
        self.window.detach()
        self.loop.remove()

    def close(self, error: BaseException | None) -> None:
        """Writes what is left. Call after `release`."""
        self.stepper.close(error)
        self.gate.safely(self._write_setup)  # again, since a script sets its seeds and flags after it has started
        for part in (self.gate, self.loop, self.backlog, self.values):
            part.close()

    def _write_setup(self) -> None:
        self.sink.write_note("setup", describe_setup() | {"options": self.options.describe()})


def _stop_in_child() -> None:
    """A forked DataLoader worker inherits the mode and the hooks, and perhaps a lock that no thread will release."""
    for session in filter(None, [reference() for reference in list(_sessions)]):
        session.gate.close()
        session.loop.close()
        session.gate.lock = RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
