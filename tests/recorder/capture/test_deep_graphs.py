"""A graph that plain torch frees without trouble must not overflow the stack after it was recorded."""

import subprocess
import sys

PROGRAM = """
import sys, threading, weakref, torch, recorder
from recorder.internals import deep_graphs

def step():
    x = leaf = torch.ones(2, requires_grad=True)
    leaves.append(weakref.ref(leaf.untyped_storage()))
    for _ in range(20_000):
        x = x.neg()
    x.sum().backward()

def main():
    recorder.record(step, sys.argv[1])
    print("freed" if leaves[0]() is None else "kept")

leaves = []
deep_graphs._LEVELS_BETWEEN_ANCHORS = int(sys.argv[2])
threading.stack_size(1 << 20)  # an eighth of the usual, so that a short chain shows it
thread = threading.Thread(target=main)
thread.start()
thread.join()
"""


def test_a_long_chain_is_freed(tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path / "run.h5", "600"], capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (0, "freed\n"), done.stderr
