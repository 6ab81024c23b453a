"""Run Ray Tune's PBT on an hpo trainer: `ray_pbt.py idle` or `ray_pbt.py mnist SEED...`.

It starts Ray, so run it only through tests/isolated.sh.
"""

import os
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import ray
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

BENCHMARKS_DIRECTORY = str(Path(__file__).resolve().parents[1])


class TrainerAdapter(tune.Trainable):
    """Wraps the MNIST trainer if the config has `lr`, and the idle trainer otherwise."""

    def setup(self, config):
        if "lr" in config:
            import torch

            from hpo_cli.mnist.trainer import MnistTrainer as Trainer

            torch.set_num_threads(1)
        else:
            from workloads import IdleTrainer as Trainer
        self.trainer = Trainer(config)

    def step(self):
        metrics = self.trainer.train(self.config, self.config["steps"])
        loss = metrics["val_loss"] if isinstance(metrics, dict) else metrics
        return {"loss": loss if np.isfinite(loss) else 1e9}

    def save_checkpoint(self, directory):
        self.trainer.save(Path(directory))

    def load_checkpoint(self, directory):
        self.trainer.load(Path(directory))

    def reset_config(self, config):
        self.config = config
        self.setup(config)
        return True


def run_pbt(space, pop_size, generation_count, interval_steps):
    """Run synchronous PBT and return the best final loss."""
    scheduler = PopulationBasedTraining(
        "training_iteration", perturbation_interval=1, hyperparam_mutations=space, synch=True
    )
    with tempfile.TemporaryDirectory() as storage:
        results = tune.Tuner(
            TrainerAdapter,
            param_space=space | {"steps": interval_steps},
            tune_config=tune.TuneConfig(
                mode="min", metric="loss", scheduler=scheduler, num_samples=pop_size, reuse_actors=True
            ),
            run_config=tune.RunConfig(stop={"training_iteration": generation_count}, storage_path=storage, verbose=0),
        ).fit()
    return results.get_best_result().metrics["loss"]


if __name__ == "__main__":
    if any(interface.isup for name, interface in psutil.net_if_stats().items() if name != "lo"):
        sys.exit("Ray probes cloud metadata addresses; run this through tests/isolated.sh")
    os.environ |= {"PYTHONPATH": BENCHMARKS_DIRECTORY, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
    ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
    if sys.argv[1] == "idle":
        print("loss", run_pbt({"x0": tune.uniform(-5, 5)}, pop_size=16, generation_count=20, interval_steps=1))
    for seed in map(int, sys.argv[2:]):
        random.seed(seed)
        np.random.seed(seed)
        print("loss", run_pbt({"lr": tune.loguniform(1e-6, 1)}, pop_size=4, generation_count=12, interval_steps=30))
