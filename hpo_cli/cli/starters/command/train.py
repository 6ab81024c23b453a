"""A placeholder for your own script: it parses options and prints a synthetic loss."""

import argparse
import math

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

for epoch in range(1, args.epochs + 1):
    loss = 1 / epoch + 0.1 * (math.log10(args.lr) + 3) ** 2 + 0.02 * (args.layers - 4) ** 2
    print(f"epoch {epoch}: val_loss={loss:.5f}")
