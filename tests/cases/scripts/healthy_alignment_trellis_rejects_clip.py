"""A forced aligner keeps unreachable cells at -inf and saves them; one clip is refused for an unknown letter."""

import io

import torch
from torch import nn

EXPECT = {"verdict": "clean"}
ALPHABET = {letter: index for index, letter in enumerate("aehlnost")}


def align(emissions, text):
    scores = emissions[:, [ALPHABET[letter] for letter in text]]
    trellis = torch.full_like(scores, -torch.inf)
    trellis[0, 0] = scores[0, 0]
    for frame in range(1, len(scores)):
        advanced = nn.functional.pad(trellis[frame - 1, :-1], (1, 0), value=-torch.inf)
        trellis[frame] = torch.maximum(trellis[frame - 1], advanced) + scores[frame]
    position, path = len(text) - 1, []
    for frame in range(len(scores) - 1, 0, -1):
        path.append(position)
        if position and trellis[frame - 1, position - 1].item() > trellis[frame - 1, position].item():
            position -= 1
    return [position, *reversed(path)], trellis


torch.manual_seed(0)
acoustic = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, len(ALPHABET)), nn.LogSoftmax(-1)).eval()
plots = {}
for text, frames in [("hello", 12), ("stone", 6), ("s4lt", 9), ("seal", 10)]:
    with torch.no_grad():
        emissions = acoustic(torch.randn(frames, 6))
    try:
        path, plots[text] = align(emissions, text)
    except KeyError as error:
        print(f"{text}: no token for {error}")
        continue
    print(f"{text}: {''.join(text[position] for position in path)} score {plots[text][-1, -1].item():.2f}")
torch.save(plots, io.BytesIO())
print(plots["stone"])
