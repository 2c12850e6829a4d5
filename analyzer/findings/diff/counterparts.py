"""Finds the values of one run that the other run has too, whichever ops made them.

It may have one as it is, in another layout, or in parts: q, k and v for a fused projection, micro-batches for a batch,
one token a step for a whole sequence.
"""

from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from analyzer.findings.diff.bags import Bags
from analyzer.findings.diff.block import Block
from analyzer.reading.arrays import Array, mapped, spread, token

_NEIGHBOURS = 6  # how many bags are tried on each side of a wanted one, in the order of their rank
_MOST_PARTS = 8  # two pools of more could hide a fault in one part
_UNSHUFFLED = 0.3  # another order moves the elements by 1.4 times their spread, so a distance below this is none


class Match(IntEnum):
    REFUTED = -1  # there is an equal bag, but its elements differ place by place
    NONE = 0
    IN_PARTS = 1
    AS_BAG = 2
    IN_ORDER = 3


class _Pools(NamedTuple):
    """Results that may be the parts of one value. `members[i]` is in the pool `owners[i]`."""

    bags: Bags
    steps: Array
    members: Array
    owners: Array


class _Stock:
    """All that one run can offer."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.steps = np.append(block.rows.steps("values"), 0)

    def offers(self, sizes: Array) -> tuple[Array, Bags, Array]:
        """The distinct values and the pools of these sizes: the value or -1, the bag and the step of each."""
        values, pools = self.block.values, self.pools
        found = np.flatnonzero((values.row >= 0) & np.isin(values.numel, sizes))
        names = token(self.steps[found], values.fingerprint(found), values.shape[found], values.frame[found])
        found = found[np.unique(names, return_index=True)[1]]
        pooled = np.flatnonzero(np.isin(pools.bags.numel, sizes))
        bags, steps = values.bags(found) + pools.bags[pooled], np.append(self.steps[found], pools.steps[pooled])
        return np.append(found, np.full(len(pooled), -1)), bags, steps

    @cached_property
    def pools(self) -> _Pools:
        """The results of each family in one step, and in all the steps up to that one."""
        members, families = self._families()
        order = np.lexsort((self.steps[members], families))
        members, families, steps = members[order], families[order], self.steps[members[order]]
        begins = np.ones(len(members), bool)
        begins[1:] = (families[1:] != families[:-1]) | (steps[1:] != steps[:-1])
        starts, owners = np.flatnonzero(begins), np.cumsum(begins) - 1
        in_step = self.block.values.bags(members).pooled(starts)
        so_far = in_step.accumulated(families[starts])
        own_size = self.block.values.numel[members[starts]]
        kept = np.append(in_step.numel > own_size, so_far.numel > in_step.numel)
        members, owners = np.tile(members, 2), np.append(owners, owners + len(starts))
        is_kept, renumbered = kept[owners], np.cumsum(kept) - 1
        steps = np.tile(steps[starts], 2)[kept]
        return _Pools((in_step + so_far)[kept], steps, members[is_kept], renumbered[owners[is_kept]])

    def _families(self) -> tuple[Array, Array]:
        """Results of one operator belong together if one line made them in one layer, or if they share an operand."""
        block = self.block
        made = block.first_write(np.arange(block.op_count))
        counts = block.computes & (block.values.row[made] >= 0)
        kind = token(mapped(block.operator, lambda one: hash(block.texts.operator(one).family)), block.phase)
        reader, place = spread(np.diff(block.read_starts)[: block.op_count])
        read = block.root[block.reads[: len(reader)]]
        weight = np.zeros(block.op_count, np.int64)
        weight[reader[block.is_weight[read]]] = block.storage[read[block.is_weight[read]]] + 1
        layer = weight[np.maximum.accumulate(np.where(weight > 0, np.arange(block.op_count), 0))]
        line = token(kind, block.code_hashes(), block.module_ids())
        shared = token(kind[reader], place, block.storage[read])
        members = np.concatenate([made[counts], made[counts], made[reader[counts[reader]]]])
        return members, np.concatenate([line[counts], token(line, layer)[counts], shared[counts[reader]]])


class Counterparts:
    """Nothing is worked out until it is asked for: runs with the same ops never need it."""

    def __init__(self, a: Block, b: Block) -> None:
        self._blocks = a, b

    @cached_property
    def _stocks(self) -> tuple[_Stock, _Stock]:
        return _Stock(self._blocks[0]), _Stock(self._blocks[1])

    def exist(self, side: int, values: Array, limit: Array | float) -> Array:
        """For each of these values of one run, whether the other run has its elements in that step, within `limit`."""
        return np.asarray(self.matches(side, values, limit) > Match.NONE)

    def matches(self, side: int, values: Array, limit: Array | float) -> Array:
        if not len(values):
            return np.zeros(0, np.int8)
        ours, limits = self._stocks[side], np.zeros(len(self._blocks[side].source))
        limits[values] = limit
        pools, wanted = ours.pools, np.unique(values)
        asked = np.flatnonzero(np.isin(pools.members, wanted))
        owners, first, places = np.unique(pools.owners[asked], return_index=True, return_inverse=True)
        found = self._search(
            side,
            np.append(wanted, np.full(len(owners), -1)),
            ours.block.values.bags(wanted) + pools.bags[owners],
            np.append(ours.steps[wanted], pools.steps[owners]),
            limits[np.append(wanted, pools.members[asked[first]])],
        )
        matches = np.zeros(len(limits), np.int8)
        matches[pools.members[asked[found[len(wanted) :][places] > Match.NONE]]] = Match.IN_PARTS
        alone = found[: len(wanted)]
        matches[wanted] = np.where(matches[wanted] > 0, np.maximum(matches[wanted], alone), alone)
        return np.asarray(matches[values] * (ours.block.values.row[values] >= 0))

    def pool_sizes(self, side: int, values: list[int]) -> list[int]:
        pools = self._stocks[side].pools
        sizes: list[int] = pools.bags.numel[pools.owners[np.isin(pools.members, values)]].tolist()
        return sizes

    def _search(self, side: int, wanted: Array, bags: Bags, steps: Array, limits: Array) -> Array:
        """Equal bags are enough, unless the order can be compared too: at equal shapes, or where it nearly agrees."""
        ours, theirs = self._blocks[side].values, self._blocks[1 - side].values
        offered, their_bags, their_steps = self._stocks[1 - side].offers(np.unique(bags.numel))
        order, centre = _places(token(their_steps, their_bags.numel), their_bags, token(steps, bags.numel), bags)
        in_order, refuted, as_bag, in_parts = np.zeros((4, len(wanted)), bool)
        for offset in range(-_NEIGHBOURS, _NEIGHBOURS) if len(order) else ():
            tried = order[(centre + offset).clip(0, len(order) - 1)]
            rows = np.flatnonzero((their_steps[tried] == steps) & (bags.distance(their_bags[tried]) <= limits))
            left, right = wanted[rows], offered[tried[rows]]
            has_order = (left >= 0) & (right >= 0)
            distance = ours.distance_as_measured(left, theirs, right)
            same_layout = (ours.frame[left] == theirs.frame[right]) & (ours.shape[left] == theirs.shape[right])
            as_bag[rows] |= has_order
            in_parts[rows] |= np.minimum(bags.parts[rows], their_bags.parts[tried[rows]]) <= _MOST_PARTS
            in_order[rows] |= has_order & (distance <= limits[rows])
            refuted[rows] |= has_order & (same_layout | (distance < _UNSHUFFLED * bags[rows].spread))
        found = [Match.IN_ORDER, Match.REFUTED, Match.AS_BAG, Match.IN_PARTS]
        return np.select([in_order, refuted, as_bag, in_parts], found, Match.NONE)


def _places(offered_keys: Array, offered: Bags, wanted_keys: Array, wanted: Bags) -> tuple[Array, Array]:
    """The offered bags sorted by key and rank, and where each wanted one would stand among them."""
    count = len(offered_keys)
    order = np.lexsort((np.append(offered.rank, wanted.rank), np.append(offered_keys, wanted_keys)))
    is_offered = order < count
    places = np.zeros(len(wanted_keys), int)
    places[order[~is_offered] - count] = np.cumsum(is_offered)[~is_offered]
    return order[is_offered], places
