"""Runs that only rounding parts may still end far apart. Finds the op that lost the digits."""

import numpy as np

from analyzer.findings.diff.judge import Suspect
from analyzer.findings.diff.operators import Trait
from analyzer.findings.diff.pairing import Pairing, PairKind
from analyzer.findings.diff.tolerance import FAR, FAR_FOR_GRADIENTS
from analyzer.reading.arrays import Array
from recorder.tracefile.schema import Role

_LONGEST_WALK = 20_000


def far_apart(pairing: Pairing) -> int | None:
    """The first input, of a mark or of a step's last op, at which the runs' results are far apart."""
    a, inputs = pairing.a, pairing.inputs
    marks = np.flatnonzero(pairing.is_mark)
    links, own = inputs.starts[marks], pairing.nodes[0][marks] - a.op_count
    roles, steps = a.mark_role[own], a.mark_step[own]
    is_result = (roles == Role.RESULT) | (roles == Role.ROOT)
    found = [links[is_result & (inputs.distance[links] > FAR)]]
    for role, far in ((Role.PARAMETER, FAR), (Role.GRADIENT, FAR_FOR_GRADIENTS)):
        found.append(_far_together(pairing, links[roles == role], steps[roles == role], far))
    ops = np.flatnonzero(~pairing.is_mark & (np.diff(inputs.starts) > 0))
    op_steps = a.op_step[pairing.nodes[0][ops]]
    last = ops[(np.diff(op_steps, append=-1) != 0) & ~np.isin(op_steps, steps[is_result])]
    found += [np.array([_worst_input(pairing, pair)]) for pair in last[inputs.per_pair(inputs.distance)[last] > FAR]]
    return min(np.concatenate(found).tolist(), default=None)


def _far_together(pairing: Pairing, links: Array, steps: Array, far: float) -> Array:
    """One small tensor may be all noise, so a step's are judged as one. Returns the link that adds most."""
    inputs = pairing.inputs
    weights = inputs.scale[links].clip(max=1e100) ** 2 * pairing.a.values.numel[inputs.a[links]]
    squares = inputs.distance[links].clip(max=2) ** 2 * weights
    apart = np.flatnonzero(np.bincount(steps, squares) > far**2 * np.bincount(steps, weights))
    return np.asarray(links[[np.argmax(squares * (steps == step)) for step in apart[:1]]])


def _worst_input(pairing: Pairing, pair: int) -> int:
    return max(pairing.inputs.rows(pair), key=lambda link: pairing.inputs.distance[link])


def lost_digits(pairing: Pairing, end: int) -> Suspect:
    """Follows the largest error back from the input `end`, and names the op across which it grew most."""
    a, inputs, outputs = pairing.a, pairing.inputs, pairing.outputs
    row_of = np.full(len(a.source), -1, np.int32)
    row_of[outputs.a] = np.arange(len(outputs.a))
    link, best = end, (0.0, Suspect(int(inputs.pair[end]), "precision", end, far=end))
    for _ in range(_LONGEST_WALK):
        row = int(row_of[a.source[inputs.a[link]]])
        if row < 0 or not pairing.wired[link]:  # the error came out of a rewritten stretch
            growth = min(inputs.distance[link], 2) / max(inputs.eps[link], 1e-16)
            is_worst = growth > best[0] and not pairing.given[link]
            return Suspect(int(inputs.pair[link]), "precision", link, far=end) if is_worst else best[1]
        pair = int(outputs.pair[row])
        before = _worst_input(pairing, pair) if inputs.rows(pair) else None
        error = 0.0 if before is None else float(inputs.distance[before])
        growth = min(inputs.distance[link], 2) / max(error, outputs.eps[row] / 4, 1e-16)
        if growth > best[0]:
            best = growth, _blamed(pairing, pair, before, row_of, end)
        if before is None or not error:
            break
        link = before
    return best[1]


def _blamed(pairing: Pairing, pair: int, link: int | None, row_of: Array, end: int) -> Suspect:
    """A cancellation loses digits itself. A `cos` or an `exp` only shows those that a narrower op before it lost."""
    (a, b), inputs = pairing.blocks, pairing.inputs
    if link is not None and pairing.wired[link] and not a.traits[pairing.nodes[0][pair]] & int(Trait.CANCELS):
        ours, theirs = a.source[inputs.a[link]], b.source[inputs.b[link]]
        maker = int(pairing.outputs.pair[row_of[ours]])
        if a.values.eps[ours] != b.values.eps[theirs] and pairing.kind[maker] == PairKind.OP:
            return Suspect(maker, "precision", far=end, magnifier=pair)
    return Suspect(pair, "precision", far=end, magnifier=pair)
