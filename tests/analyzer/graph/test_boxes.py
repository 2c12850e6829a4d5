import json
from graphlib import TopologicalSorter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import recorder
from analyzer.findings.graph import fold
from tests.analyzer.graph import programs


def drawn(*arguments):
    result = programs.run("graph", *arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def titles(graph, **wanted):
    return [box["title"] for box in graph["boxes"] if all(box[key] == value for key, value in wanted.items())]


def arrows(graph, **wanted):
    names = titles(graph)
    links = (link for link in graph["links"] if all(link[key] == value for key, value in wanted.items()))
    return {(names[link["source"]], names[link["target"]]) for link in links}


def recorded(tmp_path, step):
    recorder.record(step, tmp_path / "run.h5")
    return tmp_path / "run.h5"


def test_a_forward_culprit_is_drawn_with_its_path_to_the_loss(bad_forward):
    graph = drawn(bad_forward)
    assert not graph["backward"]
    assert titles(graph, status="culprit") == ["aten.log"]
    assert arrows(graph, carries=True) == {
        ("aten.log", "aten.tanh"),
        ("aten.tanh", "aten.mean"),
        ("aten.mean", "the loss"),
    }
    assert ("aten.sub", "aten.log") in arrows(graph, carries=False)
    assert titles(graph, kind="fold")


def test_a_backward_culprit_chooses_its_step_and_the_autograd_graph(bad_backward):
    graph = drawn(bad_backward)
    assert (graph["step"], graph["backward"]) == (2, True)
    assert titles(graph, status="culprit") == ["SqrtBackward0"]
    assert ("AddBackward0", "SqrtBackward0") in arrows(graph, carries=False)
    assert titles(graph, kind="harm")[0].startswith("gradient of ")


def test_forward_marks_the_op_whose_backward_is_the_culprit(bad_backward):
    graph = drawn(bad_backward, "--forward")
    (culprit,) = (box for box in graph["boxes"] if box["status"] == "culprit")
    assert (culprit["title"], culprit["remark"]) == ("aten.sqrt", "culprit: inf born in its backward pass")
    assert titles(graph, status="carries") == []


def test_backward_marks_the_node_of_a_forward_culprit(bad_forward):
    graph = drawn(bad_forward, "--backward")
    (culprit,) = (box for box in graph["boxes"] if box["status"] == "culprit")
    assert (culprit["title"], culprit["remark"]) == ("LogBackward0", "culprit: nan born in its forward pass")
    assert arrows(graph, carries=True) == set()


def test_another_step_says_where_the_culprit_is(bad_backward):
    graph = drawn(bad_backward, "--step", 0)
    assert {box["status"] for box in graph["boxes"]} == {"plain"}
    op_id = graph["remarks"][0].split("--around ")[1].split()[0]
    assert titles(drawn(bad_backward, "--around", op_id), status="culprit", chosen=True) == ["SqrtBackward0"]


def test_a_bad_input_is_the_culprit_rather_than_its_reader(tmp_path):
    path = programs.train(tmp_path / "run.h5", programs.healthy, spoil=lambda _, batch: batch[1].fill_(torch.nan))
    assert titles(drawn(path), status="culprit", kind="leaf") == ["batch"]


def test_a_culprit_in_the_optimizer_is_drawn_with_the_optimizer_ops(tmp_path):
    weight = torch.nn.Parameter(torch.ones(3, dtype=torch.float16))
    optimizer = torch.optim.Adam([weight], foreach=False)

    def step():
        (weight * 0).sum().backward()
        optimizer.step()

    graph = drawn(recorded(tmp_path, step))
    assert titles(graph, status="culprit") == ["aten.addcdiv_"]
    assert len(titles(graph, kind="harm")) == 1


def test_a_clean_trace_gives_the_module_overview(clean):
    graph = drawn(clean)
    assert graph["step"] == 1
    assert {box["status"] for box in graph["boxes"]} == {"plain"}
    assert titles(graph, kind="fold") == ["embed", "blocks.0", "blocks.1", "blocks.2", "head"]
    assert ("batch", "embed") in arrows(graph)


def test_a_harmless_mask_is_not_red(tmp_path):
    scores, mask = torch.ones(2, 2), torch.eye(2, dtype=torch.bool)
    graph = drawn(recorded(tmp_path, lambda: scores.masked_fill(mask, -torch.inf).softmax(-1).sum()))
    assert titles(graph, status="holds") == ["aten.masked_fill"]
    assert titles(graph, status="carries") + titles(graph, status="culprit") == []


def test_above_marks_large_finite_values(tmp_path):
    x = torch.full((3,), 20.0, requires_grad=True)
    path = recorded(tmp_path, lambda: (x.exp() + 1).sum())
    assert titles(drawn(path), status="culprit") == []
    graph = drawn(path, "--above", "1e6")
    assert titles(graph, status="culprit") == ["aten.exp"]
    assert "aten.add" in titles(graph, status="carries")


def test_depth_folds_at_that_level(clean):
    assert titles(drawn(clean, "--depth", 1), kind="fold")[:5] == ["embed", "blocks.0", "blocks.1", "blocks.2", "head"]
    assert "blocks.1.up" in titles(drawn(clean, "--depth", 2), kind="fold")


def test_module_draws_only_its_inside(clean):
    graph = drawn(clean, "--module", "blocks.1")
    assert arrows(graph) == {
        ("into blocks.1", "blocks.1.up"),
        ("blocks.1.up", "aten.tanh"),
        ("aten.tanh", "blocks.1.down"),
        ("blocks.1.down", "aten.add"),
        ("into blocks.1", "aten.add"),
        ("aten.add", "out of blocks.1"),
    }


def test_full_draws_views_and_every_parameter(clean):
    graph = drawn(clean, "--full")
    assert titles(graph, kind="fold") == []
    assert "aten.t" in titles(graph)
    assert {name for name, _ in programs.Net().named_parameters()} < set(titles(graph, kind="leaf"))


def test_the_full_autograd_graph_has_the_nodes_and_edges_that_torch_has(clean):
    pending, nodes, edges = [programs.healthy(programs.Net()(torch.ones(5, 4)), 0).grad_fn], set(), 0
    while pending:
        if (node := pending.pop()) not in nodes:
            nodes.add(node)
            targets = {target for target, _ in node.next_functions if target}
            edges += len(targets)
            pending += targets
    graph = drawn(clean, "--full", "--backward")
    assert sorted(titles(graph, kind="op")) == sorted(node.name() for node in nodes if not hasattr(node, "variable"))
    assert (len(graph["boxes"]), len(graph["links"])) == (len(nodes), edges)


def test_a_write_through_a_view_reaches_the_readers_of_its_base(tmp_path):
    x = -torch.ones(2, 3)

    def step():
        table = x.clone()
        table[0].log_()
        return table.sum()

    assert ("aten.log_", "aten.sum") in arrows(drawn(recorded(tmp_path, step)), carries=True)


def test_the_path_stays_joined_across_item(tmp_path):
    x = torch.ones(3)
    graph = drawn(recorded(tmp_path, lambda: (x * (-x).log().sum().item()).mean()))
    carrying = arrows(graph, carries=True)
    assert {source for source, _ in carrying} - {target for _, target in carrying} == {"aten.log"}
    assert ("aten.mean", "the loss") in carrying


@pytest.mark.parametrize("direction", ["--forward", "--backward"])
def test_a_named_activation_is_never_folded_away(tmp_path, direction):
    model = programs.Net(layers=30)
    with recorder.Recorder(tmp_path / "run.h5") as rec:
        model.blocks[15].up.register_forward_hook(lambda module, inputs, output: rec.name(output, "middle"))
        model(torch.ones(5, 4)).sum().backward()
    (box,) = (box for box in drawn(tmp_path / "run.h5", direction)["boxes"] if box["names"] == ["middle"])
    assert (box["kind"], box["module"]) == ("op", "blocks.15.up")


def test_against_marks_where_the_runs_part(clean, tmp_path):
    other = programs.train(tmp_path / "b.h5", programs.healthy, spoil=lambda model, _: model.head.bias.data.add_(1))
    graph = drawn(clean, "--against", other)
    (box,) = (box for box in graph["boxes"] if box["parts"])
    assert (graph["step"], box["title"], box["module"]) == (0, "aten.addmm", "head")
    assert drawn(clean, "--against", clean)["headline"] == "the runs are the same"


def test_a_deep_model_stays_small_and_acyclic(tmp_path):
    def spoil(model, _):
        model.blocks[20].up.weight.data[0] = torch.nan

    graph = drawn(programs.train(tmp_path / "run.h5", programs.healthy, layers=80, spoil=spoil))
    assert len(graph["boxes"]) <= 30
    assert titles(graph, status="culprit") == ["blocks.20.up.weight"]
    sorter = TopologicalSorter()
    for link in graph["links"]:
        sorter.add(link["target"], link["source"])
    assert len(list(sorter.static_order())) == len(graph["boxes"])


@given(st.lists(st.lists(st.sampled_from("abc"), max_size=3).map(tuple), min_size=1, max_size=120), st.data())
def test_folding_keeps_every_op_once_and_stays_in_budget(paths, data):
    cuts = data.draw(st.sets(st.integers(0, len(paths) - 1), max_size=4))
    runs = fold.to_budget(fold.between(len(paths), cuts), paths, budget=12, widest=5, may_open=lambda run: True)
    assert [at for run in runs for at in range(run.start, run.stop)] == list(range(len(paths)))
    assert len(runs) <= 12
    assert cuts <= {run.start for run in runs if len(run) == 1}


class Outer(torch.nn.Module):
    """Runs ops of its own, and its part calls a module that nothing holds."""

    class Inner(programs.Block):
        def forward(self, x):
            return self.down(torch.nn.Softplus()(self.up(x)))

    def __init__(self):
        super().__init__()
        self.inner = self.Inner()

    def forward(self, x):
        return self.inner(x.sin()).cos()


def test_a_model_holds_its_parts_and_a_part_the_modules_that_it_makes(tmp_path):
    model, x = Outer(), torch.ones(5, 8)
    path = recorded(tmp_path, lambda: model(x).sum())
    assert titles(drawn(path, "--depth", 1), kind="fold") == ["inner", "cos, sum"]
    (root,) = {box["module"] for box in drawn(path)["boxes"] if box["title"] == "aten.sin"}
    inside = titles(drawn(path, "--module", root))
    assert {"aten.sin", "inner.up", "aten.softplus", "aten.cos"} < set(inside)
    assert "aten.sum" not in inside
