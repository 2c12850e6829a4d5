"""Edge dropout isolates nodes, whose inverse root degree is inf until zeroed; their logged homophily is 0/0."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"verdict": "clean"}


class GraphConvolution(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.own, self.neighbours = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs, bias=False)

    def forward(self, features, adjacency):
        scale = adjacency.sum(1).pow(-0.5)
        scale[scale.isinf()] = 0
        return self.own(features) + (scale[:, None] * adjacency * scale) @ self.neighbours(features)


torch.manual_seed(0)
community = torch.arange(30) % 3
same = community[:, None] == community
upper = (torch.rand(30, 30) < torch.where(same, 0.2, 0.01)).triu(1).float()
upper[:, 29] = 0
graph = upper + upper.T
features = F.one_hot(community, 5) + 0.7 * torch.randn(30, 5)
labels = community.float().masked_fill(torch.rand(30) < 0.4, torch.nan)
known = ~labels.isnan()
layers = nn.ModuleList([GraphConvolution(5, 12), GraphConvolution(12, 3)])
optimizer = torch.optim.Adam(layers.parameters(), lr=0.03)
for epoch in range(15):
    kept = upper * (torch.rand(30, 30) > 0.3)
    kept = kept + kept.T
    logits = layers[1](layers[0](features, kept).relu(), kept)
    loss = F.cross_entropy(logits[known], labels[known].long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
with torch.no_grad():
    guessed = layers[1](layers[0](features, graph).relu(), graph).argmax(1)
homophily = (graph * (guessed[:, None] == guessed)).sum(1) / graph.sum(1)
print(f"loss {loss.item():.4f} accuracy {(guessed == community)[~known].float().mean().item():.2f}")
print(f"homophily {homophily.nanmean().item():.2f}, last nodes {homophily[-4:].tolist()}")
