"""A correct port: one side keeps its weights as [in, out] for addmm, the other as [out, in] in nn.Linear."""

import torch
from torch import nn

STEPS = 1
EXPECT = {"verdict": ["same", "close"]}


class InputMajor(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.matrix = nn.Parameter(linear.weight.detach().T.contiguous())
        self.shift = nn.Parameter(linear.bias.detach().clone())

    def forward(self, x):
        return torch.addmm(self.shift, x, self.matrix)


def build(changed):
    torch.manual_seed(0)
    up, down = nn.Linear(8, 32), nn.Linear(32, 8)
    model = (
        nn.Sequential(up, nn.GELU(), down) if changed else nn.Sequential(InputMajor(up), nn.GELU(), InputMajor(down))
    )
    x = torch.randn(6, 8)
    return torch.no_grad()(lambda: model(x))
