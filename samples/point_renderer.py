"""A camera flies through a point cloud. Points behind it are culled, but only after the division by their depth.

The loss stays finite until the weights are already ruined.

python samples/point_renderer.py && nananalyze first-bad point_renderer.h5
"""

import torch
from torch import nn

import recorder


class Camera(nn.Module):
    def forward(self, points, position):
        depth = points[:, 2:] - position
        screen = points[:, :2] / depth
        return screen[depth[:, 0] > 0.1]


class Renderer(nn.Module):
    def __init__(self):
        super().__init__()
        self.camera = Camera()
        self.offsets = nn.Parameter(torch.zeros(64, 2))
        self.register_buffer("pixels", torch.cartesian_prod(*2 * [torch.linspace(-1, 1, 16)]))

    def forward(self, points, position):
        moved = torch.cat([points[:, :2] + self.offsets, points[:, 2:]], dim=1)
        visible = recorder.name(self.camera(moved, position), "visible")
        return torch.exp(-20 * (self.pixels[:, None] - visible).square().sum(-1)).sum(1)


torch.manual_seed(0)
points = torch.cat([torch.rand(64, 2) - 0.5, torch.randint(2, 6, (64, 1)).float()], dim=1)
picture = torch.rand(256)
renderer = Renderer()
optimizer = torch.optim.Adam(renderer.parameters(), lr=0.01)

with recorder.Recorder("point_renderer.h5", overwrite=True):
    for frame in range(10):
        optimizer.zero_grad()
        loss = (renderer(points, position=0.25 * frame) - picture).abs().mean()
        loss.backward()
        optimizer.step()
        print(f"step {frame}: loss {loss.item():.3f}")
