"""Backward passes that call autograd's engine directly, as Megatron's pipeline does."""

import math

import pytest
import torch
from torch import nn
from torch.autograd import Variable

from tests.support.ways import blamed, in_every_way, train

ENGINE_FROM_BEFORE = Variable._execution_engine
FREED = torch.full((1,), math.nan).numpy()  # memory that the allocator hands out again


def run_backward(engine, output, gradient):
    options = {"keep_graph": False, "create_graph": False, "allow_unreachable": True, "accumulate_grad": True}
    engine.run_backward(tensors=(output,), grad_tensors=(gradient,), inputs=(), **options)


def training(*, releases=False, engine=None):
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(weight):
        optimizer.zero_grad()
        output = (model(torch.ones(3, 4)) * weight).abs().sqrt()  # root
        if releases:
            output.data = torch.from_numpy(FREED)
        run_backward(engine or Variable._execution_engine, output, torch.ones(3, 2))
        optimizer.step()

    return step, [model, optimizer]


@in_every_way
@pytest.mark.parametrize("releases", [False, True])
def test_a_nan_gets_its_phase_and_line(way, releases, path):
    answer = train(way, *training(releases=releases), [1.0, 1.0, 0.0], path)

    step, phase, code = blamed(answer)
    assert (step, phase, code.endswith("# root"), answer.gaps) == (2, "backward", True, ())
    assert Variable._execution_engine is ENGINE_FROM_BEFORE


@in_every_way
def test_what_is_left_in_a_freed_output_is_no_loss(way, path):
    assert train(way, *training(releases=True), [1.0, 1.0], path).verdict == "clean"


@in_every_way
def test_an_engine_from_before_the_recording_is_never_clean(way, path):
    answer = train(way, *training(engine=ENGINE_FROM_BEFORE), [1.0, 0.0], path)

    assert answer.verdict == "bad"
    if way != "taped":
        assert (blamed(answer)[:2], len(answer.gaps)) == ((1, "backward"), 1)
