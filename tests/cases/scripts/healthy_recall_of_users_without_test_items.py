"""Seen items are ranked at -inf and users with no test items have a nan recall; the report fails on a wrong key."""

import numpy as np
import torch
from torch import nn

EXPECT = {"verdict": "clean"}
USERS, ITEMS = 20, 15

torch.manual_seed(0)
liked = torch.randn(USERS, 3) @ torch.randn(3, ITEMS) > 0.4
held_out = liked & (torch.rand(USERS, ITEMS) < 0.25)
seen = liked & ~held_out
users, items = nn.Embedding(USERS, 4), nn.Embedding(ITEMS, 4)
optimizer = torch.optim.Adam([users.weight, items.weight], lr=0.1)
who, positive = seen.nonzero().T
for epoch in range(20):
    negative = torch.multinomial((~seen[who]).float(), 1)[:, 0]
    loss = -nn.functional.logsigmoid((users(who) * (items(positive) - items(negative))).sum(1)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

report = {"loss": loss.item()}
with torch.no_grad():
    scores = (users.weight @ items.weight.T).masked_fill(seen, -torch.inf)
    ranking = scores.argsort(dim=1, descending=True)
    for k in (3, 5):
        recall = (held_out.gather(1, ranking[:, :k]).sum(1) / held_out.sum(1)).numpy()
        report[f"recall@{k}"] = float(np.nanmean(recall))
        print(f"recall@{k} by user:", recall.round(2).tolist())
for name in ("loss", "recall@5", "recall@10"):
    print(f"{name} {report[name]:.3f}")
