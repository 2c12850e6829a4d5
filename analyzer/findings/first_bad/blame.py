"""Decides which carriers of a flow are to blame for a harm."""

from collections import deque

from analyzer.findings.first_bad import lineage
from analyzer.findings.first_bad.backward import loss_is_finite
from analyzer.findings.first_bad.flow import Carrier, Flow, Origin
from analyzer.findings.first_bad.harms import Suspect
from analyzer.findings.first_bad.masks import MATRIX_PRODUCTS, read_places
from analyzer.findings.first_bad.onward import serves_as_mask
from analyzer.findings.first_bad.scan import INF, LARGE, NAN, NEG_INF
from analyzer.model import Op
from recorder.tracefile.schema import Role

LOGARITHMS = frozenset({"log", "log2", "log10", "log1p"})
# These pick among their operands, so they give an inf only when there is nothing else to pick.
_PICKS = frozenset("logsumexp amax amin max min aminmax topk kthvalue median max_pool2d_with_indices".split())
_NOBODY: frozenset[Carrier] = frozenset()
_MAX_BLAMED = 64  # for one carrier: the earliest ones


class Blame:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._blamed: dict[Carrier, frozenset[Carrier]] = {}
        self._masks: dict[Carrier, bool] = {}

    def for_harm(self, suspect: Suspect, ends: list[Carrier]) -> set[Carrier]:
        """The culprits of a harm whose value `ends` wrote; none if what it holds was intended."""
        blamed = {culprit for end in ends for culprit in self._behind(end)}
        if suspect.is_kept:
            return {culprit for culprit in blamed if not _may_be_kept(culprit, suspect)}
        if blamed or not ends:
            return blamed
        # Only intended values reached it, so the fault lies with the op that summed them in.
        carriers = [carrier for carrier in _towards_harm(ends) if carrier.output is not None and carrier.op]
        culprits = sorted(filter(_reduces, carriers), key=lambda carrier: carrier.order)
        if not culprits and suspect.role is not Role.RESULT:
            culprits = ends
        return set(culprits[:1] or [end for end in ends if end.upstream])

    def forget(self) -> None:
        """Call when the flow has grown."""
        self._blamed.clear()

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
        turned = [each for each in carrier.upstream if carrier.kind == NAN and each.kind & INF]
        inherited = self._union([each for each in carrier.upstream if each not in turned])
        if carrier.origin is Origin.EXPECTED:
            return inherited
        behind_turn = self._union(turned)
        if behind_turn and self._forward_was_unharmed(carrier):  # so an inf of the forward pass was discarded
            behind_turn = frozenset(each for each in behind_turn if not _is_computed_forward(each))
        if turned and not behind_turn:
            behind_turn = frozenset([carrier])
        is_culprit = carrier.origin is not None and not self._is_intended(carrier)
        blamed = inherited | behind_turn | ({carrier} if is_culprit else _NOBODY)
        return blamed if len(blamed) <= _MAX_BLAMED else frozenset(sorted(blamed, key=lambda c: c.order)[:_MAX_BLAMED])

    def _union(self, carriers: list[Carrier]) -> frozenset[Carrier]:
        return _NOBODY.union(*(self._blamed.get(each, _NOBODY) for each in carriers))

    def _forward_was_unharmed(self, turn: Carrier) -> bool:
        return turn.op is not None and turn.op.phase == "backward" and loss_is_finite(self._flow.step_of(turn.op))

    def _is_intended(self, carrier: Carrier) -> bool:
        if carrier.origin is Origin.LITERAL:
            return carrier.kind != NAN
        if carrier.op is None or not _is_exact_negative(carrier):
            return False
        if carrier not in self._masks:
            self._masks[carrier] = self._is_mask(carrier, carrier.op)
        return self._masks[carrier]

    def _is_mask(self, carrier: Carrier, op: Op) -> bool:
        is_outside = carrier.origin is Origin.OUTSIDE
        if not is_outside and lineage.zero_underflowed(self._flow.writers[op.rank], op.inputs[0]):
            return False  # nobody chose this log 0
        return serves_as_mask(self._flow.step_of(op), carrier.value, self._flow.above, exp_counts=is_outside)


def _is_computed_forward(carrier: Carrier) -> bool:
    return carrier.origin is Origin.COMPUTED and carrier.op is not None and carrier.op.phase == "forward"


def _is_exact_negative(carrier: Carrier) -> bool:
    """Whether it is a -inf, or a mask's stand-in for one, that no overflow made."""
    summary = carrier.value.summary
    if carrier.origin is Origin.OUTSIDE:
        return carrier.kind == NEG_INF or (carrier.kind == LARGE and summary is not None and summary.max <= 0)
    is_log = carrier.op is not None and carrier.op.operator.family in LOGARITHMS
    return carrier.kind == NEG_INF and carrier.origin is Origin.COMPUTED and is_log


def _may_be_kept(culprit: Carrier, suspect: Suspect) -> bool:
    """Whether a parameter, a buffer or a returned tensor may well hold this on purpose."""
    value = suspect.harm.value
    if value is None:
        return False
    if culprit.origin is Origin.LITERAL:
        return suspect.role is not Role.PARAMETER
    if culprit.origin is Origin.OUTSIDE and culprit.value.storage == value.storage:  # it was there from the start
        is_frozen = suspect.role is Role.PARAMETER and not suspect.is_trained
        is_constant = is_frozen or suspect.role in (Role.BUFFER, Role.RESULT)
        is_untouched = is_constant and culprit.value.version == value.version
        return is_untouched or (bool(culprit.kind & INF) and not value.kinds & NAN and suspect.role is not Role.STATE)
    return suspect.harm.role == "loss" and _is_exact_negative(culprit) and not value.kinds & NAN


def _reduces(carrier: Carrier) -> bool:
    op = carrier.op
    if op is None or not carrier.upstream or {"moves", "pointwise"} & op.operator.traits:
        return False
    family = op.operator.family
    if family in _PICKS or op.arguments.get("reduce") in _PICKS:
        return False
    shrinks = any(op.inputs[place].layout.numel > carrier.value.layout.numel for place in read_places(op))
    return shrinks or "loss" in family or family in MATRIX_PRODUCTS


def _towards_harm(ends: list[Carrier]) -> dict[Carrier, Carrier | None]:
    """Every carrier behind the ends, with the next one on its shortest way to them."""
    following: dict[Carrier, Carrier | None] = dict.fromkeys(ends)
    pending = deque(ends)
    while pending:
        carrier = pending.popleft()
        for each in carrier.upstream:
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
