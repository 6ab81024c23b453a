"""An ordinary training script: a small network classifies three spirals."""

import argparse
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--hidden-size", type=int, default=32)
parser.add_argument("--optimizer", choices=["sgd", "adam"], default="sgd")
parser.add_argument("--momentum", type=float, default=0.9)
parser.add_argument("--batch-norm", action="store_true")
parser.add_argument("--epochs", type=int, default=27)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--resume", default="", help="a checkpoint directory to resume from")
parser.add_argument("--out", default="", help="a directory to save the checkpoint to")
args = parser.parse_args()

torch.manual_seed(0)
labels = torch.arange(3000) % 3
radius = torch.rand(3000)
angle = 6 * radius + 2.094 * labels + 0.25 * torch.randn(3000)
points = radius[:, None] * torch.stack([angle.sin(), angle.cos()], dim=1)

torch.manual_seed(args.seed)
width = args.hidden_size
norm = nn.BatchNorm1d if args.batch_norm else nn.Identity
model = nn.Sequential(
    nn.Linear(2, width), norm(width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3)
)
if args.optimizer == "sgd":
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=args.momentum)
else:
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
if args.resume:
    state = torch.load(Path(args.resume, "state.pt"))
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    optimizer.param_groups[0]["lr"] = args.lr  # load_state_dict restored the old learning rate.

for epoch in range(1, args.epochs + 1):
    model.train()
    for batch in torch.randperm(2000).split(50):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(points[batch]), labels[batch]).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        logits = model(points[2000:])
    loss = nn.functional.cross_entropy(logits, labels[2000:])
    accuracy = (logits.argmax(1) == labels[2000:]).float().mean()
    print(f"epoch {epoch}: val_loss={loss:.5f} val_accuracy={accuracy:.4f}")

if args.out:
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, Path(args.out, "state.pt"))
