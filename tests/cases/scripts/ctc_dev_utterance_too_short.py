"""After subsampling, one dev utterance has fewer frames than labels, so the dev CTC loss is inf and never improves."""

import copy

import torch
from torch import nn

EXPECT = {"verdict": "bad", "phase": "forward"}


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.subsample = nn.Conv1d(8, 16, 4, stride=4)
        self.output = nn.Linear(16, 7)

    def forward(self, features, lengths):
        hidden = self.subsample(features).relu().permute(2, 0, 1)
        return self.output(hidden).log_softmax(-1), lengths // 4


def make_batch(frames, letters):
    return torch.randn(3, 8, 48), torch.tensor(frames), torch.randint(1, 7, (3, 6)), torch.tensor(letters)


def batch_loss(batch):
    features, frames, text, letters = batch
    log_probs, frames = model(features, frames)
    return criterion(log_probs, text, frames, letters)  # culprit


torch.manual_seed(0)
model = Recogniser()
criterion = nn.CTCLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, factor=0.5)
train = [make_batch([48, 44, 40], [5, 4, 4]) for _ in range(4)]
dev = [make_batch([48, 40, 36], [5, 4, 3]), make_batch([44, 18, 40], [4, 6, 4]), make_batch([48, 48, 32], [3, 5, 2])]
best, best_state = float("inf"), None
for epoch in range(4):
    model.train()
    for batch in train:
        optimizer.zero_grad()
        batch_loss(batch).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        dev_loss = torch.stack([batch_loss(batch) for batch in dev]).mean().item()
    plateau.step(dev_loss)
    if dev_loss < best:
        best, best_state = dev_loss, copy.deepcopy(model.state_dict())
    print(f"epoch {epoch} dev loss {dev_loss:.3f} lr {optimizer.param_groups[0]['lr']:.4f}")
print("have a best model:", best_state is not None)
