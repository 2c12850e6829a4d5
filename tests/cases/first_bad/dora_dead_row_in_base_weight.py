"""A pretrained matrix has an all-zero row and the adapter starts at zero, so DoRA's magnitude over the row norm is 0/0."""

import torch
from torch import nn

STEPS = 2
EXPECT = {"verdict": "bad", "phase": "forward", "step": 0}


class Dora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.register_buffer("base", base)
        self.down, self.up = nn.Parameter(torch.randn(2, 6)), nn.Parameter(torch.zeros(6, 2))
        self.magnitude = nn.Parameter(base.norm(dim=1))

    def forward(self, x):
        weight = self.base + self.up @ self.down
        gain = self.magnitude / weight.norm(dim=1).detach()  # culprit
        return gain * nn.functional.linear(x, weight)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(Dora(torch.randn(6, 6)), Dora(torch.randn(6, 6) * (torch.arange(6) != 4)[:, None]))
    opt = torch.optim.AdamW(model.parameters(), lr=1e-3)

    def step():
        x = torch.randn(2, 5, 6)
        mixed = nn.functional.scaled_dot_product_attention(
            x, x, x, nn.Transformer.generate_square_subsequent_mask(5)
        )  # decoy
        loss = model(mixed).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        return loss

    return step
