"""Attention logits grow until they overflow float16. The -inf of the causal mask comes first, and is innocent.

python samples/float16_transformer.py && nananalyze first-bad float16_transformer.h5
"""

import torch
from torch import nn

import recorder


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x, mask):
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        scores = query @ key.mT
        weights = (scores / x.shape[-1] ** 0.5 + mask).softmax(-1)
        return x + weights @ value


class Transformer(nn.Module):
    def __init__(self, vocabulary=50, width=32):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Attention(width) for _ in range(2))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens):
        mask = torch.full((tokens.shape[1],) * 2, -torch.inf).triu(1)
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(self.norm(x))


torch.manual_seed(0)
model = Transformer()
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)


def step():
    tokens = torch.randint(50, (8, 13))
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        logits = model(tokens[:, :-1])
    loss = nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    return loss


print("last loss:", recorder.record(step, "float16_transformer.h5", steps=30, overwrite=True).item())
