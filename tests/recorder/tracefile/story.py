"""A run that goes to nan in its third step."""

import torch


def make_step():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    distances = iter([0.0, 1.0, 500.0])  # the last is so far that every mass underflows to 0

    def step():
        optimizer.zero_grad()
        mass = torch.exp(model(torch.randn(4)) - next(distances))
        loss = (mass / mass.sum()).square().sum()
        loss.backward()
        optimizer.step()
        return loss

    return step
