"""Hands a step's rows to the sink, with what the sink must know to keep it, and takes back healthy evaluation."""

from collections import Counter
from dataclasses import dataclass, field

from recorder.capture.evidence.evidence import Evidence
from recorder.capture.ledger.backlog import Backlog
from recorder.capture.ledger.rows import Rows
from recorder.capture.ledger.values import Values
from recorder.capture.trails.births import Pins, Site
from recorder.capture.trails.meetings import Met
from recorder.capture.trails.trails import Trails
from recorder.sink import Needs, Sink

_MAX_NOTICED_STEPS = 32
_BATCHES_PER_SITE = 2  # that one evaluation keeps for births that are still alive


@dataclass
class _Batch:
    counts: tuple[int, int, int]  # of ops, values and nodes before it
    tables: list[dict[str, bytearray]] = field(default_factory=list)
    is_wanted: bool = False


@dataclass(eq=False)
class Keeper:
    _sink: Sink
    _rows: Rows
    _values: Values
    _backlog: Backlog
    _evidence: Evidence
    _trails: Trails
    _pins: Pins

    def __post_init__(self) -> None:
        self._noticed_steps = 0
        self._located_sites: set[Site] = set()
        self.begin_step()

    def begin_step(self) -> None:
        self.has_flushed = False  # whether a part of this step has left `rows`
        self._has_harm = self._is_wanted = False
        self._batch: _Batch | None = None
        self._batches_kept: Counter[Site] = Counter()
        self._earlier_steps: set[int] = set()
        self._begin_part()

    def renumber(self, step: int) -> None:
        self._rows.renumber(step)
        self._pins.part.step = step

    @property
    def in_batch(self) -> bool:
        return self._batch is not None

    def flush(self) -> None:
        self._backlog.settle()
        tables = self._rows.take()
        if self._rows.is_kept and self._batch is not None:
            self._batch.tables.append(tables)
        elif self._rows.is_kept:
            self._write(tables)

    def want(self, *, is_harm: bool) -> None:
        """The running step is to be in the file, whatever `keep_last` says."""
        if is_harm or self._is_wanted or self._noticed_steps < _MAX_NOTICED_STEPS:
            self._noticed_steps += not (is_harm or self._is_wanted)
            self._is_wanted, self._has_harm = True, self._has_harm or is_harm
            if self._batch is not None:
                self._batch.is_wanted = True

    def hear(self, met: Met) -> None:
        """Harm keeps its step when it is announced."""
        if met.role is None:
            self.want(is_harm=False)

    def save_now(self) -> None:
        """Writes the running step as far as it has got, so that not even `os._exit` loses it."""
        self.want(is_harm=True)
        self._backlog.settle()
        self._evidence.release(inputs=True)
        self.flush()
        self._write_batch()
        self._sink.save_running(self._rows.step, self._needs())

    def end_step(self, flags: int, *, is_bad: bool, looks_bad: bool) -> None:
        self._write_batch()
        self._batch = None
        self._end_part(is_bad or looks_bad or self._has_harm)
        if self._rows.is_kept:
            self._sink.commit(self._rows.step, flags, self._needs(), is_bad=is_bad, is_wanted=self._is_wanted)

    def begin_batch(self, looks_bad: bool) -> None:
        """What runs until `end_batch` stays in the step only if there is something to see in it."""
        self._end_part(looks_bad or self._has_harm)
        self._begin_part()
        rows = self._rows
        self._batch = _Batch((rows.op_count, rows.value_count, rows.node_count))

    def end_batch(self) -> None:
        if (batch := self._batch) is None:
            return
        self._backlog.settle()
        born = [site for site in self._pins.surviving_sites() if self._batches_kept[site] < _BATCHES_PER_SITE]
        if not (batch.is_wanted or born):
            self.drop_batch()
            return
        self._batches_kept.update(born)
        self._end_part(self._has_harm)
        self._write_batch()
        self._batch = None
        self._begin_part()

    def keep_batch(self, *, is_harm: bool) -> None:
        if self._batch is not None:
            self._batch.is_wanted, self._has_harm = True, self._has_harm or is_harm
            self.end_batch()

    def drop_batch(self) -> None:
        if (batch := self._batch) is None:
            return
        self._backlog.settle()
        self._evidence.begin_step()
        self._rows.take()
        self._rows.op_count, self._rows.value_count, self._rows.node_count = batch.counts
        self._values.begin_step()
        self._pins.part.is_dropped = True
        self._batch = None
        self._begin_part()

    def _begin_part(self) -> None:
        self._pins.begin_part(self._rows.step)
        self._trails.begin_part()

    def _end_part(self, looks_bad: bool) -> None:
        # Positions let a later harm be told from a harmless neighbour, as one bad row is among missing labels.
        new_sites = self._pins.surviving_sites() - self._located_sites
        if self._rows.is_kept and (looks_bad or new_sites or self._is_wanted):
            self._located_sites |= new_sites
            self._evidence.release(inputs=looks_bad)
        self._evidence.begin_step()
        self._earlier_steps |= self._trails.earlier_steps
        self.flush()

    def _write_batch(self) -> None:
        while self._batch is not None and self._batch.tables:
            self._write(self._batch.tables.pop(0))

    def _write(self, tables: dict[str, bytearray]) -> None:
        if tables:
            self.has_flushed = True
            self._sink.write_rows(self._rows.step, tables)

    def _needs(self) -> Needs:
        return Needs(frozenset(self._earlier_steps | self._trails.earlier_steps), frozenset(self._pins.steps()))
