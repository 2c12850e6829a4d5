"""The Min-SNR weight table, built once for a zero-terminal-SNR schedule, ends in 0/0; batches that draw it are lost."""

import math

import torch
from torch import nn

EXPECT = {"verdict": "bad"}
TIMESTEPS = 100


class Schedule:
    def __init__(self, gamma=5.0):
        signal = (1 - torch.linspace(1e-3, 0.1, TIMESTEPS)).cumprod(0).sqrt()
        self.signal = (signal - signal[-1]) * signal[0] / (signal[0] - signal[-1])
        self.noise = (1 - self.signal**2).sqrt()
        snr = (self.signal / self.noise) ** 2
        self.weight = snr.clamp(max=gamma) / snr  # culprit


torch.manual_seed(0)
schedule = Schedule()
denoiser = nn.Sequential(nn.Linear(3, 32), nn.SiLU(), nn.Linear(32, 2))
optimizer = torch.optim.AdamW(denoiser.parameters(), lr=3e-3)
kept, dropped = [], []
for step in range(50):
    clean = torch.randn(4, 2).sign()
    t = torch.randint(0, TIMESTEPS, (4,))
    noise = torch.randn_like(clean)
    noisy = schedule.signal[t, None] * clean + schedule.noise[t, None] * noise
    error = (denoiser(torch.cat([noisy, t[:, None] / TIMESTEPS], 1)) - noise).square().mean(1)
    loss = (schedule.weight[t] * error).mean()
    value = loss.item()
    if math.isnan(value):
        dropped.append(step)
        continue
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    kept.append(value)
print(f"mean loss {sum(kept) / len(kept):.4f}, dropped steps {dropped}")
