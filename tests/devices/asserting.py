"""A run whose nan trips an assertion in a kernel in step 2: python -m tests.devices.asserting KIND PATH [watch]"""

import sys

import torch
from torch import nn

import recorder
from tests.devices.accelerator import DEVICE

LOSSES = {
    "bce": lambda scores: nn.functional.binary_cross_entropy(scores.sigmoid(), torch.ones_like(scores)),
    "bce_module": lambda scores: nn.BCELoss()(scores.sigmoid(), torch.ones_like(scores)),
    "multinomial": lambda scores: scores.softmax(-1).multinomial(1).sum() * scores.mean(),
    "target": lambda scores: nn.functional.nll_loss(scores, scores[:, 0].isnan().long() * 9),
}


def train(kind, path, watch=False):
    torch.manual_seed(0)
    model = nn.Linear(8, 2).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with recorder.Recorder(path, watch=bool(watch)):
        for step in range(4):
            optimizer.zero_grad()
            x = (torch.rand(4, 8, device=DEVICE) - float(step == 2)).log()  # culprit
            LOSSES[kind](model(x)).backward()
            optimizer.step()


if __name__ == "__main__":
    train(*sys.argv[1:])
