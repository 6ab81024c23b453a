import argparse

import lightning
import torch
from digits import build_loaders


class Net(lightning.LightningModule):
    def __init__(self, args):
        super().__init__()
        self.args = args
        self.layers = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))

    def training_step(self, batch):
        loss = torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.args.lr, weight_decay=self.args.weight_decay)


parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=3e-4)
parser.add_argument("--weight_decay", type=float, default=1e-4)
parser.add_argument("--epochs", type=int, default=9)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--log_dir", default="logs")
args = parser.parse_args()
lightning.seed_everything(args.seed)
logger = lightning.pytorch.loggers.CSVLogger(args.log_dir, flush_logs_every_n_steps=1)
lightning.Trainer(max_epochs=args.epochs, logger=logger, default_root_dir=args.log_dir).fit(Net(args), *build_loaders())
