import csv
import io

import numpy as np
import pytest
import torch
from torch import nn

import recorder
from tests.support.commands import answer, error, run

X = torch.arange(12.0).view(3, 4)


class Head(nn.Module):
    def forward(self, hidden):
        mass = hidden - hidden
        return mass / mass.sum()


DIVISION = Head.forward.__code__.co_firstlineno + 2


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    torch.manual_seed(0)
    model = nn.Sequential()
    model.body, model.head = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), Head()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        model(X).sum().backward()
        optimizer.step()

    path = tmp_path_factory.mktemp("inspect") / "run.h5"
    recorder.record(step, path, steps=3, save_modules=["body.0"])
    return path


def matches(trace, *options):
    return answer("ops", trace, *options)["matches"]


def only(trace, *options):
    (found,) = matches(trace, "--step", 0, "--phase", "forward", *options)
    return found["id"]


def test_each_filter_picks_what_it_names(trace):
    every = matches(trace)
    assert len(every) == answer("info", trace)["ops"]
    for options, test in [
        (["--step", 1], lambda op: op["step"] == 1),
        (["--step", "1:"], lambda op: op["step"] >= 1),
        (["--step", "0:1"], lambda op: op["step"] <= 1),
        (["--phase", "optimizer"], lambda op: op["phase"] == "optimizer"),
        (["--module", "body"], lambda op: op["module"] in ("body.0", "body.1")),
        (["--module", "*.1"], lambda op: op["module"] == "body.1"),
        (["--op", "div"], lambda op: op["op"].startswith("aten.div.")),
        (["--op", "DivBackward*"], lambda op: op["node"] == "DivBackward0"),
        (["--line", f"test_ops_and_show.py:{DIVISION}"], lambda op: op["location"]["line"] == DIVISION),
        (["--non-finite"], lambda op: any(v["nan"] or v["pos_inf"] or v["neg_inf"] for v in op["outputs"])),
    ]:
        expected = [op["id"] for op in every if test(op)]
        assert 0 < len(expected) < len(every)
        assert [op["id"] for op in matches(trace, *options)] == expected, options


def test_a_limit_says_what_it_left_out(trace):
    found = answer("ops", trace, "--op", "tanh", "--limit", 1)
    assert (found["matched"], len(found["matches"])) == (3, 1)
    assert "the first 1 are shown" in run("ops", trace, "--op", "tanh", "--limit", 1).stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ops", "--module", "haed"], "no module `haed` in the trace; nearest: head"),
        (["ops", "--op", "tanhh"], "nearest: aten.tanh"),
        (["ops", "--step", "9"], "no step 9 in the trace; nearest: 0, 1, 2"),
        (["ops", "--step", "5:9"], "no step 5"),
        (["ops", "--step", "2:1"], "ends before it begins"),
        (["ops", "--step", "last"], "neither a step"),
        (["ops", "--line", "test_ops_and_shwo.py"], "nearest: test_ops_and_show.py"),
        (["ops", "--line", f"test_ops_and_show.py:{DIVISION + 1}"], f"nearest: test_ops_and_show.py:{DIVISION}"),
        (["ops", "--csv", "--json"], "not both"),
        (["show", "0:9999"], "no op `0:9999` in the trace; nearest: 0:"),
        (["show", "7:0"], "no step 7"),
        (["show", "div"], "an op id is STEP:INDEX"),
        (["replay", "0:9999"], "nearest: 0:"),
    ],
)
def test_bad_input_gets_the_nearest_matches(trace, arguments, message):
    assert message in error(arguments[0], trace, *arguments[1:])


def test_show_links_producers_and_consumers(trace):
    found = answer("show", trace, only(trace, "--op", "div"))
    assert [operand["producer"] for operand in found["inputs"]] == [
        only(trace, "--op", "sub"),
        only(trace, "--op", "sum", "--module", "head"),
    ]
    assert answer("show", trace, found["outputs"][0]["consumers"][0])["op"] == "aten.sum.default"
    assert {"line": DIVISION - 1, "code": "        mass = hidden - hidden"} in found["source"]
    assert "output0 is nan at [0, 0], where input0 is 0.0 and input1 is 0.0" in run("show", trace, found["id"]).stdout


def test_show_looks_across_steps_and_back_to_the_forward_op(trace):
    (layer,) = matches(trace, "--step", 1, "--op", "addmm")
    producer = answer("show", trace, answer("show", trace, layer["id"])["inputs"][0]["producer"])
    assert (producer["step"], producer["phase"]) == (0, "optimizer")
    backward = matches(trace, "--step", 0, "--op", "DivBackward0")[0]
    assert answer("show", trace, backward["id"])["forward_op"] == only(trace, "--op", "div")


def test_show_gives_the_culprit_by_default(trace):
    assert answer("show", trace)["id"] == only(trace, "--op", "div")


def test_samples_histogram_and_export(trace, tmp_path):
    op, out = only(trace, "--op", "addmm"), tmp_path / "out.npz"
    batch = answer("show", trace, op, "--save", out)["inputs"][1]
    assert [X[tuple(sample["index"])] for sample in batch["samples"]] == [s["number"] for s in batch["samples"]] != []
    assert batch["histogram"]["counts"] == [4, 4, 4]
    with np.load(out) as saved:
        np.testing.assert_array_equal(saved["input1"], X)
        np.testing.assert_allclose(saved["output0"], saved["input0"] + saved["input1"] @ saved["input2"], rtol=1e-5)
    assert "--force" in error("show", trace, op, "--save", out)
    assert "the trace itself" in error("show", trace, op, "--save", trace, "--force")
    recorder.record(X.sum, tmp_path / "bare.h5")
    assert "save_ops=['aten.sum']" in error("show", tmp_path / "bare.h5", "0:0", "--save", out, "--force")
    assert "input1" in np.load(out)


@pytest.mark.parametrize(
    "numbers", [[1.7e308, -1.7e308, 0, 1], [5e-324, 0, 0, 0], [2, 2, 2, 2], [1, np.inf, np.nan, 3]]
)
def test_a_histogram_counts_every_finite_element(tmp_path, numbers):
    x = torch.tensor(numbers, dtype=torch.float64)
    recorder.record(x.neg, tmp_path / "run.h5", save_ops="neg")
    counts = answer("show", tmp_path / "run.h5", "0:0")["inputs"][0]["histogram"]["counts"]
    assert sum(counts) == np.isfinite(numbers).sum()


def test_text_from_a_trace_stays_text(tmp_path):
    path, layer, name = tmp_path / "run.h5", nn.Linear(4, 4), "=1+1 [bold]\x1b[2J\r\n,x"
    with recorder.Recorder(path) as rec:
        rec.name(layer, name)(X).sum().backward()
    for arguments in (["ops"], ["ops", "--csv"], ["show", "0:1"], ["grads"], ["timeline"]):
        printed = run(arguments[0], path, *arguments[1:]).stdout
        assert "=1+1 [bold]\\x1b[2J\\r\\n,x" in printed
        assert "\x1b" not in printed
    rows = list(csv.DictReader(io.StringIO(run("ops", path, "--csv", "--op", "addmm").stdout)))
    assert [row["module"][:5] for row in rows] == ["'=1+1"]
    assert float(rows[0]["min"]) == layer(X).min().item()
