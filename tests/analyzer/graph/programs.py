"""Small programs to draw, and a way to run the command line on their traces."""

import torch
from click.testing import CliRunner
from torch import nn

import recorder
from analyzer.commands import main

HOSTILE = '</script></td><img src=x onerror="window.hacked=1"> &amp; \\N \\ "] [bold]\x1b[31m'


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 16)
        self.down = nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, layers=3):
        super().__init__()
        self.embed = nn.Linear(4, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def healthy(out, step):
    return out.square().mean()


def rescaled(out, step):
    return (out * 1.5).square().mean()


def log_of_negative(out, step):
    shifted = out - 100.0
    return shifted.log().tanh().mean()


def root_of_zero_in_step_2(out, step):
    squared = (out - out.detach()).square().sum() + (step < 2)
    return squared.sqrt() + out.square().mean()


def train(path, loss_of, *, steps=1, layers=3, batch_name="batch", spoil=None):
    torch.manual_seed(0)
    model = Net(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    batch = torch.arange(20.0).reshape(5, 4) / 10
    if spoil:
        spoil(model, batch)
    with recorder.Recorder(path) as rec:
        rec.name(batch, batch_name)
        for step in range(steps):
            with rec.step():
                optimizer.zero_grad()
                loss_of(model(batch), step).backward()
                optimizer.step()
    return path


def run(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments])
