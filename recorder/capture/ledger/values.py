"""Identifies each value by its storage, write count and geometry, and summarises it once. Holds no tensor."""

import struct
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from recorder import stats
from recorder.capture.ledger.backlog import Backlog, Promise
from recorder.capture.ledger.layouts import Layout
from recorder.capture.ledger.rows import Rows, packer
from recorder.capture.ledger.storages import WEIGHT, Storage, Value
from recorder.internals.operators import Operator
from recorder.internals.private import Unobserved
from recorder.internals.tensors import PLAIN_TYPES, has_own_dispatch, kind_of, shape_of, unwrapped
from recorder.stacks.variables import variable_name
from recorder.stats import Elements, Measurement, measure_dense
from recorder.tracefile.schema import NO_ROW, NO_TEXT, STEP_TABLES, ValueFlag

_MAX_LAYOUTS = 10_000
_OUTSIDE, _UNWRITTEN, _REORDERED = int(ValueFlag.OUTSIDE), int(ValueFlag.UNWRITTEN), int(ValueFlag.REORDERED)
_ROW = STEP_TABLES["values"]
_NAME_AND_FLAGS = struct.Struct("<IB")  # the end of a row
_functorch = torch._C._functorch
_pack_value = packer("values")


Found = Measurement | Promise | None  # None where a tensor cannot be measured


