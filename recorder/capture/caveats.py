"""Notes in the trace what it lacks, and why."""

import os
import traceback
from collections import defaultdict

from recorder.capture.ledger.rows import Rows
from recorder.sink import Sink
from recorder.tracefile.messages import warn

_MAX_MESSAGES = 20


class Caveats:
    def __init__(self, sink: Sink, rows: Rows) -> None:
        self._sink = sink
        self._rows = rows
        self._said: defaultdict[str, set[str]] = defaultdict(set)
        self._has_warned = False

    def gap(self, message: str, once_for: str | None = None) -> None:
        """Something that could change an answer."""
        self._note("gap", message, once_for or message)

    def remark(self, message: str) -> None:
        self._note("remark", message, message)

    def unseen(self, message: str) -> None:
        """A remark that `first-bad` repeats, since it narrows what a clean answer means."""
        self._note("unseen", message, message)

    def another_thread(self) -> None:
        self.gap("a backward pass ran on another thread, and only the thread that started the recording is seen")

    def unseen_backward(self) -> None:
        self.gap("a backward pass was started past the recorder's hooks, so its ops lack their forward lines")

    def cuda_graph(self) -> None:
        self.gap("a CUDA graph was captured or replayed, and the ops in it are not recorded")

    def unmeasured(self, error: Exception) -> None:
        reason = _reason(error)
        self.gap(f"a tensor could not be measured in step {self._rows.step} ({reason})", once_for=reason)

    def lost_summaries(self, error: Exception) -> None:
        self.gap(f"the device gave no summaries for some ops of step {self._rows.step} ({_reason(error)})", "device")

    def fault(self, error: Exception) -> None:
        if os.environ.get("NANANALYZE_TRACEBACK"):
            traceback.print_exception(error)
        reason = _reason(error)
        if "device-side assert" in reason:  # every call raises this once one of the program's kernels has asserted
            self.gap("an assertion in a kernel ended the device's context, so the last ops were not checked", "device")
            return
        self.gap(f"the recorder failed in step {self._rows.step} ({reason})", once_for=reason)
        if not self._has_warned:
            self._has_warned = True
            warn(f"the recorder failed ({reason}); training goes on, and the trace will have a gap")

    def _note(self, kind: str, message: str, key: str) -> None:
        if key not in (said := self._said[kind]) and len(said) < _MAX_MESSAGES:
            said.add(key)
            self._sink.write_note(kind, {"message": message})


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
