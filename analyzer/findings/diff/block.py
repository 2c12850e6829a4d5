"""Consecutive steps of one trace as a dataflow graph in columns.

Many short steps are compared in one go, since a NumPy call for each would cost more than the comparison. A mark (the
loss, a gradient, a parameter) is a node like an op, with one input and no output; marks come after all the ops.
"""

from functools import cached_property

import numpy as np

from analyzer.dataflow.index import dataflow
from analyzer.dataflow.unwritten import Unwritten
from analyzer.findings.diff.operators import Trait, scratch_mask, traits_of
from analyzer.findings.diff.values import Values
from analyzer.reading.arrays import Array, group_max, look_up, mapped, spread, starts_of
from analyzer.reading.model import Mark, Op, Value, own_frame
from analyzer.reading.rows import Rows
from analyzer.reading.step import Step
from recorder.tracefile.schema import NO_TEXT, OperandFlag, OpFlag, Role, ValueFlag


class Block:
    """`source[v]` is the output whose elements value `v` holds, seen through views, copies and casts, or -1."""

    def __init__(self, rows: Rows, unwritten: Unwritten) -> None:
        self.rows = rows
        self.texts = rows.trace.texts
        self.values = Values(rows, unwritten.among(rows))
        self.operator = rows.column("ops", "operator")
        self.op_count = len(self.operator)
        self.op_step = rows.steps("ops")
        self.phase = rows.column("ops", "phase")
        self.op_flags = rows.column("ops", "flags")
        self.traits = mapped(self.operator, lambda one: traits_of(self.texts.operator(one)), np.uint16)
        self.mark_value = rows.reference("marks", "value", "values")
        self.mark_role = rows.column("marks", "role")
        self.mark_names = rows.column("marks", "name")
        self.mark_step = rows.steps("marks")
        self._follow_copies(self._read_operands())

    def _read_operands(self) -> Array:
        """Returns, for each value, the output that last wrote its storage, or -1."""
        inputs = self.rows.column("ops", "inputs")
        owner, place = spread(inputs + self.rows.column("ops", "outputs"))
        value = self.rows.column("operands", "value") + self.rows.starts("values")[self.op_step][owner]
        flags = self.rows.column("operands", "flags")
        slot = place - inputs.astype(np.int32)[owner]
        active = self.traits[owner] & int(Trait.IDLE) == 0
        read = active & (slot < 0) & (flags & int(OperandFlag.READ) != 0)
        made = active & (slot >= 0) & (flags & int(OperandFlag.WRITTEN) != 0)
        marks = np.ones(len(self.mark_value), np.int64)
        self.reads = np.concatenate([value[read], self.mark_value, [-1]]).astype(np.int32)
        self.read_starts = starts_of(np.append(np.bincount(owner[read], minlength=self.op_count), marks))
        self.writes = np.append(value[made], np.int32(-1))
        self.write_starts = starts_of(np.append(np.bincount(owner[made], minlength=self.op_count), marks - 1))
        self.read_needs_grad = flags[read] & int(OperandFlag.REQUIRES_GRAD) != 0
        self.writer = np.full(len(self.values.row), -1, np.int32)
        self.writer[value[made]] = owner[made]

        storage = self.rows.column("values", "storage") << 32 | self.rows.column("values", "version")
        written_as = np.append(look_up(storage[value[made]], value[made], storage), np.int32(-1))
        written_as[value[made]] = value[made]
        scratch = mapped(self.operator, lambda one: scratch_mask(self.texts.operator(one)), np.int32)[owner[made]]
        ignored = np.zeros(len(self.writer), bool)
        ignored[value[made][scratch >> slot[made].clip(max=30) & 1 == 1]] = True
        self.values.row[ignored[written_as]] = -1
        return written_as

    def _follow_copies(self, written_as: Array) -> None:
        ops = np.arange(self.op_count)
        copied, copy = self.first_read(ops), self.first_write(ops)
        eps = self.values.eps
        keeps_numbers = (eps[copy] > 0) | (self.values.dtype[copy] == self.values.dtype[copied])
        copies = (self.traits & int(Trait.DUPLICATES) != 0) & keeps_numbers & (copied >= 0) & (copied != copy)
        self.computes = (self.traits & int(Trait.IDLE) == 0) & ~copies & ((copied >= 0) | (copy >= 0))
        self.computes &= (self.traits & int(Trait.DUPLICATES) == 0) | ~keeps_numbers & (copy >= 0)

        copy_of = np.full(len(eps), -1, np.int32)
        copy_of[copy[copies]] = copied[copies]
        copy_of[-1] = -1
        copy_of = copy_of[written_as]
        self.root = np.where(copy_of < 0, np.arange(len(eps), dtype=np.int32), copy_of)
        self.path_eps = np.maximum(eps, eps[self.root])  # of the coarsest dtype that the elements passed through
        for _ in range(32):  # each round doubles the length of the chains that are resolved
            further = self.root[self.root]
            self.path_eps = np.maximum(self.path_eps, self.path_eps[self.root])
            if (further == self.root).all():
                break
            self.root = further
        self.source = written_as[self.root]
        self.source[~np.append(self.computes, False)[self.writer[self.source]]] = -1
        self.is_read = np.zeros(len(eps), bool)
        counted = np.append(self.computes, np.ones(len(self.mark_value), bool))
        self.is_read[self.source[self.reads[:-1][np.repeat(counted, np.diff(self.read_starts))]]] = True

    def first_read(self, nodes: Array) -> Array:
        starts = self.read_starts[nodes]
        return np.where(self.read_starts[nodes + 1] > starts, self.reads[starts], -1)

    def first_write(self, nodes: Array) -> Array:
        starts = self.write_starts[nodes]
        return np.where(self.write_starts[nodes + 1] > starts, self.writes[starts], -1)

    def before_copy(self, value: int) -> int:
        """The value that was copied to make this one, with the same bits in the same order; or -1."""
        values, made = self.values, self.values.owner[value]
        op = self.writer[made]
        if op < 0 or self.computes[op] or values.frame[value] or not self.reads_of(op):
            return -1
        copied = self.reads_of(op)[0]
        is_whole = values.numel[copied] == values.numel[made] and values.dtype[copied] == values.dtype[made]
        return copied if is_whole and copied < made and values.row[copied] >= 0 else -1

    def reads_of(self, node: int) -> list[int]:
        values: list[int] = self.reads[self.read_starts[node] : self.read_starts[node + 1]].tolist()
        return values

    def writes_of(self, node: int) -> list[int]:
        values: list[int] = self.writes[self.write_starts[node] : self.write_starts[node + 1]].tolist()
        return values

    def is_outside(self, values: Array | int) -> Array:
        return np.asarray(self.values.flags[self.root[values]] & int(ValueFlag.OUTSIDE) != 0)

    @cached_property
    def term_size(self) -> Array:
        """For each op, how large its result would be if the terms that it adds had independent signs."""
        reads, starts = self.reads[: self.read_starts[self.op_count]], self.read_starts[: self.op_count + 1]
        size = group_max(self.values.rms(reads), starts)
        ops = np.flatnonzero(self.traits & int(Trait.REDUCES))
        terms = self.values.numel[self.first_read(ops)] / self.values.numel[self.first_write(ops)].clip(min=1)
        averages = mapped(self.operator[ops], lambda one: self.texts.operator(one).key == "aten.mean", bool)
        size[ops] *= terms.clip(min=1) ** np.where(averages, -0.5, 0.5)
        return size

    @cached_property
    def position(self) -> Array:
        """For each node, twice the number of ops before it, and one more for an op: the order they happened in."""
        marks = self.rows.column("marks", "position") + self.rows.starts("ops")[self.mark_step]
        return np.append(2 * np.arange(self.op_count, dtype=np.int32) + 1, 2 * marks)

    @cached_property
    def offsets(self) -> Array:
        return np.append(self.rows.column("values", "offset"), 0)

    @cached_property
    def storage(self) -> Array:
        return np.append(self.rows.column("values", "storage").astype(np.int64), -1)

    @cached_property
    def is_weight(self) -> Array:
        """For each value, whether it is a parameter or a buffer, or a view of one."""
        marked = self.mark_value[(self.mark_role == Role.PARAMETER) | (self.mark_role == Role.BUFFER)]
        flagged = np.flatnonzero(self.values.flags & int(ValueFlag.PARAMETER))
        return np.isin(self.storage, self.storage[np.append(marked, flagged)]) & (self.storage >= 0)

    @cached_property
    def follows_data(self) -> Array:
        """For each value, whether it depends on a tensor that was drawn, or came from outside and is no weight."""
        found = (self.source < 0) & ~self.is_weight[self.root] & (self.storage >= 0)
        found[self.first_write(self.rows.reference("generators", "op", "ops"))] = True
        found[-1] = False
        follows, source, reads, writes, read_starts, write_starts = (
            column.data for column in (found, self.source, self.reads, self.writes, self.read_starts, self.write_starts)
        )
        for op in np.flatnonzero(self.computes).tolist():
            if any(follows[read] or follows[source[read]] for read in reads[read_starts[op] : read_starts[op + 1]]):
                for made in writes[write_starts[op] : write_starts[op + 1]]:
                    follows[made] = True
        return np.asarray(found | found[self.source])

    def module_ids(self) -> Array:
        own = self.rows.column("ops", "module")
        return np.where(own == NO_TEXT, self._of_node("module"), own)

    def code_hashes(self) -> Array:
        """For each op, a hash of its source line's text, which outlasts a move to another file or line."""
        borrowed = self._of_node("stack")
        own = (self.op_flags & int(OpFlag.OWN_STACK) != 0) | (borrowed == NO_TEXT)
        stacks = np.where(own, self.rows.column("ops", "stack"), borrowed)
        return mapped(stacks, lambda one: hash(getattr(own_frame(self.texts.stack(one)), "code", "")))

    def _of_node(self, name: str) -> Array:
        column = np.append(self.rows.column("nodes", name), np.uint32(NO_TEXT))
        return np.asarray(column[self.rows.reference("ops", "node", "nodes")])

    def text_hashes(self, ids: Array) -> Array:
        return mapped(ids, lambda one: hash(self.texts.name(one) or ""))

    def locate(self, table: str, row: int) -> tuple[Step, int]:
        starts = self.rows.starts(table)
        place = int(np.searchsorted(starts, row, "right")) - 1
        return self.rows.trace.step(self.rows.numbers[place]), int(row - starts[place])

    def op(self, node: int) -> Op:
        step, index = self.locate("ops", node)
        return step.op(index)

    def mark(self, node: int) -> Mark:
        step, index = self.locate("marks", node - self.op_count)
        return step.mark(index)

    def value(self, value: int) -> Value | None:
        if value < 0:
            return None
        step, index = self.locate("values", value)
        return step.value(index)

    def first_reader(self, index: int) -> Op | None:
        return next(iter(self.consumers(self.value(index))), None)

    def consumers(self, value: Value | None) -> list[Op]:
        if value is None:
            return []
        step = self.rows.trace.step(value.step)
        return [step.op(index) for index in dataflow(step).consumers(value)]
