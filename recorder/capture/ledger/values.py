"""Identifies each value by its storage, write count and geometry, and summarises it once. Holds no tensor."""

import struct
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from recorder import stats
from recorder.capture.ledger.layouts import Layout
from recorder.capture.ledger.rows import Rows, packer
from recorder.internals.operators import Operator
from recorder.internals.private import Unobserved
from recorder.internals.tensors import PLAIN_TYPES, has_own_dispatch, kind_of, shape_of, unwrapped
from recorder.stats import Measurement, measure_dense
from recorder.tracefile.schema import NO_ROW, NO_TEXT, STEP_TABLES, SUMMARY, ValueFlag

WEIGHT = 1 << 29  # small enough for Python to compare quickly
_MAX_LAYOUTS = 10_000
_OUTSIDE, _UNWRITTEN, _REORDERED = int(ValueFlag.OUTSIDE), int(ValueFlag.UNWRITTEN), int(ValueFlag.REORDERED)
_ROW = STEP_TABLES["values"]
_NAME_AND_FLAGS = struct.Struct("<IB")  # the end of a row
_FIELDS: Any = SUMMARY.fields
_SAMPLES_START = _FIELDS["sample0"][1]
_NO_SAMPLES = struct.pack("<d", float("nan")) * ((SUMMARY.itemsize - _SAMPLES_START) // 8)
_functorch = torch._C._functorch
_pack_value = packer("values")
_pack_index = struct.Struct("<i").pack

Geometry = tuple[int, int]  # the layout's string id, and the offset


class Value:
    __slots__ = ("flags", "index", "layout", "like", "measured", "measurement", "offset", "storage")

    def __init__(self, index: int, storage: "Storage", layout: Layout, offset: int, flags: int) -> None:
        self.index = index
        self.like = index  # the value that owns the summary
        self.storage = weakref.ref(storage)  # a cycle would leave every dead value to the garbage collector
        self.layout = layout
        self.offset = offset
        self.flags = flags
        self.measured = False  # whether it was tried
        self.measurement: Measurement | None = None

    @property
    def kinds(self) -> int:
        return self.measurement[1] if self.measurement else 0


class Storage:
    __slots__ = (
        "__weakref__",
        "earlier",
        "flags",
        "id",
        "model_pass",
        "names",
        "stamp",
        "trail",
        "trusted",
        "values",
        "version",
        "watcher",
    )

    def __init__(self, storage_id: int, stamp: int) -> None:
        self.id = storage_id
        self.version = 0
        self.flags = _OUTSIDE
        self.stamp = stamp  # the step in which `values` were declared
        self.values: dict[Geometry, Value] = {}
        self.earlier: dict[Geometry, Value] | None = None  # this version's values in an earlier step
        self.names: dict[Geometry, tuple[int, int]] | None = None  # string id and flags
        self.trusted = False  # a parameter or optimizer state, which is not measured again in each step
        self.watcher: Any = None
        self.model_pass = 0  # the latest forward pass whose weights its elements depend on, or WEIGHT
        self.trail: object = None  # what `Trails` knows of the infs and nans in it

    def note_write(self, flags: int) -> None:
        self.version += 1
        self.flags = flags
        self.values = {}
        self.earlier = None
        if flags & _OUTSIDE:
            self.trail = None


class Values:
    def __init__(self, rows: Rows, variable_name: Callable[[torch.Tensor], str], keep_samples: bool) -> None:
        self._rows = rows
        self._variable_name = variable_name
        self._keep_samples = keep_samples
        self._storages: dict[int, Storage] = {}
        self._opaque: dict[int, Storage] = {}  # by the tensor's address, which may be reused
        self._layouts: dict[Any, Layout] = {}
        self._storage_count = 0
        self._stamp = 0
        self.report_failure: Callable[[Exception], None] | None = None  # of a summary that should have been possible
        # `read` for hooks and marks, which unlike an op may come before a collective has delivered the elements.
        self.look: Callable[[torch.Tensor], Value] = self.read

    def settle(self) -> None:
        """Makes sure that every summary has arrived. Here each does at once."""

    def is_waiting(self, value: Value) -> bool:
        """Whether its summary has yet to arrive."""
        return False

    def when_measured(self, action: Callable[[], None]) -> None:
        """Runs the action once every summary so far has arrived. Actions run in the order in which they were given."""
        action()

    def storage_of(self, tensor: torch.Tensor) -> Storage:
        return self._locate(tensor)[2]

    def forget(self, tensor: torch.Tensor) -> None:
        """The tensor's next reader declares and measures it anew."""
        _, _, storage, layout, offset = self._locate(tensor)
        storage.values.pop((layout.string_id, offset), None)

    def forget_all(self) -> None:
        """Any storage may have just been written unseen."""
        for storage in list(self._storages.values()):
            storage.note_write(_OUTSIDE)

    def begin_step(self) -> None:
        self._stamp += 1
        self._opaque.clear()

    def distrust(self) -> None:
        """Anything may have been written while the recorder was not looking."""
        for storage in list(self._storages.values()):
            storage.trusted = False

    def close(self) -> None:
        for storage in list(self._storages.values()):
            storage.watcher = None
        self._storages.clear()

    def read(self, tensor: torch.Tensor, measure: bool = True) -> Value:
        """The value that the tensor holds now."""
        plain, memory, storage, layout, offset = self._locate(tensor)
        value = storage.values.get((layout.string_id, offset))
        if value is None:
            return self._first_read(tensor, plain, memory, storage, layout, offset, measure)
        if measure and not value.measured:
            self._attach(value, self._measure(plain, memory, layout, offset))
        elif measure and memory is None:
            return self.verified(tensor)
        return value

    def verified(self, tensor: torch.Tensor) -> Value:
        """Like `read`, but notices a write that no op showed, as through NumPy or an extension's kernel."""
        plain, memory, storage, layout, offset = self._locate(tensor)
        value = storage.values.get((layout.string_id, offset)) or self.read(tensor)
        if not value.measured:
            return self.read(tensor)
        measurement = self._measure(plain, memory, layout, offset)
        if _agree(measurement, value.measurement, ordered=not value.flags & _REORDERED):
            return value
        storage.note_write(_OUTSIDE)
        return self._attach(self._declare(storage, layout, offset), measurement)

    def written(self, tensor: torch.Tensor, flags: int = 0) -> Value:
        """The value that an op has just written into the tensor. With `flags`, its elements are not there yet."""
        plain, memory, storage, layout, offset = self._locate(tensor)
        storage.note_write(flags)
        value = self._declare(storage, layout, offset)
        return value if flags else self._attach(value, self._measure(plain, memory, layout, offset))

    def adopted(self, tensor: torch.Tensor) -> Value:
        """The value of a tensor that `set_` has laid over a storage, as for a worker's batch or a loaded weight."""
        storage = self.storage_of(tensor)
        if storage.flags & _UNWRITTEN:  # whoever allocated it has filled it unseen
            storage.note_write(_OUTSIDE)
        return self.read(tensor, False)

    def returned(
        self, tensor: torch.Tensor, operator: Operator, tensors: list[torch.Tensor], inputs: list[Value]
    ) -> tuple[Value, bool]:
        """The value of an op's result, and whether the op made its elements, as a view does not."""
        plain, memory, storage, layout, offset = self._locate(tensor)
        for place, source in enumerate(inputs):
            if source.storage() is storage:
                return self._view(storage, layout, offset, operator, tensors[place], source), False
        storage.note_write(_UNWRITTEN if operator.allocates else 0)
        value = self._declare(storage, layout, offset)
        if not operator.allocates:
            self._attach(value, self._measure(plain, memory, layout, offset))
        return value, True

    def give_name(self, tensor: torch.Tensor, name: int, flags: int = 0) -> None:
        """Names the tensor's values from now on. Only the user's name replaces the user's."""
        _, _, storage, layout, offset = self._locate(tensor)
        geometry, names = (layout.string_id, offset), storage.names or {}
        if flags & ValueFlag.PARAMETER:
            storage.model_pass = WEIGHT
        known = names.get(geometry)
        if known == (name, flags) or (known and known[1] & ValueFlag.NAMED and not flags & ValueFlag.NAMED):
            return
        storage.names = names | {geometry: (name, flags)}
        if value := storage.values.get(geometry):
            rows_after = self._rows.value_count - value.index - 1
            end = len(self._rows.values) - rows_after * _ROW.itemsize
            if end > 0:
                value.flags |= flags
                _NAME_AND_FLAGS.pack_into(self._rows.values, end - _NAME_AND_FLAGS.size, name, value.flags)
            else:  # its row is in the file already
                del storage.values[geometry]

    def name_of(self, value: Value) -> int:
        storage = value.storage()
        names = storage.names if storage else None
        return names.get((value.layout.string_id, value.offset), (NO_TEXT, 0))[0] if names else NO_TEXT

    def _locate(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any, Storage, Layout, int]:
        if type(tensor) not in PLAIN_TYPES:
            tensor = unwrapped(tensor)
            if has_own_dispatch(tensor):
                return self._locate_opaque(tensor)
        try:
            memory = tensor.untyped_storage()
            dtype = tensor.dtype
            lazy_bits = tensor.is_neg() + 2 * (dtype.is_complex and tensor.is_conj())
            key = (dtype, tensor.shape, tensor.stride(), tensor.is_cpu or tensor.device, lazy_bits)
        except RuntimeError:  # sparse, nested, mkldnn and functorch's wrappers
            if _functorch.is_functorch_wrapped_tensor(tensor):
                return self._locate(_functorch.get_unwrapped(tensor))
            return self._locate_opaque(tensor)
        layout = self._layouts.get(key) or self._new_layout(key, tensor, "dense")
        return tensor, memory, self._storage_in(memory), layout, tensor.storage_offset()  # type: ignore[return-value]

    def _storage_in(self, memory: torch.UntypedStorage) -> Storage:
        storage = self._storages.get(id(memory))
        if storage is None:
            storage = self._new_storage(memory)
        elif storage.stamp != self._stamp:
            storage.stamp = self._stamp
            storage.earlier = storage.values or storage.earlier
            storage.values = {}
        return storage

    def _locate_opaque(self, tensor: torch.Tensor) -> tuple[torch.Tensor, None, Storage, Layout, int]:
        kind = kind_of(tensor)
        key = (tensor.dtype, shape_of(tensor), kind, tensor.device)
        layout = self._layouts.get(key) or self._new_layout(key, tensor, kind)
        if tensor.layout in stats.SPARSE and type(tensor) in PLAIN_TYPES:  # so that a write to `values()` is its own
            with Unobserved():
                stored = tensor._values() if tensor.is_sparse else tensor.values()
            return tensor, None, self._storage_in(stored.untyped_storage()), layout, 0
        if tensor._cdata not in self._opaque:
            self._storage_count += 1
            self._opaque[tensor._cdata] = Storage(self._storage_count, self._stamp)
        return tensor, None, self._opaque[tensor._cdata], layout, 0

    def _new_layout(self, key: Any, tensor: torch.Tensor, kind: str) -> Layout:
        if len(self._layouts) > _MAX_LAYOUTS:
            self._layouts.clear()
        layout = self._layouts[key] = Layout(tensor, kind, self._rows.strings)
        return layout

    def _new_storage(self, memory: torch.UntypedStorage) -> Storage:
        self._storage_count += 1
        storages, key = self._storages, id(memory)
        storage = Storage(self._storage_count, self._stamp)
        # The callback is `storages.pop(key, reference)`, with no Python frame in which Ctrl-C could be swallowed.
        storage.watcher = weakref.ref(memory, partial(storages.pop, key))
        storages[key] = storage
        return storage

    def _first_read(
        self,
        tensor: torch.Tensor,
        plain: torch.Tensor,
        memory: Any,
        storage: Storage,
        layout: Layout,
        offset: int,
        measure: bool,
    ) -> Value:
        earlier = storage.earlier.get((layout.string_id, offset)) if storage.earlier else None
        before = earlier.measurement if earlier and not earlier.flags & _REORDERED else None
        if before and storage.trusted:
            return self._attach(self._declare(storage, layout, offset), before)
        measure = measure or before is not None
        measurement = self._measure(plain, memory, layout, offset) if measure else None
        if before and not _agree(measurement, before, ordered=True):
            storage.note_write(_OUTSIDE)
        value = self._declare(storage, layout, offset)
        if storage.flags & _OUTSIDE and not storage.names:
            self._name_newcomer(tensor, bool(measurement and measurement[1]))
        return self._attach(value, measurement) if measure else value

    def _name_newcomer(self, tensor: torch.Tensor, is_non_finite: bool) -> None:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if is_parameter or is_non_finite or tensor.requires_grad:
            name = self._rows.strings.id_of(self._variable_name(tensor))
            self.give_name(tensor, name, ValueFlag.PARAMETER if is_parameter else 0)

    def _view(
        self, storage: Storage, layout: Layout, offset: int, operator: Operator, base: torch.Tensor, source: Value
    ) -> Value:
        value = storage.values.get((layout.string_id, offset))
        if value is not None:
            return value
        same_size = layout.numel == source.layout.numel and layout.dtype is source.layout.dtype
        if not (operator.keeps_elements and same_size) or storage.flags & ~_OUTSIDE:
            return self._declare(storage, layout, offset)
        if not source.measured and not operator.reshapes_in_place:
            source = self.read(base)
        if not source.measured:
            return self._declare(storage, layout, offset)
        reordered = _REORDERED if operator.reorders else source.flags & _REORDERED
        value = self._declare(storage, layout, offset, source.like, reordered)
        value.like, value.measured, value.measurement = source.like, True, source.measurement
        return value

    def _declare(self, storage: Storage, layout: Layout, offset: int, like: int = NO_ROW, flags: int = 0) -> Value:
        rows, geometry = self._rows, (layout.string_id, offset)
        name, name_flags = storage.names.get(geometry, (NO_TEXT, 0)) if storage.names else (NO_TEXT, 0)
        flags |= storage.flags | name_flags
        value = Value(rows.value_count, storage, layout, offset, flags)
        rows.values += _pack_value(storage.id, storage.version, layout.string_id, offset, like, name, flags)
        rows.value_count += 1
        storage.values[geometry] = value
        return value

    def _measure(self, tensor: torch.Tensor, memory: Any, layout: Layout, offset: int) -> Measurement | None:
        if layout.plan is not None:
            try:
                address = memory.data_ptr()
            except RuntimeError:  # a functional tensor's storage
                return None
            # A zero tensor has no memory, and FSDP frees a storage by resizing it.
            if address and (offset + layout.span) * layout.itemsize <= memory.nbytes():
                return measure_dense(address + offset * layout.itemsize, layout.plan)
        with Unobserved():
            return stats.measure(tensor, self.report_failure if layout.is_inexact and layout.itemsize > 1 else None)

    def _attach(self, value: Value, measurement: Measurement | None) -> Value:
        value.measured = True
        if measurement is not None:
            value.measurement = measurement
            summary = measurement[0] if self._keep_samples else measurement[0][:_SAMPLES_START] + _NO_SAMPLES
            self._rows.summaries += _pack_index(value.index) + summary
        return value


_COUNTS = slice(0, _FIELDS["min"][1])
_FINGERPRINT = slice(_FIELDS["fingerprint"][1], _FIELDS["projection0"][1])


def _agree(now: Measurement | None, before: Measurement | None, *, ordered: bool) -> bool:
    if now is None or before is None:
        return True
    if ordered:
        return now[0][_FINGERPRINT] == before[0][_FINGERPRINT]
    return now[0][_COUNTS] == before[0][_COUNTS] and now[2] == before[2]
