"""One step of a trace: its columns as NumPy arrays, and single rows as objects."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analyzer.reading.model import Mark, Node, Op, PhaseName, Summary, Value
from analyzer.reading.notes import Note, Notes
from analyzer.reading.texts import Texts
from recorder.tracefile import schema
from recorder.tracefile.reader import TraceFile
from recorder.tracefile.schema import NO_ROW, MarkFlag, OperandFlag, OpFlag, Role, StepFlag, ValueFlag

PHASES: tuple[PhaseName, ...] = ("forward", "backward", "optimizer")
_SUMMARY_FIELDS = schema.SUMMARY.names or ()
_WHOLE_COLUMN_ROWS = 200_000  # in a longer step, single rows are read from the file instead


class Step:
    """Get one from `Trace.step`. Indices are relative to the step, as in docs/trace-format.md."""

    def __init__(
        self, file: TraceFile, texts: Texts, rank: int, number: int, flags: StepFlag, spans: dict[str, tuple[int, int]]
    ) -> None:
        self.file, self.texts, self.rank = file, texts, rank
        self.number = number
        self.flags = flags
        self._spans = spans
        self._columns: dict[tuple[str, str], NDArray[Any]] = {}
        self._values: dict[int, Value] = {}
        self._ops: dict[int, Op] = {}

    def __len__(self) -> int:
        return self.rows("ops")

    def rows(self, table: str) -> int:
        start, stop = self._spans[table]
        return stop - start

    def column(self, table: str, name: str) -> NDArray[Any]:
        if (table, name) not in self._columns:
            self._columns[table, name] = self.file.column(table, name, *self._spans[table])
        return self._columns[table, name]

    def _cell(self, table: str, name: str, row: int) -> Any:
        if self.rows(table) <= _WHOLE_COLUMN_ROWS or (table, name) in self._columns:
            return self.column(table, name).item(row)
        start = self._spans[table][0] + row
        return self.file.column(table, name, start, start + 1).item(0)

    @cached_property
    def operand_starts(self) -> NDArray[np.int64]:
        """Op `i` owns the rows `operand_starts[i]:operand_starts[i + 1]` of `operands`, inputs first."""
        return _starts(self.column("ops", "inputs") + self.column("ops", "outputs"))

    @cached_property
    def scalar_starts(self) -> NDArray[np.int64]:
        return _starts(self.column("ops", "scalars"))

    @cached_property
    def operand_ops(self) -> NDArray[np.int32]:
        """For each row of `operands`, its op."""
        return np.repeat(np.arange(len(self), dtype=np.int32), np.diff(self.operand_starts))

    @cached_property
    def operand_is_output(self) -> NDArray[np.bool_]:
        counts = np.stack([self.column("ops", "inputs"), self.column("ops", "outputs")], axis=1).ravel()
        return np.repeat(np.tile([False, True], len(self)), counts)

    @cached_property
    def summary_rows(self) -> NDArray[np.int32]:
        """For each value, its row of `summaries` (its own or its `like`'s), or NO_ROW if it was not measured."""
        rows = np.full(self.rows("values") + 1, NO_ROW, dtype=np.int32)  # the last entry answers for `like == NO_ROW`
        rows[self.column("summaries", "value")] = np.arange(self.rows("summaries"))
        return np.where(rows[:-1] == NO_ROW, rows[self.column("values", "like")], rows[:-1])

    def summary_column(self, name: str, missing: float = 0) -> NDArray[Any]:
        """One summary field for each value, with `missing` where it was not measured."""
        column = self.file.column("summaries", name, *self._spans["summaries"])
        return np.append(column, np.array(missing).astype(column.dtype))[self.summary_rows]

    @cached_property
    def value_kinds(self) -> NDArray[np.uint8]:
        """For each value, the `Kind` bits that it holds."""
        kinds = np.zeros(self.rows("values"), dtype=np.uint8)
        for bit, name in enumerate(("nan", "pos_inf", "neg_inf")):
            kinds |= (self.summary_column(name) > 0).astype(np.uint8) << bit
        return kinds

    @cached_property
    def value_peaks(self) -> NDArray[np.float64]:
        """For each value, its largest finite magnitude."""
        peaks: NDArray[np.float64] = np.fmax(np.abs(self.summary_column("min")), np.abs(self.summary_column("max")))
        return np.nan_to_num(peaks)

    @cached_property
    def producers(self) -> NDArray[np.int32]:
        """For each value, the op that made it (views included), or NO_ROW if an op read it first."""
        values = self.column("operands", "value")
        first_row = np.full(self.rows("values"), len(values), dtype=np.int64)
        np.minimum.at(first_row, values, np.arange(len(values)))
        made_by = np.append(np.where(self.operand_is_output, self.operand_ops, NO_ROW), NO_ROW)
        return made_by[first_row].astype(np.int32)

    def value(self, index: int) -> Value:
        if index not in self._values:
            self._values[index] = self._build_value(int(index))
        return self._values[index]

    def _build_value(self, index: int) -> Value:
        storage, version, layout, offset, name, flags = (
            self._cell("values", name, index) for name in ("storage", "version", "layout", "offset", "name", "flags")
        )
        row = int(self.summary_rows[index])
        summary = None if row == NO_ROW else self._build_summary(row)
        borrowed = row != NO_ROW and self._cell("summaries", "value", row) != index
        if borrowed and not name:  # `weight.t()` is still the weight
            name = self._cell("values", "name", self._cell("values", "like", index))
        ordered = not (borrowed and flags & ValueFlag.REORDERED)
        return Value(
            self.number,
            index,
            self.texts.name(name),
            storage,
            version,
            offset,
            self.texts.layout(layout),
            ValueFlag(flags),
            summary,
            ordered,
        )

    def _build_summary(self, row: int) -> Summary:
        cells = {name: self._cell("summaries", name, row) for name in _SUMMARY_FIELDS}
        projections = tuple(cells.pop(f"projection{index}") for index in range(schema.PROJECTIONS))
        samples = tuple(cells.pop(f"sample{index}") for index in range(schema.SAMPLES))
        return Summary(**cells, projections=projections, samples=samples)

    def op(self, index: int) -> Op:
        if index not in self._ops:
            self._ops[index] = self._build_op(int(index))
        return self._ops[index]

    def _build_op(self, index: int) -> Op:
        operator, arguments, inputs, phase, flags, node = (
            self._cell("ops", name, index) for name in ("operator", "arguments", "inputs", "phase", "flags", "node")
        )
        rows = slice(*self.operand_starts[index : index + 2])
        values = tuple(self.value(value) for value in self.column("operands", "value")[rows].tolist())
        operand_flags = tuple(OperandFlag(bits) for bits in self.column("operands", "flags")[rows].tolist())
        scalars = self.column("scalars", "number")[slice(*self.scalar_starts[index : index + 2])].tolist()
        return Op(
            step=self.number,
            index=index,
            rank=self.rank,
            operator=self.texts.operator(operator),
            phase=PHASES[phase],
            module=self.texts.name(int(self.op_modules[index])),
            node=None if node == NO_ROW else self.texts.name(self._cell("nodes", "name", node)),
            node_index=None if node == NO_ROW else node,
            stack=self.texts.stack(int(self.op_stacks[index])),
            arguments=self.texts.arguments(arguments, scalars),
            inputs=values[:inputs],
            outputs=values[inputs:],
            input_flags=operand_flags[:inputs],
            output_flags=operand_flags[inputs:],
            flags=OpFlag(flags),
        )

    @cached_property
    def op_stacks(self) -> NDArray[np.uint32]:
        """For each op, the string id of the stack to show: for a built-in backward op, that of its forward op."""
        borrowed = np.append(self.column("nodes", "stack"), np.uint32(0))[self.column("ops", "node")]
        own = (self.column("ops", "flags") & int(OpFlag.OWN_STACK) != 0) | (borrowed == schema.NO_TEXT)
        return np.where(own, self.column("ops", "stack"), borrowed)

    @cached_property
    def op_modules(self) -> NDArray[np.uint32]:
        """For each op, the string id of its module: for a built-in backward op, that of its forward op."""
        borrowed = np.append(self.column("nodes", "module"), np.uint32(0))[self.column("ops", "node")]
        own = self.column("ops", "module")
        return np.where(own == schema.NO_TEXT, borrowed, own)

    def node(self, index: int) -> Node:
        name, sequence, back, forward, stack, module, leaf = (
            self._cell("nodes", name, index) for name in schema.STEP_TABLES["nodes"].names or ()
        )
        gradients = self._rows_of_node("gradients", index, ("emitted", "slot", "value"))
        edges = self._rows_of_node("edges", index, ("slot", "target", "target_slot"))
        return Node(
            step=self.number,
            index=int(index),
            name=self.texts.name(name) or "?",
            sequence=sequence,
            forward_op=None if forward == NO_ROW else (self.number - back, forward),
            stack=self.texts.stack(stack),
            module=self.texts.name(module),
            leaf=None if leaf == NO_ROW else self.value(leaf),
            edges={slot: (target, target_slot) for slot, target, target_slot in edges},
            received={slot: self.value(value) for emitted, slot, value in gradients if not emitted},
            emitted={slot: self.value(value) for emitted, slot, value in gradients if emitted},
        )

    @cached_property
    def _node_orders(self) -> dict[str, tuple[NDArray[np.intp], NDArray[np.int32]]]:
        orders = {table: np.argsort(self.column(table, "node"), kind="stable") for table in ("edges", "gradients")}
        return {table: (order, self.column(table, "node")[order]) for table, order in orders.items()}

    def _rows_of_node(self, table: str, node: int, names: tuple[str, ...]) -> list[tuple[int, ...]]:
        order, nodes = self._node_orders[table]
        rows = order[slice(*nodes.searchsorted(np.array([node, node + 1], dtype=nodes.dtype)))]
        return list(zip(*(self.column(table, name)[rows].tolist() for name in names), strict=True))

    def mark(self, row: int) -> Mark:
        position, role, name, value, optimizer, flags = (
            self._cell("marks", name, row) for name in schema.STEP_TABLES["marks"].names or ()
        )
        marked = None if value == NO_ROW else self.value(value)
        return Mark(
            self.number,
            position,
            Role(role),
            self.texts.name(name) or "",
            marked,
            self.texts.name(optimizer),
            MarkFlag(flags),
        )

    def marks(self, role: Role) -> list[Mark]:
        return [self.mark(row) for row in np.flatnonzero(self.column("marks", "role") == role).tolist()]

    def notes(self, kind: str, op: int | None = None) -> list[Note]:
        return self._notes.find(kind, op)

    def note_about_value(self, kind: str, value: int) -> Note | None:
        return next(reversed(self.notes_about(kind, "value", value)), None)

    def notes_about(self, kind: str, key: str, number: int) -> list[Note]:
        return self._notes.by_key(kind, key).get(number, [])

    @cached_property
    def _notes(self) -> Notes:
        spans = self._spans
        return Notes(self.file, "", spans["notes"], spans["note_text"][0], spans["note_data"][0])

    def consumers(self, value: int) -> list[Op]:
        """The ops of this step that take this very value as an input."""
        rows = (self.column("operands", "value") == value) & ~self.operand_is_output
        return [self.op(index) for index in np.unique(self.operand_ops[rows]).tolist()]


def _starts(counts: NDArray[Any]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
