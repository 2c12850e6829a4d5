"""A real kernel, driven as a notebook's page drives it."""

import os
import re
from contextlib import contextmanager
from dataclasses import dataclass, field

from jupyter_client.manager import KernelManager

from tests.support import ROOT

PATIENCE = 300


@dataclass
class Outcome:
    status: str = ""
    count: int = 0
    streams: str = ""
    results: list = field(default_factory=list)
    displays: list = field(default_factory=list)
    errors: list = field(default_factory=list)

    @property
    def answer(self):
        return self.displays[-1]["text/plain"]


class Kernel:
    def __init__(self, manager, client, folder):
        self._manager, self._client, self.folder = manager, client, folder

    def run(self, code, interrupt_at=None):
        outcome = Outcome()

        def collect(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                outcome.streams += content["text"]
                if interrupt_at and interrupt_at in content["text"]:
                    self._manager.interrupt_kernel()
            elif kind == "execute_result":
                outcome.results.append(content["data"]["text/plain"])
            elif kind == "display_data":
                outcome.displays.append(content["data"])
            elif kind == "error":
                outcome.errors.append(re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(content["traceback"])))

        # After an error a kernel would drop the requests that arrive in the next moments.
        reply = self._client.execute_interactive(code, output_hook=collect, timeout=PATIENCE, stop_on_error=False)
        outcome.status, outcome.count = reply["content"]["status"], reply["content"]["execution_count"]
        return outcome


@contextmanager
def running_kernel(folder, home):
    manager = KernelManager()
    manager.start_kernel(cwd=str(folder), env=os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(home)})
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        yield Kernel(manager, client, folder)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
