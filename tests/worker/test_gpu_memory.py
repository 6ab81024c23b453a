"""A trial starts without the GPU memory of earlier trials."""

import pytest
import torch

from helpers.inspection import get_values


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("gpus_per_trial", "worker_count", "gpu_count"), [(None, 1, 1), (1, 1, 1), (0.25, 4, 1), (0, None, 0)]
)
def test_workers_share_gpu_and_release_memory(project, monkeypatch, gpus_per_trial, worker_count, gpu_count):
    source = """
        import os, time, torch
        def objective(params):
            reserved_bytes = torch.cuda.memory_reserved() if torch.cuda.is_available() else 0
            if torch.cuda.is_available():
                model = torch.ones(1 << 28, dtype=torch.uint8, device="cuda")
                model.cycle = model
            time.sleep(2)
            return {"loss": reserved_bytes, "gpu_count": torch.cuda.device_count(), "server_pid": os.getppid()}
    """
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    resources = {} if gpus_per_trial is None else {"gpus_per_trial": gpus_per_trial}
    result = project.run_experiment(source, engine="random", training={"max_trials": 8}, resources=resources)
    assert set(get_values(result)) == {0}
    assert {trial.metrics["gpu_count"] for trial in result.trials} == {gpu_count}
    if worker_count:
        assert len({trial.metrics["server_pid"] for trial in result.trials}) == worker_count
