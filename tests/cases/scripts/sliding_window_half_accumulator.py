"""Weighted logits of overlapping tiles overflow a float16 accumulator, and the saved probability map has nan holes."""

import io
import itertools

import numpy as np
import torch
from torch import nn

EXPECT = {"verdict": "bad"}
TILE, STRIDE = 16, 4


@torch.no_grad()
def predict(net, scan):
    bell = torch.exp(-0.5 * (torch.linspace(-1, 1, TILE) / 0.5) ** 2)
    importance = (1000 * torch.outer(bell, bell)).half()
    total = torch.zeros(2, *scan.shape, dtype=torch.half)
    coverage = torch.zeros(scan.shape, dtype=torch.half)
    for top, left in itertools.product(*(range(0, size - TILE + 1, STRIDE) for size in scan.shape)):
        rows, columns = slice(top, top + TILE), slice(left, left + TILE)
        weighted = net(scan[None, None, rows, columns])[0].half() * importance
        total[:, rows, columns] += weighted  # culprit
        coverage[rows, columns] += importance
    return (total / coverage).float().softmax(0)


torch.manual_seed(0)
net = nn.Conv2d(1, 2, 3, padding=1).eval()
with torch.no_grad():
    net.weight[0].fill_(-0.3)
    net.weight[1].fill_(0.7)
for case, contrast in enumerate([0.8, 1.2, 3.5, 1.0]):
    scan = 0.1 * torch.randn(32, 32)
    scan[13:19, 12:18] += contrast
    probabilities = predict(net, scan).cpu().numpy()
    np.savez(io.BytesIO(), probabilities=probabilities)
    print(f"case {case}: lesion of {(probabilities[1] > 0.99).sum()} pixels")
