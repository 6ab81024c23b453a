"""Train a PBT recipe with a plain PyTorch loop, as the baseline for hpo's MNIST trainer.

Members train sequentially in one process, on the GPU or else on all cores, with a torchvision DataLoader, fp32, and
`loss.item()` at each step. It prints one JSON line with the best member's validation and test accuracy.

    python benchmarks/plain_loop.py --data-dir ~/data --seed 0
"""

import argparse
import copy
import json
import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

POP_SIZE = 4
BATCH_SIZE = 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Recipe:
    """The options of the manifest with the same name in manifests/."""

    train_size: int
    val_size: int
    max_steps: int
    evo_steps: int
    truncation_fraction: float
    factors: tuple[float, float]
    mutation_probability: float
    initial_bounds: dict[str, tuple[float, float]]
    mutation_bounds: dict[str, tuple[float, float]]


TUTORIAL_BOUNDS = {"lr": (1e-4, 1e-2), "momentum": (0.5, 0.99)}
FULL_INITIAL_BOUNDS = {"lr": (1e-2, 4e-2), "momentum": (0.85, 0.93)}
RECIPES = {
    "tutorial": Recipe(5000, 640, 400, 100, 0.25, (0.7, 1.5), 0.5, TUTORIAL_BOUNDS, TUTORIAL_BOUNDS),
    "full": Recipe(55_000, 5000, 4000, 500, 0.5, (0.4, 1.1), 1.0, FULL_INITIAL_BOUNDS, {"lr": (1e-4, 5e-2)}),
}

Loader = DataLoader[tuple[Tensor, int]]


class Net(nn.Module):
    def __init__(self, dropout: float = 0.3) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 32, 3, padding=1)
        self.conv2 = nn.Conv2d(32, 64, 3, padding=1)
        self.drop1 = nn.Dropout2d(dropout)
        self.fc1 = nn.Linear(64 * 7 * 7, 128)
        self.drop2 = nn.Dropout(dropout)
        self.fc2 = nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        x = torch.flatten(self.drop1(x), 1)
        logits: Tensor = self.fc2(self.drop2(F.relu(self.fc1(x))))
        return logits


def load_mnist(data_dir: str, train: bool) -> datasets.MNIST:
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))])
    return datasets.MNIST(data_dir, train=train, download=True, transform=transform)


def make_loaders(data_dir: str, recipe: Recipe) -> tuple[Loader, Loader]:
    """Return training and validation loaders over disjoint subsets of the training images."""
    images = load_mnist(data_dir, train=True)
    train_set = Subset(images, range(recipe.train_size))
    val_set = Subset(images, range(recipe.train_size, recipe.train_size + recipe.val_size))
    return DataLoader(train_set, BATCH_SIZE, shuffle=True), DataLoader(val_set, BATCH_SIZE)


def make_test_loader(data_dir: str) -> Loader:
    return DataLoader(load_mnist(data_dir, train=False), BATCH_SIZE)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, loader: Loader, steps: int) -> float:
    """Train for `steps` batches and return their mean loss."""
    model.train()
    losses: list[float] = []
    while len(losses) < steps:
        for images, labels in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            losses.append(loss.item())
            if len(losses) == steps:
                break
    return sum(losses) / steps


@torch.no_grad()
def compute_accuracy(model: nn.Module, loader: Loader) -> float:
    """Return the accuracy on all of `loader`, from 0 to 1."""
    model.eval()
    correct_count = 0
    total_count = 0
    for images, labels in loader:
        correct_count += int((model(images.to(DEVICE)).argmax(1) == labels.to(DEVICE)).sum())
        total_count += len(labels)
    return correct_count / total_count


def sample_params(rng: random.Random, recipe: Recipe) -> dict[str, float]:
    bounds = recipe.initial_bounds
    low, high = bounds["lr"]
    return {"lr": math.exp(rng.uniform(math.log(low), math.log(high))), "momentum": rng.uniform(*bounds["momentum"])}


def mutate_params(params: dict[str, float], rng: random.Random, recipe: Recipe) -> dict[str, float]:
    mutated = dict(params)
    for name, (low, high) in recipe.mutation_bounds.items():
        if rng.random() < recipe.mutation_probability:
            mutated[name] = min(max(params[name] * rng.choice(recipe.factors), low), high)
    return mutated


@dataclass
class Member:
    params: dict[str, float]
    model: Net
    optimizer: torch.optim.SGD
    accuracy: float = 0.0


def create_member(params: dict[str, float]) -> Member:
    model = Net().to(DEVICE)
    return Member(params, model, torch.optim.SGD(model.parameters(), lr=params["lr"], momentum=params["momentum"]))


def apply_truncation(population: list[Member], rng: random.Random, recipe: Recipe) -> None:
    """Replace each of the worst members with a mutated clone of one of the best."""
    ranked = sorted(population, key=lambda member: -member.accuracy)
    replaced_count = max(1, int(len(ranked) * recipe.truncation_fraction))
    for member in ranked[-replaced_count:]:
        donor = rng.choice(ranked[:replaced_count])
        member.model.load_state_dict(donor.model.state_dict())
        member.optimizer.load_state_dict(copy.deepcopy(donor.optimizer.state_dict()))
        member.params = mutate_params(donor.params, rng, recipe)
        member.optimizer.param_groups[0].update(member.params)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a PBT recipe on MNIST with a plain PyTorch loop.")
    parser.add_argument("--data-dir", required=True, help="a writable torchvision root; MNIST is unpacked into it")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--recipe", choices=RECIPES, default="tutorial")
    args = parser.parse_args()
    recipe = RECIPES[args.recipe]

    rng = random.Random(args.seed)
    torch.manual_seed(args.seed)
    train_loader, val_loader = make_loaders(args.data_dir, recipe)
    population = [create_member(sample_params(rng, recipe)) for _ in range(POP_SIZE)]
    for generation in range(recipe.max_steps // recipe.evo_steps):
        if generation:
            apply_truncation(population, rng, recipe)
        for member in population:
            train(member.model, member.optimizer, train_loader, recipe.evo_steps)
            member.accuracy = compute_accuracy(member.model, val_loader)

    best_member = max(population, key=lambda member: member.accuracy)
    test_accuracy = compute_accuracy(best_member.model, make_test_loader(args.data_dir))
    print(json.dumps({"val_accuracy": best_member.accuracy, "test_accuracy": test_accuracy}))


if __name__ == "__main__":
    main()
