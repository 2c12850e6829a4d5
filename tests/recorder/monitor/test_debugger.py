import subprocess
import sys

PROGRAM = """
import json, os, sys, torch, recorder
from click.testing import CliRunner
from analyzer.commands import main

def train(api, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(amounts):
        optimizer.zero_grad()
        shifted = amounts - 1
        logs = shifted.log()
        loss = model(logs).sum()
        loss.backward()
        optimizer.step()

    data = [torch.tensor([3.0, x]) for x in (2.0, 4.0, -6.0, 2.0)]
    if api == "watch":
        with recorder.watch(step, "run.h5", state=[model, optimizer], **options) as run:
            for batch in data:
                run(batch)
    else:
        with recorder.Recorder("run.h5", **options):
            for batch in data:
                step(batch)
    print("finite:", bool(model.weight.isfinite().all()))

for api in ("watch", "Recorder"):
    train(api, on_bad="pdb")
    op = json.loads(CliRunner().invoke(main, ["first-bad", "run.h5", "--json"]).stdout)["culprit"]["id"]
    train(api, on_bad="skip", break_at=op, window=(0, 1))
train("watch", on_bad="pdb")
print("not reached")
"""
AT_HARM = "p 'loss', loss.item(), bool(model.weight.isfinite().all())\nc\n"
AT_OP = "p 'before', shifted.tolist(), 'logs' in locals()\nn\np 'after', logs.isnan().tolist()\nc\n"


def test_pdb_and_break_at_through_a_pipe(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    typed = (AT_HARM + AT_OP) * 2 + "q\n"
    done = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, input=typed, text=True, capture_output=True, timeout=120
    )
    assert done.stdout.count("('loss', nan, True)") == 2, done.stdout + done.stderr
    assert done.stdout.count("-> logs = shifted.log()") == 2
    assert done.stdout.count("('before', [2.0, -7.0], False)") == 2
    assert done.stdout.count("('after', [False, True])") == 2
    assert done.stdout.count("finite: True") == 4
    assert done.stderr.count("`aten.log.default`") == 2
    assert "not reached" not in done.stdout
    assert done.stderr.rstrip().endswith("BdbQuit")
