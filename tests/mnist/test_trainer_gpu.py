"""The MNIST trainer on a real GPU."""

import pytest
import torch

from hpo_cli.mnist import trainer as mnist

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_cuda_graph_matches_eager_steps(monkeypatch, precision):
    def train_schedule():
        torch.manual_seed(0)
        trainer = mnist.MnistTrainer({"precision": precision, "train_size": 500})
        schedule = [{}, {}, {"lr": 0.03}, {"batch_size": 20, "dropout": 0.1, "momentum": 0.0}]
        return [trainer.train(params, 20) for params in schedule]

    graph_metrics = train_schedule()
    monkeypatch.setattr(mnist, "CudaGraphStep", lambda step: step)
    assert graph_metrics == train_schedule()
    assert graph_metrics[-1]["val_accuracy"] > 0.7


def test_result_is_independent_of_gpu_fraction(project):
    def compute_losses(gpus_per_trial):
        manifest = {
            "seed": 0,
            "training": {"pop_size": 4, "max_steps": 60, "evo_steps": 20},
            "resources": {"gpus_per_trial": gpus_per_trial},
        }
        run_directory = f"run-{gpus_per_trial}"
        project.run_cli("run", project.write_file("hpo.yaml", manifest), "--run-dir", run_directory)
        return sorted(trial.metrics["val_loss"] for trial in project.load_result(run_directory).trials)

    assert compute_losses(1) == compute_losses(0.25)
