"""Lists the sources of inf and nan that did no harm, one for each call site."""

from collections import Counter
from dataclasses import replace

from analyzer.findings.first_bad.answer import Source
from analyzer.findings.first_bad.backward import recomputed_from
from analyzer.findings.first_bad.blame import everything_behind
from analyzer.findings.first_bad.flow import Carrier, Flow, Origin, lifted_by
from analyzer.findings.first_bad.masks import read_places
from analyzer.findings.first_bad.numbers import is_constant, number_behind
from analyzer.findings.first_bad.onward import absorber
from analyzer.findings.first_bad.operands import bad_scalars
from analyzer.findings.first_bad.scan import INF, NAN, Stretch, each_kind, kinds_of
from analyzer.findings.first_bad.sources import describe_innocent
from analyzer.reading.model import Frame, Op, Value
from recorder.tracefile.schema import OpFlag, ValueFlag

_MAX_SITES = 200
_Site = tuple[object, ...]


def site_of(op: Op) -> _Site:
    return (op.name, op.node, op.stack)


class Harmless:
    """Collects candidates while the traces are scanned."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._first: dict[_Site, tuple[Op, bool]] = {}
        self._counts: Counter[_Site] = Counter()

    def collect(self, rank: int, stretch: Stretch, last_step: int) -> None:
        trace = self._flow.run.trace(rank)
        for number, index, only_reads, count in stretch.sources(last_step):
            op = trace.step(number).op(index)
            site = (*site_of(op), only_reads)
            if site in self._first or len(self._first) < _MAX_SITES:
                self._counts[site] += count
                self._first.setdefault(site, (op, only_reads))

    def repeats(self, op: Op) -> int:
        return max(self._counts[(*site_of(op), False)], 1)

    def sources(self, culprits: list[Carrier], noticed: list[Carrier]) -> tuple[Source, ...]:
        """Leaves out what the program read, what the culprits were made from, and what came of them."""
        involved = [*everything_behind(culprits), *noticed]
        sites = {site_of(carrier.op) for carrier in involved if carrier.op and carrier.output is not None}
        storages = {carrier.value.storage for carrier in involved}
        storages |= {carrier.value.storage for carrier in self._flow.carriers.values() if carrier.came_back}
        stacks = {culprit.op.stack for culprit in culprits if culprit.op}
        start = min((culprit.order[:2] for culprit in culprits), default=None)
        found = []
        for site, (op, only_reads) in sorted(self._first.items(), key=lambda item: (item[1][0].step, item[1][0].index)):
            if not only_reads and (site_of(op) in sites or self._is_aftermath(op, start, stacks)):
                continue
            carrier = self._carrier(op, only_reads)
            if carrier and carrier.value.storage not in storages and (source := self._source(carrier, op)):
                found.append(replace(source, repeats=self._counts[site]))
        return tuple(found)

    def _is_aftermath(self, op: Op, start: tuple[int, int] | None, stacks: set[tuple[Frame, ...]]) -> bool:
        if recomputed_from(self._flow.step_of(op), op):
            return True
        if start is None or (op.step, op.index) <= start:
            return False
        return self._reads_bad(op) or self._took_item(op) or (op.node is not None and op.stack in stacks)

    def _reads_bad(self, op: Op) -> bool:
        return any(kinds_of(op.inputs[place], self._flow.above) for place in read_places(op))

    def _source(self, carrier: Carrier, op: Op) -> Source | None:
        source = describe_innocent(self._flow, carrier)
        if source.cause == "unknown" and self._reads_bad(op):  # it only passed another source's inf on
            return None
        after = op.index + (carrier.output is not None)
        absorbed_by = absorber(self._flow.step_of(op), carrier.value, after, self._flow.above)
        return replace(source, absorbed_by=absorbed_by)

    def _took_item(self, op: Op) -> bool:
        kinds = each_kind(bad_scalars(op, None))
        return any(number_behind(self._flow.run.trace(op.rank), op, kind, None) for kind in kinds)

    def _carrier(self, op: Op, only_reads: bool) -> Carrier | None:
        above = self._flow.above
        if only_reads:
            values = [value for value in op.inputs if value.flags & ValueFlag.OUTSIDE and kinds_of(value, above)]
            return self._reading(op, values[0]) if values else None
        for output, value in enumerate(op.outputs):
            if kinds := each_kind(kinds_of(value, above)):
                is_literal = bad_scalars(op, None) & (NAN if kinds[0] == NAN else INF)
                origin = (
                    Origin.EXPECTED if op.flags & OpFlag.EXPECTED else Origin.LITERAL if is_literal else Origin.COMPUTED
                )
                return Carrier(op, value, kinds[0], output, origin=origin)
        return None

    def _reading(self, op: Op, value: Value) -> Carrier:
        kind = each_kind(kinds_of(value, self._flow.above))[0]
        lifted = lifted_by(self._flow.step_of(op), value)
        is_literal = lifted is not None and (
            value.layout.numel == 1 or is_constant(self._flow.step_of(lifted), lifted, kind)
        )
        return Carrier(op, value, kind, None, origin=Origin.LITERAL if is_literal else Origin.OUTSIDE)
