"""A short clip leaves one frame for statistics pooling, whose std is nan, and the threshold rejects a true speaker."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"verdict": "bad", "phase": "forward"}


class SpeakerNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames = nn.Sequential(nn.Conv1d(10, 24, 5), nn.Tanh(), nn.Conv1d(24, 24, 3, dilation=3), nn.Tanh())
        self.project = nn.Linear(48, 16, bias=False)

    def forward(self, features):
        hidden = self.frames(features)
        centre = hidden.mean(-1)
        spread = hidden.std(-1)  # culprit
        return F.normalize(self.project(torch.cat([centre, spread], 1)))


def record(speaker, frames):
    return (voices[speaker][:, None] + 0.2 * torch.randn(10, frames))[None]


torch.manual_seed(0)
voices = torch.randn(3, 10) * 2
net = SpeakerNet().eval()
trials = [(0, 0, 50), (1, 0, 42), (2, 2, 35), (1, 1, 11), (0, 2, 60), (1, 1, 48), (2, 1, 30)]
with torch.inference_mode():
    enrolled = [net(record(speaker, 80)) for speaker in range(3)]
    for speaker, claimed, frames in trials:
        similarity = (net(record(speaker, frames)) * enrolled[claimed]).sum()
        print(f"speaker {speaker} claims {claimed}:", "accept" if similarity > 0.8 else "reject")
