"""Opens pdb in the user's own frame, at this very moment."""

import sys
import threading

from recorder.stacks.sources import origin_of
from recorder.stacks.variables import frames_from


def open_debugger() -> None:
    """Unlike `pdb.set_trace`, which stops on the next line that runs, and so in torch or after the op."""
    import bdb
    import pdb

    frames = list(frames_from(sys._getframe()))
    # An op of a backward pass on a GPU runs on a thread that has no frame of the user's.
    main = list(frames_from(sys._current_frames().get(threading.main_thread().ident or 0)))
    candidates = (
        frame
        for origins in (("user",), ("library", "stdlib", "torch"))
        for frame in (*frames, *main)
        if origin_of(frame.f_code.co_filename) in origins
    )
    frame = next(candidates)
    outwards = list(frames_from(frame))
    debugger = pdb.Pdb(skip=["recorder.*", "torch.*"], nosigint=True)
    debugger.reset()
    debugger.botframe = outwards[-1]
    debugger.interaction(frame, None)
    if debugger.quitting:
        raise bdb.BdbQuit
    if debugger.stoplineno != -1 or debugger.breaks:  # `next`, `step` or a breakpoint, rather than `continue`
        for each in outwards:
            each.f_trace = debugger.trace_dispatch
        sys.settrace(debugger.trace_dispatch)
