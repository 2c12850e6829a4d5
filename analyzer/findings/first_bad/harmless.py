"""Lists the sources of inf and nan that did no harm, one for each call site."""

from collections import Counter
from dataclasses import replace

from analyzer.findings.first_bad.answer import Source
from analyzer.findings.first_bad.flow import Carrier, Flow, Origin
from analyzer.findings.first_bad.masks import read_places
from analyzer.findings.first_bad.numbers import item_behind
from analyzer.findings.first_bad.onward import absorber
from analyzer.findings.first_bad.operands import bad_scalars
from analyzer.findings.first_bad.scan import INF, NAN, Stretch, each_kind, kinds_of
from analyzer.findings.first_bad.sources import describe
from analyzer.model import Op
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

    def sources(self, culprits: list[Carrier]) -> tuple[Source, ...]:
        blamed = {site_of(culprit.op) for culprit in culprits if culprit.op}
        storages = {culprit.value.storage for culprit in culprits}
        start = min((culprit.order[:2] for culprit in culprits), default=None)
        found = []
        for site, (op, only_reads) in sorted(self._first.items(), key=lambda item: (item[1][0].step, item[1][0].index)):
            reads_bad = any(kinds_of(op.inputs[place], self._flow.above) for place in read_places(op))
            may_follow_culprit = start is not None and (op.step, op.index) > start and reads_bad and not only_reads
            may_follow_culprit |= start is not None and self._took_item(op)
            carrier = None if may_follow_culprit else self._carrier(op, only_reads)
            if carrier and carrier.value.storage not in storages and (only_reads or site_of(op) not in blamed):
                absorbed_by = absorber(
                    self._flow.step_of(op), carrier.value, op.index + (not only_reads), self._flow.above
                )
                source = describe(self._flow, carrier)
                if source.cause == "unknown" and reads_bad:  # it only passed another source's inf on
                    continue
                if only_reads:  # not "broken": it did no harm
                    source = replace(source, cause="outside", explanation=f"{source.kind} from outside the recording")
                found.append(replace(source, absorbed_by=absorbed_by, repeats=self._counts[site], remedy=None))
        return tuple(found)

    def _took_item(self, op: Op) -> bool:
        kinds = each_kind(bad_scalars(op, None))
        return any(item_behind(self._flow.run.trace(op.rank), op, kind, None) for kind in kinds)

    def _carrier(self, op: Op, only_reads: bool) -> Carrier | None:
        above = self._flow.above
        if only_reads:
            values = [value for value in op.inputs if value.flags & ValueFlag.OUTSIDE and kinds_of(value, above)]
            return (
                Carrier(op, values[0], each_kind(kinds_of(values[0], above))[0], None, origin=Origin.OUTSIDE)
                if values
                else None
            )
        for output, value in enumerate(op.outputs):
            if kinds := each_kind(kinds_of(value, above)):
                is_literal = bad_scalars(op, None) & (NAN if kinds[0] == NAN else INF)
                origin = (
                    Origin.EXPECTED if op.flags & OpFlag.EXPECTED else Origin.LITERAL if is_literal else Origin.COMPUTED
                )
                return Carrier(op, value, kinds[0], output, origin=origin)
        return None
