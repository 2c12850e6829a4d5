"""The slab test divides by zero direction components and min/max absorb the infs; missed rays get a depth of inf."""

import io

import numpy as np
import torch
from torch import nn

EXPECT = {"verdict": "clean"}


def clip_to_box(origins, directions, half=0.5):
    inverse = directions.reciprocal()
    low, high = (-half - origins) * inverse, (half - origins) * inverse
    near, far = torch.minimum(low, high).amax(-1), torch.maximum(low, high).amin(-1)
    return near, far, near < far


def render(origins, directions):
    near, far, hit = clip_to_box(origins, directions)
    near, far = near[hit], far[hit]
    distances = torch.lerp(near[:, None], far[:, None], torch.linspace(0, 1, 6))
    points = origins[hit, None] + distances[..., None] * directions[hit, None]
    opacity = torch.zeros(len(origins))
    opacity[hit] = 1 - torch.exp(-field(points)[..., 0].mean(1) * (far - near))
    depth = torch.full((len(origins),), torch.inf)
    depth[hit] = near
    return opacity, depth


torch.manual_seed(0)
field = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1), nn.Softplus())
optimizer = torch.optim.Adam(field.parameters(), lr=0.03)
plane = torch.cartesian_prod(torch.linspace(-0.8, 0.8, 9), torch.linspace(-0.8, 0.8, 9))
origins = torch.cat([plane, torch.full((81, 1), -2.0)], 1)
directions = torch.tensor([0.0, 0.0, 1.0]).expand(81, 3)
silhouette = (plane.norm(dim=1) < 0.42).float()
for step in range(12):
    loss = (render(origins, directions)[0] - silhouette).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
with torch.no_grad():
    depth = render(origins, directions)[1].view(9, 9).numpy()
np.save(io.BytesIO(), depth)
print("middle row of the depth map:", depth[4])
