"""Rewards that do not apply to a task are nan and are combined with nansum; the logged mean of an idle reward is nan, also in the last step."""

import torch
from torch import nn

EXPECT = {"verdict": "clean"}

torch.manual_seed(0)
policy = nn.Linear(5, 7)
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)
for step in range(15):
    dist = torch.distributions.Categorical(logits=policy(torch.randn(8, 5)))
    answers = dist.sample()
    is_code = [step % 2 == 1 and row < 4 for row in range(8)]
    rows = [[torch.nan, a % 2] if code else [a / 7, torch.nan] for a, code in zip(answers.tolist(), is_code)]
    table = torch.tensor(rows)
    reward = (table * torch.tensor([1.0, 0.5])).nansum(1)
    loss = -(dist.log_prob(answers) * (reward - reward.mean()) / (reward.std() + 1e-4)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(
        f"step {step} loss {loss.item():.4f} maths {table[:, 0].nanmean().item():.3f} code {table[:, 1].nanmean().item():.3f}"
    )
