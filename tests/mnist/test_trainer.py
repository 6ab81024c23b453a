"""The MNIST trainer, called directly."""

import math
import subprocess
import sys

import pytest
import torch
from torch.nn import functional as F

import hpo_cli
from helpers.mnist import SMALL_PARAMS, build_reference_network, create_trainer, flatten_weights, load_reference_batch
from hpo_cli.mnist.trainer import MnistTrainer


def mock_faulty_gpu(monkeypatch, cuda_error):
    """Make torch report a GPU on which the first allocation raises `cuda_error`."""

    def raise_cuda_error(*shape, device):
        raise RuntimeError(f"CUDA error: {cuda_error}")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla P100")
    monkeypatch.setattr(torch, "ones", raise_cuda_error)


@pytest.mark.parametrize(("momentum", "weight_decay"), [(0.9, 0.0), (0.5, 0.1), (0.0, 0.1)])
def test_update_and_metrics_match_torch_sgd(momentum, weight_decay):
    sgd_params = {"lr": 0.02, "momentum": momentum, "weight_decay": weight_decay}
    params = SMALL_PARAMS | sgd_params | {"train_size": 16, "dropout": 0.0}  # Each batch is the full training set.
    trainer = create_trainer(params)
    initial_weights = flatten_weights(trainer.net)
    reference = build_reference_network(trainer.net)
    optimizer = torch.optim.SGD(reference.parameters(), **sgd_params)
    inputs, labels = load_reference_batch("train", train_size=16)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(reference(inputs), labels).backward()
        optimizer.step()

    metrics = trainer.train(params, 3)
    expected_weights = flatten_weights(reference)
    assert (flatten_weights(trainer.net) - expected_weights).norm() < 0.01 * (expected_weights - initial_weights).norm()
    inputs, labels = load_reference_batch("val", val_size=50)
    logits = reference(inputs).detach()
    expected_metrics = {
        "val_accuracy": float((logits.argmax(1) == labels).float().mean()),
        "val_loss": float(F.cross_entropy(logits, labels)),
    }
    assert metrics == pytest.approx(expected_metrics, rel=1e-3)


def test_mutated_learning_rate_applies_after_load(tmp_path):
    donor_params = SMALL_PARAMS | {"lr": 0.01}
    donor = create_trainer(donor_params)
    donor.train(donor_params, 3)
    donor.save(tmp_path)

    def measure_update_norm(lr):
        clone = create_trainer(donor_params, checkpoint=tmp_path)
        clone.train(SMALL_PARAMS | {"lr": lr}, 1)
        return float((flatten_weights(clone.net) - flatten_weights(donor.net)).norm())

    assert measure_update_norm(0.0) == 0
    assert measure_update_norm(0.03) == pytest.approx(3 * measure_update_norm(0.01), rel=1e-3)


@pytest.mark.parametrize("mutation", [{"momentum": 0.5}, {"dropout": 0.0}, {"weight_decay": 0.1}, {"batch_size": 8}])
def test_other_mutations_apply_after_load(tmp_path, mutation):
    create_trainer(SMALL_PARAMS).save(tmp_path)
    unmutated_metrics = create_trainer(SMALL_PARAMS, checkpoint=tmp_path).train(SMALL_PARAMS, 2)
    assert create_trainer(SMALL_PARAMS, checkpoint=tmp_path).train(SMALL_PARAMS | mutation, 2) != unmutated_metrics


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_checkpoint_resumes_exactly(tmp_path, precision):
    params = SMALL_PARAMS | {"train_size": 48, "precision": precision}
    original = create_trainer(params)
    saved_metrics = original.train(params, 3)  # Exactly one epoch, since loading starts a new one.
    original.save(tmp_path)
    torch.manual_seed(7)
    continued_metrics = original.train(params, 3)

    clone = create_trainer(params, seed=7, checkpoint=tmp_path)
    assert clone.train(params, 0) == saved_metrics
    assert clone.train(params, 3) == continued_metrics
    assert torch.equal(flatten_weights(clone.net), flatten_weights(original.net))


def test_results_depend_only_on_seed():
    params = SMALL_PARAMS | {"precision": "auto"}
    metrics = create_trainer(params, seed=1).train(params, 5)
    assert create_trainer(params, seed=2).train(params, 5) != metrics
    create_trainer({"val_size": 10, "precision": "fp32"}).train({"lr": 1e9, "batch_size": 7}, 3)
    assert create_trainer(params, seed=1).train(params, 5) == metrics


def test_report_interval_does_not_affect_training():
    expected_metrics = create_trainer(SMALL_PARAMS).train(SMALL_PARAMS, 4)
    trainer = create_trainer(SMALL_PARAMS)
    trainer.train(SMALL_PARAMS, 2)
    assert trainer.train(SMALL_PARAMS, 2) == expected_metrics


def test_batch_may_exceed_training_set():
    params = SMALL_PARAMS | {"train_size": 5}
    assert math.isfinite(create_trainer(params).train(params, 2)["val_loss"])


@pytest.mark.slow
def test_trainer_learns_with_default_params():
    trainer = create_trainer({})
    assert trainer.train({}, 80)["val_accuracy"] > 0.8
    assert trainer.test()["test_accuracy"] > 0.8


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_divergence_gives_non_finite_metrics(precision):
    params = SMALL_PARAMS | {"lr": 1e12, "precision": precision}
    assert not any(math.isfinite(value) for value in create_trainer(params).train(params, 10).values())


@pytest.mark.slow
def test_trainer_avoids_slow_imports(blank_mnist):
    script = f"""
import sys
from hpo_cli.mnist.data import prepare_dataset
prepare_dataset("full", {str(blank_mnist)!r}, None, None)
assert "torch" not in sys.modules
from pathlib import Path
from hpo_cli.mnist.trainer import MnistTrainer
trainer = MnistTrainer({SMALL_PARAMS})
trainer.train({SMALL_PARAMS}, 1)
trainer.save(Path())
trainer.load(Path())
assert not {{"torchvision", "torch._dynamo"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=blank_mnist, check=True)


def test_unsupported_gpu_falls_back_to_cpu(project, monkeypatch):
    mock_faulty_gpu(monkeypatch, "no kernel image is available for execution on the device")
    manifest = {
        "engine": "random",
        "trial": {"args": SMALL_PARAMS},
        "training": {"max_trials": 2, "max_steps": 1},
        "resources": {"backend": "inline"},
    }
    result = hpo_cli.run(project.write_file("hpo.yaml", manifest), project.path / "run")
    assert [trial.status for trial in result.trials] == ["completed"] * 2
    warning = "no kernels for this GPU (Tesla P100), so MNIST trains on the CPU"
    assert project.run_cli("report", "run").stdout.count(warning) == 1


def test_other_cuda_errors_propagate(monkeypatch):
    mock_faulty_gpu(monkeypatch, "out of memory")
    with pytest.raises(RuntimeError, match="out of memory"):
        MnistTrainer(SMALL_PARAMS)


def test_fp32_disables_tf32():
    MnistTrainer(SMALL_PARAMS)
    assert not torch.backends.cudnn.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32
