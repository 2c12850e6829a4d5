"""Dead sensors read 0, so percentage errors are inf or nan until masked; a reloaded checkpoint's best score is inf."""

import io

import torch
from torch import nn

EXPECT = {"verdict": "clean"}


def masked_mean(values, truth):
    valid = (truth != 0).float()
    valid = torch.nan_to_num(valid / valid.mean())
    values = values * valid
    return torch.where(values.isnan(), torch.zeros_like(values), values).mean()


def forecast(windows):
    return model(windows / 60 - 1) * 10 + 60


torch.manual_seed(0)
speeds = 60 + 8 * (torch.arange(200) / 5).sin() + torch.randn(200)
speeds[40:44] = speeds[166:182] = 0
windows = speeds.unfold(0, 7, 1)
model = nn.Linear(6, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
storage = io.BytesIO()
torch.save({"model": model.state_dict(), "best": torch.tensor(torch.inf)}, storage)

storage.seek(0)
state = torch.load(storage)
model.load_state_dict(state["model"])
best = state["best"]
print(f"resuming, best MAPE so far {best.item()}")
for epoch in range(3):
    for batch in windows[:144].split(24):
        loss = masked_mean((forecast(batch[:, :6]) - batch[:, 6:]).abs(), batch[:, 6:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    scores = []
    with torch.no_grad():
        for batch in windows[144:].split(10):
            truth = batch[:, 6:]
            scores.append(masked_mean((forecast(batch[:, :6]) - truth).abs() / truth, truth))
    mape = torch.stack(scores).mean()
    best = torch.minimum(best, mape)
    print(f"epoch {epoch} MAPE {mape.item():.4f} best {best.item():.4f}")
