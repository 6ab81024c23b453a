"""Train a multilayer perceptron on Friedman's regression problem, with Lightning."""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(lightning.LightningModule):
    def __init__(self, args):
        super().__init__()
        self.args = args
        self.network = nn.Sequential(
            nn.Linear(20, args.hidden_size),
            nn.GELU(),
            nn.Dropout(args.dropout),
            nn.Linear(args.hidden_size, args.hidden_size),
            nn.GELU(),
            nn.Linear(args.hidden_size, 1),
        )

    def compute_loss(self, batch):
        features, targets = batch
        return nn.functional.mse_loss(self.network(features).squeeze(1), targets)

    def training_step(self, batch):
        return self.compute_loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.compute_loss(batch))

    def on_train_epoch_end(self):
        print(f"epoch {self.current_epoch} val_loss={self.trainer.callback_metrics['val_loss']:.5f}")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.args.lr, weight_decay=self.args.weight_decay)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.args.epochs)]


def parse_args(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--weight-decay", type=float, default=0.01)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--hidden-size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def load_data():
    """Generate 20 features, of which five determine the target (Friedman 1991)."""
    generator = torch.Generator().manual_seed(0)
    features = torch.rand(8000, 20, generator=generator)
    x0, x1, x2, x3, x4 = features[:, :5].T
    targets = 10 * torch.sin(torch.pi * x0 * x1) + 20 * (x2 - 0.5) ** 2 + 10 * x3 + 5 * x4
    targets += torch.randn(len(targets), generator=generator)
    features = (features - features.mean()) / features.std()
    targets = (targets - targets.mean()) / targets.std()
    return TensorDataset(features[:6000], targets[:6000]), TensorDataset(features[6000:], targets[6000:])


def train(args, data):
    train_set, val_set = data
    lightning.seed_everything(args.seed)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=args.epochs, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(
        Regressor(args), DataLoader(train_set, batch_size=64, shuffle=True), DataLoader(val_set, batch_size=500)
    )


if __name__ == "__main__":
    train(parse_args(), load_data())
