"""The rotary table casts its positions to float16, so its far end is nan; sampling raises when a stream gets there."""

import torch
from torch import nn

EXPECT = {"verdict": "bad"}


class Rotary(nn.Module):
    def __init__(self, width, positions, dtype):
        super().__init__()
        rates = (10000 ** -torch.linspace(0, 1, width // 2)).to(dtype)
        places = torch.arange(positions).to(dtype)  # culprit
        angles = torch.outer(places, rates)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, x, start):
        cos, sin = self.cos[start : start + len(x)], self.sin[start : start + len(x)]
        left, right = x.chunk(2, -1)
        return torch.cat([left * cos - right * sin, left * sin + right * cos], -1)


class StreamingModel(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.embed = nn.Embedding(30, 8, dtype=dtype)
        self.qkv = nn.Linear(8, 24, dtype=dtype)
        self.rotary = Rotary(8, 70000, dtype)
        self.head = nn.Linear(8, 30, dtype=dtype)

    def forward(self, window, start):
        hidden = self.embed(window)
        query, key, value = self.qkv(hidden).chunk(3, -1)
        scores = self.rotary(query, start)[-1] @ self.rotary(key, start).T / 8**0.5
        return self.head(hidden[-1] + scores.softmax(-1) @ value)


torch.manual_seed(0)
model = StreamingModel(torch.float16).eval()
with torch.no_grad():
    for offset in (0, 4000, 32000, 65505):
        tokens = torch.randint(0, 30, (8,)).tolist()
        for step in range(12):
            logits = model(torch.tensor(tokens[-8:]), offset + step)
            tokens.append(torch.distributions.Categorical(logits=logits.float()).sample().item())
        print(f"resumed at {offset}: {tokens[8:]}")