class Values:
    def __init__(self, rows: Rows, backlog: Backlog, report_unmeasured: Callable[[Exception], None]) -> None:
        self._rows = rows
        self._backlog = backlog
        self._report_unmeasured = report_unmeasured
        self._storages: dict[int, Storage] = {}
        self._opaque: dict[int, Storage] = {}  # by the tensor's address, which may be reused
        self._layouts: dict[Any, Layout] = {}
        self._storage_count = 0
        self._stamp = 0
        # `read` for hooks and marks, which unlike an op may come before a collective has delivered the elements.
        self.look: Callable[[torch.Tensor], Value] = self.read

    def storage_of(self, tensor: torch.Tensor) -> Storage:
        return self._locate(tensor)[2]

    def elements_of(self, tensor: torch.Tensor) -> Elements | None:
        """None unless it is dense."""
        _, memory, _, layout, offset = self._locate(tensor)
        return Elements(layout.extent, memory, offset) if layout.extent else None

    def forget(self, tensor: torch.Tensor) -> None:
        """The tensor's next reader declares and measures it anew."""
        _, _, storage, layout, offset = self._locate(tensor)
        storage.values.pop((layout.string_id, offset), None)

    def share_past(self, twin: torch.Tensor, memory: torch.UntypedStorage) -> None:
        """A replay has made `twin` in the place of the live `memory`, whose readers must find the same past."""
        storage, key = self.storage_of(twin), id(memory)
        if self._storages.get(key) is not storage:
            storage.watcher = (storage.watcher, weakref.ref(memory, partial(self._storages.pop, key)))
            self._storages[key] = storage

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
        known = storage.values.get((layout.string_id, offset))
        if known is None or not known.measured:
            known = self.read(tensor)
            if not (storage.trusted and storage.measured_earlier((layout.string_id, offset))):
                return known  # it has just been measured
        found = self._measure(plain, memory, layout, offset)
        if not isinstance(found, Promise) and known.may_be(found):
            return known
        return self._attach_and_compare(self._declare_found(storage, layout, offset, found, known), found, known)

    def summarise_in_order(self, tensor: torch.Tensor) -> None:
        """Gives a transposed view a summary of its own, where no later op would show the order of its elements."""
        value = self.look(tensor)
        if value.flags & _REORDERED:
            plain, memory, _, layout, offset = self._locate(tensor)
            if (found := self._measure(plain, memory, layout, offset)) is not None:
                value.like, value.flags = value.index, value.flags & ~_REORDERED
                self._attach(value, found)

    def as_found(self, stale: Value, found: Measurement) -> Value:
        """A value from outside, to stand in for one whose summary turned out to be stale."""
        storage = stale.storage()
        if storage is not None and storage.values.get((stale.layout.string_id, stale.offset)) is stale:
            storage.note_write(_OUTSIDE)
        return self._stand_in(stale, found, _OUTSIDE)

    def before_unseen_write(self, late: Value, found: Measurement) -> Value:
        """What an op really made, where its late summary shows a later write. That one is from outside, then."""
        if storage := late.storage():
            late.flags |= _OUTSIDE
            self._note_unseen_write(late, storage)
        return self._stand_in(late, found, 0)

    def _stand_in(self, value: Value, found: Measurement, flags: int) -> Value:
        self._storage_count += 1
        stand_in, storage = Storage(self._storage_count, self._stamp), value.storage()
        stand_in.flags, stand_in.names = flags, storage.names if storage else None
        return self._attach(self._declare(stand_in, value.layout, value.offset), found)

    def unmeasured(self, tensor: torch.Tensor) -> Value:
        """Like `written`, for elements that a device has yet to deliver."""
        _, _, storage, layout, offset = self._locate(tensor)
        storage.note_write(0)
        return self._declare(storage, layout, offset)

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
        layout = self._layouts[key] = Layout(tensor, kind, self._rows.strings, self._backlog.is_late(tensor.device))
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
        earlier = storage.measured_earlier((layout.string_id, offset))
        if earlier and storage.trusted:
            return self._attach(self._declare(storage, layout, offset), earlier.measurement)
        measure = measure or earlier is not None
        found = self._measure(plain, memory, layout, offset) if measure else None
        value = self._declare_found(storage, layout, offset, found, earlier)
        if storage.flags & _OUTSIDE and not storage.names:
            self._name_newcomer(tensor, found)
        return self._attach_and_compare(value, found, earlier) if measure else value

    def _declare_found(self, storage: Storage, layout: Layout, offset: int, found: Found, known: Value | None) -> Value:
        if known and isinstance(found, Measurement) and not known.may_be(found):
            storage.note_write(_OUTSIDE)
        return self._declare(storage, layout, offset)

    def _attach_and_compare(self, value: Value, found: Found, known: Value | None) -> Value:
        self._attach(value, found)
        if known and isinstance(found, Promise) and (storage := value.storage()):
            self._backlog.when_measured(partial(self._insert_unseen_write, value, known, storage))
        return value

    def _insert_unseen_write(self, value: Value, known: Value, storage: Storage) -> None:
        if not known.may_be(value.measurement):
            self._note_unseen_write(value, storage)

    def _note_unseen_write(self, value: Value, storage: Storage) -> None:
        """A late summary has shown that something wrote the storage, so the rows declared since are corrected."""
        rows = np.frombuffer(self._rows.values, _ROW)[value.index - self._rows.value_count :]
        version, is_later = int(rows["version"][0]), rows["storage"] == storage.id
        is_unseen = is_later & (rows["version"] == version)
        rows["flags"][is_unseen] = rows["flags"][is_unseen] & ~np.uint8(ValueFlag.PENDING) | _OUTSIDE
        rows["version"][is_later] += 1
        if storage.version == version:
            storage.flags, storage.earlier = _OUTSIDE, None
            storage.values = {key: each for key, each in storage.values.items() if each.index >= value.index}
        storage.version += 1

    def _name_newcomer(self, tensor: torch.Tensor, found: Found) -> None:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        # By the time that a late summary is known, the variable that holds the tensor may be gone.
        may_be_bad = tensor.is_floating_point() if isinstance(found, Promise) else found and found.kinds
        if is_parameter or may_be_bad or tensor.requires_grad:
            name = self._rows.strings.id_of(variable_name(tensor))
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
        self._backlog.share(value)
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

    def _measure(self, tensor: torch.Tensor, memory: Any, layout: Layout, offset: int) -> Found:
        if layout.extent and (layout.is_late or layout.plan is not None):
            try:
                address = layout.extent.address_in(memory, offset)
            except RuntimeError:  # a functional tensor's storage
                return None
            if address is not None and layout.is_late:
                return self._backlog.promise(Elements(layout.extent, memory, offset))
            if address:
                return measure_dense(address, layout.plan)
        with Unobserved():
            is_measurable = layout.is_inexact and layout.itemsize > 1
            return stats.measure(tensor, self._report_unmeasured if is_measurable else None)

    def _attach(self, value: Value, found: Found) -> Value:
        value.measured = True
        if isinstance(found, Promise):
            self._backlog.wait_for(found, value)
        elif found is not None:
            value.measurement = found
            self._rows.add_summary(value.index, found.packed)
        return value
