import ast
import re

from tests.support import ROOT

FASTPATH = ROOT / "recorder" / "capture" / "fastpath"
OF_PYTHON_AND_TORCH = {"__enter__", "__exit__", "acquire", "release", "extend", "pop", "requires_grad"}


def test_the_declared_interface_is_what_the_c_uses():
    source = "".join(path.read_text() for path in FASTPATH.glob("csrc/*.[ch]"))
    used = set(re.findall(r', "(\w+)"[,)]', re.sub(r"#define TWINS.*?\n\n", "", source, flags=re.S)))
    nodes = ast.walk(ast.parse((FASTPATH / "interface.py").read_text()))

    assert used - OF_PYTHON_AND_TORCH == {node.attr for node in nodes if isinstance(node, ast.Attribute)}
