"""Building the MNIST trainer, and a reference implementation of its network from standard modules."""

import torch
from torch import nn

from hpo_cli.mnist.data import load_split
from hpo_cli.mnist.trainer import MnistTrainer

SMALL_PARAMS = {"train_size": 200, "val_size": 50, "batch_size": 16, "precision": "fp32"}


def create_trainer(params, seed=0, checkpoint=None):
    """Seed torch, build a trainer and load the directory `checkpoint`, in the order that a worker does."""
    torch.manual_seed(seed)
    trainer = MnistTrainer(params)
    if checkpoint:
        trainer.load(checkpoint)
        torch.manual_seed(seed)
    return trainer


def flatten_weights(network):
    return torch.cat([weight.detach().cpu().flatten() for weight in network.parameters()])


def build_reference_network(network, dropout=0.0):
    """Return an `nn.Sequential` with the architecture and weights of `network`."""
    reference = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Dropout2d(dropout), nn.Flatten()),
        *(nn.Linear(3136, 128), nn.ReLU(), nn.Dropout(dropout), nn.Linear(128, 10)),
    )
    nn.utils.vector_to_parameters(flatten_weights(network), reference.parameters())
    return reference


def load_reference_batch(split, **sizes):
    """Return the normalized images and the labels of `split`, as the reference network takes them."""
    images, labels = load_split(split, **sizes)
    return (torch.tensor(images)[:, None] / 255 - 0.1307) / 0.3081, torch.tensor(labels).long()
