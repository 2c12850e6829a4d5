"""Whole tensors that the recorder saved, as NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from analyzer.errors import AnalysisError
from analyzer.reading.dtypes import FLOAT_LIMITS
from analyzer.reading.model import Value
from analyzer.reading.step import Step

_MAX_ELEMENTS = 1 << 31


def saved_array(step: Step, value: Value) -> NDArray[Any] | None:
    """The value's elements, or None if they were not saved. Dtypes that NumPy lacks are widened to float32."""
    note, layout = step.note_about_value("tensor", value.index), value.layout
    if note is None:
        return None
    elements = _elements(note.data(), layout.dtype)
    if elements is None:
        return None
    if layout.numel > _MAX_ELEMENTS:
        raise AnalysisError(f"value {value.id} declares {layout.numel:,} elements, too many to load")
    packed = note.facts["form"] == "packed" or layout.strides is None
    strides = None if packed else [stride * elements.itemsize for stride in layout.strides or ()]
    array: NDArray[Any] = np.ndarray(layout.shape, elements.dtype, elements, strides=strides)  # checks the bounds
    array = array.conj() if layout.conj else array
    return np.asarray(-array) if layout.neg else array


def _elements(data: bytes, dtype: str) -> NDArray[Any] | None:
    if dtype in FLOAT_LIMITS and dtype.startswith(("bfloat", "float8")):
        import ml_dtypes  # takes longer to load than most commands take to answer

        return np.frombuffer(data, getattr(ml_dtypes, dtype)).astype(np.float32)
    known = dtype in np.sctypeDict and np.dtype(dtype).isbuiltin == 1 and np.dtype(dtype).kind in "biufc"
    return np.frombuffer(data, dtype) if known else None
