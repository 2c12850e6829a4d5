import re
import shutil

import pytest

from recorder.tracefile import schema
from tests.recorder.tracefile.support import ROOT, run_python

PAGE = (ROOT / "docs" / "trace-format.md").read_text("utf-8")
FLAGS = {
    "steps": [schema.StepFlag],
    "ops": [schema.Phase, schema.OpFlag],
    "operands": [schema.OperandFlag],
    "values": [schema.ValueFlag],
    "marks": [schema.Role, schema.MarkFlag],
}
TABLES = {name: row for name, row in (schema.STEP_TABLES | schema.INDEX_TABLES).items() if row != schema.BYTES}


def test_the_example_reads_a_trace_with_h5py_and_hdf5plugin_alone(tmp_path):
    code, expected = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", PAGE, re.DOTALL).groups()
    shutil.copy(ROOT / "tests" / "recorder" / "tracefile" / "format1" / "sealed.h5", tmp_path / "run.h5")
    without_us = "import os, sys; os.chdir(sys.argv[1]); sys.modules.update(recorder=None, analyzer=None, torch=None)\n"
    assert run_python(without_us + code, tmp_path) == (expected, "")


@pytest.mark.parametrize("table", TABLES)
def test_every_column_and_flag_is_explained(table):
    section = PAGE.split(f"### `{table}`\n")[1].split("\n#")[0]
    column_table = section.split("| Column | Meaning |\n")[1].split("\n\n")[0]
    first_cells = " ".join(line.split("|")[1] for line in column_table.splitlines())
    assert sorted(re.findall(r"`(\w+)`", first_cells)) == sorted(TABLES[table].names)
    for kind in FLAGS.get(table, []):
        for member in kind:
            assert f"{member.value} `{member.name}`" in column_table
