"""Halving a checkpoint overflows BatchNorm's running variance; reloaded, the model is finite but has lost an input."""

import tempfile
from pathlib import Path

import torch
from torch import nn

EXPECT = {"verdict": "bad"}


def build():
    return nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))


def draw(count):
    rows = torch.randn(count, 3) * torch.tensor([2.0, 900.0, 12.0])
    return rows, (rows[:, 1] > 0).long()


@torch.no_grad()
def accuracy(model, rows, labels):
    return (model.eval()(rows).argmax(1) == labels).float().mean().item()


def export(model, path):
    small = {}
    for name, tensor in model.state_dict().items():
        small[name] = tensor.half() if tensor.is_floating_point() else tensor  # culprit
    torch.save({"version": 1, "weights": small}, path)


torch.manual_seed(0)
model = build()
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(30):
    rows, labels = draw(32)
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(rows), labels).backward()
    optimizer.step()
test = draw(200)
print(f"trained accuracy {accuracy(model, *test):.3f}")
with tempfile.TemporaryDirectory() as folder:
    export(model, Path(folder) / "release.pt")
    served = build()
    served.load_state_dict(torch.load(Path(folder) / "release.pt")["weights"])
print(f"released accuracy {accuracy(served, *test):.3f}")
