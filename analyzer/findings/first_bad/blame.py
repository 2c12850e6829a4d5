"""Decides which carriers of a flow are to blame for a harm."""

from collections import deque

from analyzer.findings.first_bad import lineage, numbers
from analyzer.findings.first_bad.backward import loss_is_finite, scales_loss
from analyzer.findings.first_bad.flow import Carrier, Flow, Origin
from analyzer.findings.first_bad.harms import Suspect
from analyzer.findings.first_bad.masks import read_places
from analyzer.findings.first_bad.onward import serves_as_mask
from analyzer.findings.first_bad.scan import INF, LARGE, NAN, NEG_INF
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import Op, Value
from recorder.rules import standing
from recorder.rules.harm import is_doubtful, may_hold
from recorder.rules.masks import SMALLEST_MASK, adds_masks
from recorder.rules.ops import facts_of
from recorder.rules.standing import Standing
from recorder.tracefile.schema import Role

_NOBODY: frozenset[Carrier] = frozenset()
_MAX_BLAMED = 64  # for one carrier: the earliest ones


class Blame:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._blamed: dict[Carrier, frozenset[Carrier]] = {}
        self._masks: dict[Carrier, bool] = {}

    def for_harm(self, suspect: Suspect, ends: list[Carrier]) -> set[Carrier]:
        """The culprits of a harm whose value `ends` wrote; none if what it holds was intended."""
        blamed = self._behind_all(ends)
        if suspect.role is not None and suspect.is_kept and (value := suspect.harm.value):
            pasts = {culprit: _standing(self._flow, culprit, value, ends) for culprit in blamed}
            role, is_trained = suspect.role, suspect.is_trained
            return {culprit for culprit, past in pasts.items() if not may_hold(role, past, is_trained=is_trained)}
        if suspect.role is None:
            harm = suspect.harm
            if blamed or harm.role == "output" or (harm.value and harm.value.layout.numel > 1):
                return self._of_meeting(blamed, suspect, ends)
        if blamed or not ends:
            return blamed
        # Only intended values reached it, so the fault lies with the op that summed them in.
        carriers = [carrier for carrier in _towards_harm(ends) if carrier.output is not None and carrier.op]
        culprits = sorted(filter(_reduces, carriers), key=lambda carrier: carrier.order)
        if not culprits and suspect.role is None:
            return set()
        if not culprits and suspect.role is not Role.RESULT:
            culprits = ends
        return set(culprits[:1] or [end for end in ends if end.upstream])

    def sources_of(self, ends: list[Carrier]) -> list[Carrier]:
        """Where what `ends` wrote began, intended or not."""
        blamed = self._behind_all(ends)
        return sorted(blamed or (each for each in _towards_harm(ends) if each.origin), key=lambda each: each.order)

    def forget(self) -> None:
        """Call when the flow has grown."""
        self._blamed.clear()

    def _behind_all(self, ends: list[Carrier]) -> set[Carrier]:
        """Memory from `empty` may be padding that was cut off, so it gives way to a source before its first reader."""
        blamed = {culprit for end in ends for culprit in self._behind(end)}
        first = min((each.order for each in blamed if each.origin is not Origin.UNWRITTEN), default=None)
        later = {each for each in blamed if each.origin is Origin.UNWRITTEN and first and first < each.order}
        return (blamed - later) | _surely_reaching(later, ends)

    def _of_meeting(self, blamed: set[Carrier], suspect: Suspect, ends: list[Carrier]) -> set[Carrier]:
        """Leaves out what only lies beside that which made a meeting harm."""
        origins, beside = suspect.origins, suspect.beside
        if is_doubtful(origins, beside):
            unwritten = {each for each in blamed if each.origin is Origin.UNWRITTEN}
            is_alone = all(each.origin in (None, Origin.UNWRITTEN) for each in _towards_harm(ends))
            return unwritten if is_alone else _surely_reaching(unwritten, ends)
        # A placeholder or a missing label is to blame only if it made the harm, or nothing else did.
        computed = {each for each in blamed if each.origin not in (Origin.LITERAL, Origin.OUTSIDE)}
        found = computed if computed and origins.isdisjoint(standing.DATA) else blamed
        # The recorder does not know where another rank's inf was born, nor what was cut off.
        is_own_fault = standing.Origin.FAULT in origins and standing.Origin.SCALED not in beside
        if is_own_fault or suspect.harm.role == "exception":
            return found
        return {each for each in found if not (each.origin is Origin.COMPUTED and _is_scaled(self._flow, each))}

    def _behind(self, end: Carrier) -> frozenset[Carrier]:
        pending, opened = [end], set()
        while pending:
            carrier = pending[-1]
            if carrier in self._blamed:
                pending.pop()
            elif carrier not in opened:
                opened.add(carrier)
                pending += [each for each in carrier.upstream if each not in opened]
            else:
                self._blamed[pending.pop()] = self._judge(carrier)
        return self._blamed[end]

    def _judge(self, carrier: Carrier) -> frozenset[Carrier]:
        """An op that turns an inf into a nan is to blame itself only if nothing is to blame for the inf."""
        turned = [each for each in carrier.upstream if carrier.kind == NAN and each.kind & INF]
        inherited = self._union([each for each in carrier.upstream if each not in turned])
        only_passes_on = not turned and carrier.origin is None and len(inherited) <= _MAX_BLAMED
        if only_passes_on or carrier.origin is Origin.EXPECTED:
            return inherited
        behind_turn = self._union(turned)
        if behind_turn and self._forward_was_unharmed(carrier):  # so an inf of the forward pass was discarded
            behind_turn = frozenset(each for each in behind_turn if not _is_computed_forward(each))
        # The sum of two masks is to blame for a row that it hides whole, but not for an overflow that it meets.
        behind_turn = frozenset(each for each in behind_turn if not _adds_masks(each)) or behind_turn
        if turned and not behind_turn:
            behind_turn = frozenset([carrier])
        is_culprit = carrier.origin is not None and not self._is_intended(carrier)
        blamed = inherited | behind_turn | ({carrier} if is_culprit else _NOBODY)
        return blamed if len(blamed) <= _MAX_BLAMED else frozenset(sorted(blamed, key=lambda c: c.order)[:_MAX_BLAMED])

    def _union(self, carriers: list[Carrier]) -> frozenset[Carrier]:
        return _NOBODY.union(*[self._blamed.get(each, _NOBODY) for each in carriers])

    def _forward_was_unharmed(self, turn: Carrier) -> bool:
        return turn.op is not None and turn.op.phase == "backward" and loss_is_finite(self._flow.step_of(turn.op))

    def _is_intended(self, carrier: Carrier) -> bool:
        if carrier.origin is Origin.LITERAL:
            return carrier.kind != NAN and (carrier.kind != LARGE or _may_be_fill(carrier.value))
        if carrier.op is None or not _is_exact_negative(carrier):
            return False
        if carrier not in self._masks:
            self._masks[carrier] = self._is_mask(carrier, carrier.op)
        return self._masks[carrier]

    def _is_mask(self, carrier: Carrier, op: Op) -> bool:
        is_outside = carrier.origin is Origin.OUTSIDE
        if not is_outside and lineage.zero_underflowed(self._flow.writers[op.rank], op.inputs[0]):
            return False  # a log of an underflowed 0 is no mask
        return serves_as_mask(self._flow.run.trace(op.rank), op, carrier.value, self._flow.above, exp_counts=is_outside)


