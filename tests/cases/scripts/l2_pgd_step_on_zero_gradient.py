"""A saturated classifier gives some inputs a zero gradient, the L2 PGD step is 0/0, and argmax reports an accuracy."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"verdict": "bad"}


def perturb(model, inputs, labels, radius=0.5, steps=4):
    delta = torch.zeros_like(inputs)
    for _ in range(steps):
        delta.requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(inputs + delta), labels), delta)
        direction = gradient / gradient.norm(dim=1, keepdim=True)  # culprit
        delta = (delta.detach() + radius / 2 * direction).renorm(2, 0, radius)
    return inputs + delta


def draw(count):
    labels = torch.randint(0, 3, (count,))
    return means[labels] + torch.randn(count, 6), labels


torch.manual_seed(0)
means = torch.randn(3, 6) * 4
model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for _ in range(30):
    inputs, labels = draw(32)
    optimizer.zero_grad()
    F.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
model.eval()
inputs, labels = draw(60)
for name, batch in [("clean", inputs), ("robust", perturb(model, inputs, labels))]:
    with torch.no_grad():
        print(f"{name} accuracy {(model(batch).argmax(1) == labels).float().mean().item():.3f}")
