"""An inverted validation scan has negative structure terms, MS-SSIM's power is nan, and EarlyStopping ends the fit."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {"verdict": "bad", "phase": "forward"}


def multiscale_similarity(a, b, exponents=(0.3, 0.4, 0.3)):
    terms = []
    for _ in exponents:
        mean_a, mean_b = F.avg_pool2d(a, 3, 1), F.avg_pool2d(b, 3, 1)
        covariance = F.avg_pool2d(a * b, 3, 1) - mean_a * mean_b
        variances = F.avg_pool2d(a * a + b * b, 3, 1) - mean_a**2 - mean_b**2
        terms.append(((2 * covariance + 9e-4) / (variances + 9e-4)).mean((1, 2, 3)))
        a, b = F.avg_pool2d(a, 2), F.avg_pool2d(b, 2)
    weighted = torch.stack(terms, 1) ** a.new_tensor(exponents)  # culprit
    return weighted.prod(1).mean()


class Restorer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.correction = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 3, padding=1))

    def loss(self, batch):
        scan, reference = batch
        return 1 - multiscale_similarity(scan + self.correction(scan), reference)

    def training_step(self, batch, index):
        return self.loss(batch)

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-3)


torch.manual_seed(0)
references = torch.rand(36, 1, 16, 16)
scans = references + 0.1 * torch.randn_like(references)
scans[33] = 1 - scans[33]
trainer = L.Trainer(
    max_epochs=5,
    accelerator="cpu",
    callbacks=[EarlyStopping("val_loss")],
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
train = DataLoader(TensorDataset(scans[:24], references[:24]), batch_size=4)
held_out = DataLoader(TensorDataset(scans[24:], references[24:]), batch_size=4)
trainer.fit(Restorer(), train, held_out)
print(f"stopped after {trainer.current_epoch} of 5 epochs, val_loss {trainer.callback_metrics['val_loss']:.4f}")
