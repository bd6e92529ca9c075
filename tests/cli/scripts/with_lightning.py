"""A Lightning module and a data module, with validation as it trains."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))

    def training_step(self, batch):
        x, y = batch
        loss = nn.functional.cross_entropy(self.net(x), y)
        if torch.isnan(loss):  # syncs: bool
            raise ValueError("diverged")
        return loss

    def validation_step(self, batch):
        x, y = batch
        self.log("val_loss", nn.functional.cross_entropy(self.net(x), y), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(32, 4), torch.randint(2, (32,))), batch_size=8)

    def val_dataloader(self):
        return DataLoader(TensorDataset(torch.rand(8, 4), torch.randint(2, (8,))), batch_size=8)


callbacks = [EarlyStopping("val_loss")] if "--early" in sys.argv else []
lightning.Trainer(max_epochs=3, callbacks=callbacks).fit(Classifier(), Data())