def _may_be_fill(value: Value) -> bool:
    """Of a mask. A smaller number, such as 999 for a missing reading, is data."""
    return value.summary is None or value.summary.peak >= SMALLEST_MASK


def _is_computed_forward(carrier: Carrier) -> bool:
    return carrier.origin is Origin.COMPUTED and carrier.op is not None and carrier.op.phase == "forward"


def _is_exact_negative(carrier: Carrier) -> bool:
    """Whether it is a -inf, or a mask's stand-in for one, that no overflow made."""
    summary = carrier.value.summary
    if carrier.origin is Origin.OUTSIDE:
        return carrier.kind == NEG_INF or (carrier.kind == LARGE and summary is not None and summary.max <= 0)
    is_log = carrier.op is not None and carrier.op.operator.facts.logarithm
    return carrier.kind == NEG_INF and carrier.origin is Origin.COMPUTED and is_log


def _standing(flow: Flow, culprit: Carrier, kept: Value, ends: list[Carrier]) -> Standing:
    """Of what a culprit has left in a tensor that is kept."""
    is_nan = culprit.kind == NAN or (culprit.kind != LARGE and not kept.kinds & ~NAN)
    if culprit.origin is Origin.LITERAL:
        return _python_number(flow, culprit, is_nan)
    if culprit.origin is Origin.OUTSIDE:
        is_its_own = culprit.value.storage == kept.storage and (
            culprit.value.version == kept.version or not kept.kinds & NAN
        )
        if is_its_own or _only_copies(path_from(culprit, ends)):
            return Standing(standing.Origin.LOADED, is_nan)
    if _adds_masks(culprit) and not kept.kinds & NAN:
        return Standing(standing.Origin.EXACT, is_nan=False)
    if _is_exact_negative(culprit) and not kept.kinds & NAN:  # `Blame` has found that it serves as no mask
        return Standing(standing.Origin.EXACT, is_nan=False, in_model=True)
    return Standing(standing.Origin.SCALED if _is_scaled(flow, culprit) else standing.Origin.FAULT, is_nan)


