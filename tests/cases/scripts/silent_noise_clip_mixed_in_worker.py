"""A DataLoader worker scales an all-zero noise clip to a target SNR, and the loop's check on the waveform raises."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

EXPECT = {"verdict": "bad", "phase": "input", "cause": "bad-input"}


def rms(wave):
    return wave.square().mean().sqrt()


class NoisySpeech(Dataset):
    def __init__(self, speech, noises, snr_db=10):
        self.speech, self.noises, self.ratio = speech, noises, 10 ** (-snr_db / 20)

    def __len__(self):
        return len(self.speech)

    def __getitem__(self, index):
        clean, noise = self.speech[index], self.noises[index % len(self.noises)]
        noise = noise * (self.ratio * rms(clean) / rms(noise))
        return (clean + noise)[None], clean[None]


def main():
    torch.manual_seed(0)
    speech = (torch.rand(64, 1) * torch.arange(128)).sin()
    noises = torch.randn(50, 128)
    noises[37] = 0
    enhancer = nn.Sequential(nn.Conv1d(1, 8, 5, padding=2), nn.PReLU(), nn.Conv1d(8, 1, 5, padding=2))
    optimizer = torch.optim.Adam(enhancer.parameters(), lr=5e-3)
    for step, (noisy, clean) in enumerate(DataLoader(NoisySpeech(speech, noises), batch_size=4, num_workers=1)):
        if not torch.isfinite(noisy).all():  # culprit
            raise RuntimeError(f"corrupt audio in batch {step}")
        loss = nn.functional.l1_loss(enhancer(noisy), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
