"""Product pooling over a large graph overflows and then meets a 0, all inside one scatter op whose operands are small."""

import torch

STEPS = 3
EXPECT = {"verdict": "bad", "phase": "forward", "step": 2}


def build():
    torch.manual_seed(0)
    gain = torch.nn.Parameter(torch.ones(2))
    opt = torch.optim.SGD([gain], lr=1e-4)
    sizes = iter([4, 6, 120])

    def step():
        nodes = torch.rand(next(sizes), 2) * 2 + 2
        nodes[-1, 0] = -1
        hidden = (nodes * gain).relu()
        graph_of_node = torch.zeros_like(hidden, dtype=torch.long)
        pooled = torch.ones(1, 2).scatter_reduce(0, graph_of_node, hidden, "prod")  # culprit
        loss = pooled.log1p().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        return loss

    return step
