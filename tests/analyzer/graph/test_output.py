import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

import recorder
from analyzer.render import graph_dot
from analyzer.words import printable
from tests.analyzer.graph import programs

SVG = "{http://www.w3.org/2000/svg}"
CHAIN = 3_000  # far past the recursion limit; tests/benchmarks/long_chain_graph.py draws 100,000


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    start = torch.ones(2, requires_grad=True)

    def step():
        x = start
        for _ in range(CHAIN):
            x = x.neg()
        x.sum().backward()

    path = tmp_path_factory.mktemp("chain") / "chain.h5"
    recorder.record(step, path)
    return path


def texts(element):
    return [text.text for text in element.iter(f"{SVG}text")]


def test_pictures_need_neither_a_system_graphviz_nor_torch(bad_forward, tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "from analyzer.commands import main\n"
        "for name in sys.argv[2:]: main(['graph', sys.argv[1], '-o', name], standalone_mode=False)"
    )
    starts = {"g.svg": b"<?xml", "g.png": b"\x89PNG", "g.pdf": b"%PDF", "g.dot": b"digraph"}
    command = [sys.executable, "-c", script, bad_forward, *(tmp_path / name for name in starts)]
    result = subprocess.run(command, env={"PATH": ""}, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    for name, start in starts.items():
        assert (tmp_path / name).read_bytes().startswith(start)


def test_the_culprit_is_the_only_strong_red_and_is_marked_in_words_too(bad_backward, tmp_path):
    programs.run("graph", bad_backward, "-o", tmp_path / "g.svg")
    picture = ElementTree.parse(tmp_path / "g.svg").getroot()
    boxes = [group for group in picture.iter(f"{SVG}g") if group.get("class") == "node"]
    (red,) = (box for box in boxes if any(part.get("fill") == graph_dot.RED for part in box))
    assert texts(red)[:2] == ["CULPRIT: INF BORN HERE", "SqrtBackward0"]
    assert "return squared.sqrt() + out.square().mean()" in texts(red)
    pale = [box for box in boxes if any(part.get("fill") == graph_dot.PALE_RED for part in box)]
    assert pale
    assert all(any(text.startswith("! ") for text in texts(box)) for box in pale)
    assert "culprit" in texts(picture)  # the legend


@pytest.mark.parametrize("name", ['</td><b x="1">&amp;&#65; \\N \\G \\', "]; a -> b \x1b[31m\n\uffff\udc80 日本"])
def test_names_stay_text(tmp_path, name):
    path = programs.train(tmp_path / "run.h5", programs.healthy, layers=0, batch_name=name)
    assert programs.run("graph", path, "-o", tmp_path / "g.svg").exit_code == 0
    shown = texts(ElementTree.parse(tmp_path / "g.svg").getroot())
    assert f"“{printable(name).replace(chr(0xFFFF), ' ')}”" in shown
    assert printable(name) in programs.run("graph", path).stdout


def test_the_tree_gives_each_leaf_its_name_shape_and_variance(tmp_path):
    weight = torch.tensor([[1.0, 2.0, 3.0, 6.0]], requires_grad=True)
    with recorder.Recorder(tmp_path / "run.h5") as rec:
        rec.name(weight, "weight")
        (weight.exp() + weight.sin()).sum().backward()
    for direction in ("--forward", "--backward"):
        tree = programs.run("graph", tmp_path / "run.h5", direction).stdout
        assert f"weight  float32 [1, 4], variance {weight.var(correction=0):.5g}" in tree


def test_the_tree_marks_the_culprit_without_colour(bad_forward):
    (line,) = (line for line in programs.run("graph", bad_forward).stdout.splitlines() if "<- culprit" in line)
    assert line.startswith("X aten.log  float32 [5, 2]: 10 nan  programs.py:")


@pytest.mark.parametrize(("direction", "title"), [("--forward", "o aten.neg"), ("--backward", "o NegBackward0")])
def test_a_long_chain_neither_recurses_nor_indents(chain, tmp_path, direction, title):
    lines = programs.run("graph", chain, direction, "--full").stdout.splitlines()
    assert sum(line.startswith(title) for line in lines) == CHAIN
    assert programs.run("graph", chain, direction, "-o", tmp_path / "g.svg").exit_code == 0
    assert (tmp_path / "g.svg").read_text().count('class="node"') < 20


def test_a_graph_too_large_to_lay_out_names_the_options(chain, tmp_path):
    result = programs.run("graph", chain, "--full", "-o", tmp_path / "g.svg")
    assert result.exit_code == 2
    assert "too many to lay out; use --module" in result.stderr
    assert not (tmp_path / "g.svg").exists()
    assert programs.run("graph", chain, "--full", "-o", tmp_path / "g.dot").exit_code == 0


def test_few_boxes_with_long_arrows_are_too_large_as_well(tmp_path):
    shared = torch.ones(2)

    def step():
        x = shared
        for _ in range(190):
            x = x * shared

    recorder.record(step, tmp_path / "run.h5")
    assert (
        "too many to lay out" in programs.run("graph", tmp_path / "run.h5", "--full", "-o", tmp_path / "g.svg").stderr
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "g.jpg"], "give -o a name that ends in .svg, .png, .pdf, .dot"),
        (["-o", "absent/g.svg"], "there is no folder absent"),
        (["--module", "blocks.7"], "no module `blocks.7` in the trace; nearest: blocks."),
        (["--around", "1:99999"], "no op `1:99999`"),
        (["--around", "1:0", "--step", "0"], "leave out --step"),
        (["--step", "9"], "no step 9 in the trace; nearest: 0, 1"),
    ],
)
def test_bad_input_gets_one_line(clean, options, message):
    result = programs.run("graph", clean, *options)
    assert result.exit_code == 2
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


def test_backward_without_a_backward_pass_says_so(tmp_path):
    recorder.record(lambda: torch.ones(2).sum(), tmp_path / "run.h5")
    assert "ran no backward pass" in programs.run("graph", tmp_path / "run.h5", "--backward").stderr


def test_a_picture_is_replaced_but_a_trace_only_by_force(clean, tmp_path):
    output = shutil.copy(clean, tmp_path / "g.svg")
    assert "is a trace" in programs.run("graph", clean, "-o", output).stderr
    assert output.read_bytes() == clean.read_bytes()
    assert programs.run("graph", clean, "-o", output, "--force").exit_code == 0
    assert programs.run("graph", clean, "-o", output).exit_code == 0
