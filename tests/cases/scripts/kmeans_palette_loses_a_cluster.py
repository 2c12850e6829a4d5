"""Two k-means seeds share the background colour, so one cluster is empty; its nan centre then wins every argmin."""

import torch

EXPECT = {"verdict": "bad"}


def kmeans(points, count, iterations=12, tolerance=1e-4):
    centres = points[torch.randperm(len(points))[:count]].clone()
    for iteration in range(iterations):
        owner = (points[:, None] - centres).square().sum(-1).argmin(1)
        previous = centres.clone()
        for index in range(count):
            members = points[owner == index]
            centres[index] = members.mean(0)  # culprit
        if (centres - previous).norm(dim=1).sum() < tolerance:
            break
    return owner, iteration + 1


torch.manual_seed(0)
picture = torch.ones(24, 24, 3)
picture[6:18, 8:16] = torch.rand(12, 8, 3)
indices, rounds = kmeans(picture.view(-1, 3), 6)
print(f"stopped after {rounds} rounds")
print("pixels per palette entry:", torch.bincount(indices, minlength=6).tolist())
