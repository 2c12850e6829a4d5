"""Replay priorities are a fractional power of the signed TD error, and NumPy's choice rejects them at the next draw."""

import numpy as np
import torch
from torch import nn

EXPECT = {"verdict": "bad"}


class Replay:
    def __init__(self, size):
        self.states, self.following = torch.randn(size, 4), torch.randn(size, 4)
        self.actions = torch.randint(0, 2, (size,))
        self.rewards = 1.5 + torch.rand(size)
        self.priorities = np.ones(size)
        self.random = np.random.default_rng(0)

    def sample(self, count):
        chosen = self.random.choice(len(self.priorities), count, p=self.priorities / self.priorities.sum())
        return chosen, self.states[chosen], self.actions[chosen], self.rewards[chosen], self.following[chosen]

    def update(self, chosen, errors, alpha=0.6):
        urgency = (errors + 1e-3).pow(alpha)  # culprit
        self.priorities[chosen] = urgency.cpu().numpy()


torch.manual_seed(0)
online, target = (nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2)) for _ in range(2))
target.load_state_dict(online.state_dict())
optimizer = torch.optim.Adam(online.parameters(), lr=0.01)
replay = Replay(128)
for step in range(60):
    chosen, states, actions, rewards, following = replay.sample(16)
    with torch.no_grad():
        goal = rewards + 0.9 * target(following).amax(1)
    errors = goal - online(states).gather(1, actions[:, None])[:, 0]
    loss = errors.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    replay.update(chosen, errors.detach())
    print(f"step {step} loss {loss.item():.4f}")
