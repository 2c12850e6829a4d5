"""A learned exponent under Lightning. It starts at 2, so a negative reading passes the forward pass.

Needs `pip install lightning`.

python samples/learned_exponent.py && nananalyze first-bad learned_exponent.h5
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import recorder


class PowerLaw(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.exponent = nn.Parameter(torch.tensor(2.0))
        self.head = nn.Linear(4, 1)

    def training_step(self, batch, batch_index):
        readings, target = batch
        return nn.functional.mse_loss(self.head(readings**self.exponent), target)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


torch.manual_seed(0)
readings = torch.rand(32, 4) + 0.1
readings[5, 2] = -0.2  # a sensor that drifted below zero
loader = DataLoader(TensorDataset(readings, torch.randn(32, 1)), batch_size=8)
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
)

with recorder.Recorder("learned_exponent.h5", overwrite=True):
    trainer.fit(PowerLaw(), loader)
