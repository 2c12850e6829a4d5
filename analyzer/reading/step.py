"""One step of a trace: its columns as NumPy arrays, and single rows as objects."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from analyzer.reading.arrays import Array, Groups, mapped, starts_of
from analyzer.reading.model import Layout, Mark, Node, Op, Operator, PhaseName, Summary, Value
from analyzer.reading.notes import Note, Notes
from analyzer.reading.texts import Texts
from recorder.tracefile import schema
from recorder.tracefile.reader import TraceFile
from recorder.tracefile.schema import NO_ROW, MarkFlag, OperandFlag, OpFlag, Role, StepFlag, ValueFlag

PHASES: tuple[PhaseName, ...] = ("forward", "backward", "optimizer")
_BLOCK_ROWS = 2048  # single rows are read from the file this many at a time
_operand_flags, _op_flags, _value_flags = cache(OperandFlag), cache(OpFlag), cache(ValueFlag)  # enums are slow to call
_PROJECTIONS = slice(-schema.PROJECTIONS - schema.SAMPLES, -schema.SAMPLES)  # of a summary; the samples follow
_Index = TypeVar("_Index")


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
        self._blocks: dict[tuple[str, int], Array] = {}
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

    def tuples(self, table: str, *names: str, rows: Array | slice = slice(None)) -> list[tuple[Any, ...]]:
        return list(zip(*(self.column(table, name)[rows].tolist() for name in names), strict=True))

    def _row(self, table: str, row: int) -> tuple[Any, ...]:
        block, place = divmod(row, _BLOCK_ROWS)
        if (table, block) not in self._blocks:
            start, dtype = self._spans[table][0] + block * _BLOCK_ROWS, schema.STEP_TABLES[table]
            stop = min(start + _BLOCK_ROWS, self._spans[table][1])
            columns = [self.file.column(table, name, start, stop) for name in dtype.names or ()]
            self._blocks[table, block] = np.asarray(np.rec.fromarrays(columns, dtype=dtype))
        return tuple(self._blocks[table, block].item(place))

    def ops_where(self, test: Callable[[Operator], bool]) -> NDArray[np.bool_]:
        return mapped(self.column("ops", "operator"), lambda operator: test(self.texts.operator(operator)), bool)

    def values_where(self, test: Callable[[Layout], bool]) -> NDArray[np.bool_]:
        return mapped(self.column("values", "layout"), lambda layout: test(self.texts.layout(layout)), bool)

    @cached_property
    def operand_starts(self) -> NDArray[np.int32]:
        """Op `i` owns the rows `operand_starts[i]:operand_starts[i + 1]` of `operands`, inputs first."""
        return starts_of(self.column("ops", "inputs") + self.column("ops", "outputs"))

    @cached_property
    def scalar_starts(self) -> NDArray[np.int32]:
        return starts_of(self.column("ops", "scalars"))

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

    def value(self, index: int) -> Value:
        if index not in self._values:
            self._values[index] = self._build_value(int(index))
        return self._values[index]

    def _build_value(self, index: int) -> Value:
        storage, version, layout, offset, like, name, bits = self._row("values", index)
        summary, ordered, flags = None, True, _value_flags(bits)
        if (row := self.summary_rows.item(index)) != NO_ROW:
            owner, *cells = self._row("summaries", row)
            projections, samples = tuple(cells[_PROJECTIONS]), tuple(cells[_PROJECTIONS.stop :])
            summary = Summary(*cells[: _PROJECTIONS.start], projections, samples)  # type: ignore[call-arg]
            if owner != index:
                name = name or self._row("values", like)[-2]  # `weight.t()` is still the weight
                ordered = ValueFlag.REORDERED not in flags
        name, layout = self.texts.name(name), self.texts.layout(layout)
        return Value(self.number, index, name, storage, version, offset, layout, flags, summary, ordered)

    def op(self, index: int) -> Op:
        if index not in self._ops:
            self._ops[index] = self._build_op(int(index))
        return self._ops[index]

    def _build_op(self, index: int) -> Op:
        operator, arguments, _, _, node, inputs, outputs, _, phase, flags = self._row("ops", index)
        start = self.operand_starts.item(index)
        rows = slice(start, start + inputs + outputs)
        values = tuple(map(self.value, self.column("operands", "value")[rows].tolist()))
        operand_flags = tuple(map(_operand_flags, self.column("operands", "flags")[rows].tolist()))
        return Op(
            step=self.number,
            index=index,
            rank=self.rank,
            operator=self.texts.operator(operator),
            phase=PHASES[phase],
            module=self.texts.name(self.op_modules.item(index)),
            node=None if node == NO_ROW else self.texts.name(self._row("nodes", node)[0]),
            node_index=None if node == NO_ROW else node,
            stack=self.texts.stack(self.op_stacks.item(index)),
            arguments=self.texts.arguments(arguments, self.scalars(index)),
            inputs=values[:inputs],
            outputs=values[inputs:],
            input_flags=operand_flags[:inputs],
            output_flags=operand_flags[inputs:],
            flags=_op_flags(flags),
        )

    def scalars(self, op: int) -> tuple[float, ...]:
        start, stop = self.scalar_starts.item(op), self.scalar_starts.item(op + 1)
        return tuple(self.column("scalars", "number")[start:stop].tolist()) if stop > start else ()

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
        name, sequence, back, forward, stack, module, leaf = self._row("nodes", index)
        gradients = self.tuples("gradients", "emitted", "slot", "value", rows=self._by_node["gradients"][index])
        edges = self.tuples("edges", "slot", "target", "target_slot", rows=self._by_node["edges"][index])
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
    def _by_node(self) -> dict[str, Groups]:
        return {table: Groups(self.column(table, "node")) for table in ("edges", "gradients")}

    def mark(self, row: int) -> Mark:
        position, role, name, value, optimizer, flags = self._row("marks", row)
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
        notes = self._notes.by_key(kind, "value").get(value)
        return notes[-1] if notes else None

    def notes_about(self, kind: str, key: str, number: int) -> list[Note]:
        return self._notes.by_key(kind, key).get(number, [])

    @cached_property
    def _notes(self) -> Notes:
        spans = self._spans
        return Notes(self.file, "", spans["notes"], spans["note_text"][0], spans["note_data"][0])


def once_per_step(build: Callable[[Step], _Index]) -> Callable[[Step], _Index]:
    """Caches what `build` returns until the step is dropped, so the result must not refer to the step."""
    built: WeakKeyDictionary[Step, _Index] = WeakKeyDictionary()
    return lambda step: built[step] if step in built else built.setdefault(step, build(step))
