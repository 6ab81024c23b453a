"""Training scripts for gpu_packing.py: three that use a fraction of a GPU, and one that saturates it.

They are written as tutorials write them, with eager execution and a `loss.item()` at each step. The data is synthetic
and the weights are random, so nothing is downloaded; neither changes the duration of a step.

    python benchmarks/gpu_workloads.py cnn --lr 0.001 --batch-size 64 --epochs 10 --epoch-steps 100
"""

import argparse
import itertools

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def iterate_batches(inputs, labels, batch_size):
    """Yield shuffled batches on `DEVICE`, without end."""
    loader = DataLoader(TensorDataset(inputs, labels), batch_size, shuffle=True, drop_last=True)
    for batch_inputs, batch_labels in itertools.chain.from_iterable(itertools.repeat(loader)):
        yield batch_inputs.to(DEVICE), batch_labels.to(DEVICE)


def apply_gradients(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def train_cnn(lr, batch_size):
    """Yield the loss of each step of a three-layer CNN on images of CIFAR's shape."""
    layers = []
    for input_channels, output_channels in itertools.pairwise([3, 32, 64, 128]):
        convolution = nn.Conv2d(input_channels, output_channels, 3, padding=1)
        layers += [convolution, nn.BatchNorm2d(output_channels), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    labels = torch.randint(10, (4096,))
    images = 0.05 * torch.randn(10, 3, 32, 32)[labels] + torch.randn(4096, 3, 32, 32)
    for inputs, targets in iterate_batches(images, labels, batch_size):
        yield apply_gradients(optimizer, F.cross_entropy(model(inputs), targets))


def train_policy(lr, batch_size):
    """Yield the cost of each REINFORCE update of an MLP that steers `batch_size` point masses, simulated in numpy."""
    model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    rng = np.random.default_rng(0)
    while True:
        states = rng.normal(size=(batch_size, 2)).astype(np.float32)
        log_probabilities = []
        for _ in range(16):
            distribution = torch.distributions.Categorical(logits=model(torch.tensor(states, device=DEVICE)))
            actions = distribution.sample()
            log_probabilities.append(distribution.log_prob(actions))
            states[:, 1] += 0.2 * (actions.cpu().numpy() - 1)
            states[:, 0] += 0.2 * states[:, 1]
        costs = torch.tensor(np.abs(states).sum(axis=1), device=DEVICE)
        apply_gradients(optimizer, (sum(log_probabilities) * (costs - costs.mean())).mean())
        yield costs.mean().item()


def train_finetune(lr, batch_size):
    """Yield the loss of each step of a Transformers classifier with the architecture of all-MiniLM-L6-v2."""
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    model = BertForSequenceClassification(config).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr / 10)
    tokens = torch.randint(1000, 1100, (4096, 64))
    for inputs, targets in iterate_batches(tokens, tokens[:, 0] % 2, batch_size // 4):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(input_ids=inputs, labels=targets).loss
        yield apply_gradients(optimizer, loss)


def train_large(lr, batch_size):
    """Yield the loss of each step of a wide transformer, whose matrix products saturate the GPU."""
    with torch.device(DEVICE):
        model = nn.Sequential(*(nn.TransformerEncoderLayer(2048, 16, 8192, batch_first=True) for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters(), lr / 10)
    while True:
        inputs = torch.randn(batch_size, 512, 2048, device=DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = F.mse_loss(model(inputs), inputs)
        yield apply_gradients(optimizer, loss)


WORKLOADS = {"cnn": train_cnn, "policy": train_policy, "finetune": train_finetune, "large": train_large}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--epoch-steps", type=int, default=100)
    args = parser.parse_args()

    torch.manual_seed(0)
    losses = WORKLOADS[args.workload](args.lr, args.batch_size)
    for epoch in range(args.epochs):
        print(f"epoch={epoch} loss={np.mean(list(itertools.islice(losses, args.epoch_steps))):.6f}")


if __name__ == "__main__":
    main()
