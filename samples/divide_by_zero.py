"""The smallest story: x / (y * 0).

python samples/divide_by_zero.py && nananalyze first-bad divide_by_zero.h5
"""

import torch

import recorder

torch.manual_seed(0)
x = torch.randn(4, 4, requires_grad=True)
y = torch.randn(4, 4, requires_grad=True)


def step():
    divisor = y * 0
    ratio = x / divisor
    loss = ratio.sum() * 2
    loss.backward()
    return loss


print("loss:", recorder.record(step, "divide_by_zero.h5", overwrite=True).item())
