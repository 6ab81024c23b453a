"""Trials whose cost is negligible or configurable, so that a timing measures the tuner's overhead."""

import math
import os
import sys
import time
from pathlib import Path


def compute_loss(params):
    """Evaluate a multimodal function (a quadratic plus a cosine) on which no sampler converges early."""
    return sum((x - 1) ** 2 - math.cos(3 * x) for x in params.values())


def compute_two_objectives(params):
    return {"loss": compute_loss(params), "size": sum((params[f"x{i}"] + 2) ** 2 for i in range(10))}


def yield_learning_curve(params):
    for step in range(1, 21):
        yield compute_loss(params) + 100 / step


def yield_many_reports(params):
    for step in range(1, params["reports"] + 1):
        yield params["x0"] ** 2 + 1 / step


def yield_logged_metrics(params):
    """Report three metrics and print one log line in each of 20 epochs."""
    for epoch in range(1, 21):
        loss = compute_loss(params) + 10 / epoch
        print(f"epoch {epoch}: loss {loss:.6f}, which took a while and is worth a line in the log")
        yield {"loss": loss, "train_loss": 0.9 * loss, "accuracy": 1 / (1 + abs(loss))}


def print_one_gigabyte(params):
    for _ in range(1000):
        sys.stdout.write("x" * 999_999 + "\n")
    return 0


class IdleTrainer:
    """Sleeps for the parameter `seconds` in each interval, and saves a checkpoint of size `megabytes`."""

    def __init__(self, params):
        self.megabytes = params.get("megabytes", 0)
        self.steps = 0

    def train(self, params, steps):
        time.sleep(params.get("seconds", 0))
        self.steps += steps
        return params["x0"] ** 2 / 100 - math.log(self.steps)

    def save(self, directory):
        (directory / "steps").write_text(str(self.steps))
        if self.megabytes:
            (directory / "weights").write_bytes(bytes(self.megabytes * 1_000_000))

    def load(self, directory):
        self.steps = int((directory / "steps").read_text())


class WorkerSpeedTrainer(IdleTrainer):
    """An idle trainer whose interval duration is one of four, by the order in which the workers started."""

    def train(self, params, steps):
        worker_id = os.environ["HPO_WORKER"]
        list_path = Path(os.environ["HPO_TRIAL_DIR"]).parent / "workers.log"
        with list_path.open("a") as file:
            print(worker_id, file=file)
        worker_index = list(dict.fromkeys(list_path.read_text().split())).index(worker_id)
        return super().train(params | {"seconds": 0.1 * (1 + worker_index % 4)}, steps)