def _is_scaled(flow: Flow, culprit: Carrier) -> bool:
    return culprit.op is not None and culprit.op.phase != "forward" and scales_loss(flow.step_of(culprit.op))


def _python_number(flow: Flow, culprit: Carrier, is_nan: bool) -> Standing:
    op = culprit.op
    assert op is not None
    step = flow.step_of(op)
    is_constant = step.file.format == 1 or numbers.is_constant(step, op, culprit.kind)
    is_padding = "moves" in op.operator.traits or op.operator.facts.fills_new
    return standing.from_python(is_nan=is_nan, is_constant=is_constant, is_padding=is_padding)


def _adds_masks(carrier: Carrier) -> bool:
    """Whether it is the -inf that two finite masks overflow to."""
    op, limits = carrier.op, FLOAT_LIMITS.get(carrier.value.dtype)
    if op is None or limits is None or (carrier.kind, carrier.origin) != (NEG_INF, Origin.COMPUTED):
        return False
    return adds_masks(op.operator.key, (each.summary.min / limits.max for each in op.inputs if each.summary))


def _only_copies(path: list[Carrier]) -> bool:
    return all(each.op and each.op.operator.facts.copies for each in path if each.output is not None)


def _surely_reaching(sources: set[Carrier], ends: list[Carrier]) -> set[Carrier]:
    """Those whose way to the ends is known element by element."""
    return sources & _towards_harm(ends, only_sure=True).keys() if sources else sources


def _reduces(carrier: Carrier) -> bool:
    op = carrier.op
    if op is None or not carrier.upstream or {"moves", "pointwise"} & op.operator.traits:
        return False
    if op.operator.facts.picks or facts_of(f"aten.{op.arguments.get('reduce')}").picks:
        return False
    shrinks = any(op.inputs[place].layout.numel > carrier.value.layout.numel for place in read_places(op))
    return shrinks or op.operator.facts.mixes_in


def _towards_harm(ends: list[Carrier], *, only_sure: bool = False) -> dict[Carrier, Carrier | None]:
    """Every carrier behind the ends, with the next one on its shortest way to them."""
    following: dict[Carrier, Carrier | None] = dict.fromkeys(ends)
    pending = deque(ends)
    while pending:
        carrier = pending.popleft()
        for each in () if only_sure and carrier.is_vague else carrier.upstream:
            if each not in following:
                following[each] = carrier
                pending.append(each)
    return following


def everything_behind(carriers: list[Carrier]) -> list[Carrier]:
    return list(_towards_harm(carriers))


def path_from(culprit: Carrier, ends: list[Carrier]) -> list[Carrier]:
    following, path = _towards_harm(ends), [culprit]
    while (carrier := following.get(path[-1])) is not None:
        path.append(carrier)
    return path
