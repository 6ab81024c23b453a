"""Train a convolutional network on 5,000 MNIST images, in plain PyTorch."""

import argparse

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def parse_args(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--momentum", type=float, default=0.9)
    parser.add_argument("--weight-decay", type=float, default=1e-4)
    parser.add_argument("--dropout", type=float, default=0.25)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(argv)


def load_data():
    arrays = np.load("mnist.npz")
    order = np.random.default_rng(0).permutation(len(arrays["labels"]))
    images = (torch.tensor(arrays["images"][order]).float().unsqueeze(1) / 255 - 0.13) / 0.31
    labels = torch.tensor(arrays["labels"][order]).long()
    return TensorDataset(images[:4000], labels[:4000]), (images[4000:], labels[4000:])


def train(args, data):
    train_set, (val_images, val_labels) = data
    torch.manual_seed(args.seed)
    model = nn.Sequential(
        nn.Conv2d(1, 8, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 5),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 64),
        nn.ReLU(),
        nn.Dropout(args.dropout),
        nn.Linear(64, 10),
    )
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=args.momentum, weight_decay=args.weight_decay)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
    loader = DataLoader(train_set, batch_size=args.batch_size, shuffle=True)
    for epoch in range(1, args.epochs + 1):
        model.train()
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        scheduler.step()
        model.eval()
        with torch.no_grad():
            val_loss = nn.functional.cross_entropy(model(val_images), val_labels).item()
        print(f"epoch {epoch} val_loss={val_loss:.5f}")


if __name__ == "__main__":
    train(parse_args(), load_data())
