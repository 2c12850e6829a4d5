"""Features reach the prototypes without L2 normalisation and grow until Sinkhorn's exp overflows; the loop stops."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"verdict": "bad", "phase": "forward"}


@torch.no_grad()
def balanced_codes(scores, epsilon=0.05, rounds=3):
    plan = (scores / epsilon).exp()  # culprit
    for _ in range(rounds):
        plan /= plan.sum(0, keepdim=True)
        plan /= plan.sum(1, keepdim=True)
    return plan


def swapped_loss(first, second):
    one = F.cross_entropy(first / 0.1, balanced_codes(second))
    other = F.cross_entropy(second / 0.1, balanced_codes(first))
    return (one + other) / 2


torch.manual_seed(0)
encoder = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 8))
prototypes = nn.Linear(8, 6, bias=False)
optimizer = torch.optim.Adam([*encoder.parameters(), *prototypes.parameters()], lr=0.06)
groups = torch.randn(6, 12) * 3
for step in range(80):
    images = groups[torch.randint(0, 6, (48,))]
    views = [prototypes(encoder(images + 0.3 * torch.randn_like(images))) for _ in range(2)]
    loss = swapped_loss(*views)
    if torch.isnan(loss):
        print(f"diverged at step {step}")
        break
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
