"""The renderer module also returns a disparity that is 0/0 for empty rays, in training and in validation, and nothing reads it."""

import torch
from torch import nn

EXPECT = {"verdict": "clean"}


class Renderer(nn.Module):
    def __init__(self):
        super().__init__()
        self.field = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 2))
        self.register_buffer("depths", torch.linspace(0.2, 1, 6))

    def forward(self, offsets):
        raw = self.field(torch.stack(torch.broadcast_tensors(offsets[:, None], self.depths), -1))
        alpha = 1 - torch.exp(-torch.relu(raw[..., 0] + 2 - 4 * offsets[:, None].abs()) * 0.16)
        weights = alpha * torch.cumprod(nn.functional.pad(1 - alpha + 1e-10, (1, 0), value=1.0), 1)[:, :-1]
        return {
            "colour": (weights * raw[..., 1].sigmoid()).sum(1),
            "disparity": weights.sum(1) / (weights * self.depths).sum(1),
        }


torch.manual_seed(0)
renderer = Renderer()
optimizer = torch.optim.Adam(renderer.parameters(), lr=1e-2)
for step in range(12):
    offsets = torch.rand(16) * 4 - 2
    loss = (renderer(offsets)["colour"] - 0.6 * (offsets.abs() < 0.4)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.5f}")
with torch.no_grad():
    print(f"validation brightness {renderer(torch.linspace(-2, 2, 12))['colour'].mean().item():.4f}")
