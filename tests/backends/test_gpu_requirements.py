"""Deriving from a manifest how many GPUs a trial needs, and whether it may share one."""

import math

import pytest

from helpers.project import REPOSITORY_ROOT, SEARCH_MANIFEST
from hpo_cli.backends.gpu_requirements import derive_gpu_requirements
from hpo_cli.manifest.loading import load_manifest_data

pytestmark = pytest.mark.quick


def derive_requirements(metric="loss", **sections):
    objective = {"goal": "minimize"} | ({"metric": metric} if metric else {})
    data = SEARCH_MANIFEST | {"trial": {"function": "nowhere:trial"}, "objective": objective} | sections
    return derive_gpu_requirements(load_manifest_data(data, REPOSITORY_ROOT).manifest)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python train.py --devices 4", 1),
        ("python train.py --deepspeed config.json", 1),
        ("torchrun train.py", 1),
        ("torchrun --nproc_per_node=2 train.py", 2),
        ("uv run .venv/bin/torchrun --standalone --nproc-per-node 4 train.py", 4),
        ("python -m torch.distributed.run --nproc-per-node gpu train.py", math.inf),
        ("accelerate launch train.py", math.inf),
        ("accelerate launch --num_processes 1 train.py", 1),
        ("deepspeed --num_gpus=2 train.py", 2),
        ("mpirun -n 2 python train.py", 2),
    ],
)
def test_launcher_sets_gpu_count(command, expected):
    assert derive_requirements(trial={"command": f"{command} {{args}}"}).launcher_gpu_count == expected


@pytest.mark.parametrize("metric", ["val_loss", "eval/accuracy", "rollout/ep_rew_mean", "metrics/mAP50(B)", "valAcc"])
def test_quality_metric_allows_sharing(metric):
    assert derive_requirements(metric).exclusive_reason is None


@pytest.mark.parametrize("metric", ["latency_ms", "eval_runtime", "tokens/s", "loss_per_second", "stepTime", "fps"])
def test_timing_prevents_sharing_even_with_explicit_auto(metric):
    requirements = derive_requirements(metric, resources={"gpus_per_trial": "auto"})
    assert requirements.exclusive_reason == f"{metric} may be a timing"
    assert requirements.timing_metric == metric


@pytest.mark.parametrize("metric", ["fitness", None])
def test_unknown_metric_is_shared_only_with_explicit_auto(metric):
    assert "write `gpus_per_trial: auto`" in derive_requirements(metric).exclusive_reason
    assert derive_requirements(metric, resources={"gpus_per_trial": "auto"}).exclusive_reason is None


@pytest.mark.parametrize(
    "sections",
    [
        {"objective": [{"metric": "loss", "goal": "minimize"}, {"metric": "latency", "goal": "minimize"}]},
        {"constraints": ["latency < 5"]},
        {"training": {"max_cost": 10, "cost_metric": "latency"}},
    ],
)
def test_secondary_timing_prevents_sharing(sections):
    assert derive_requirements(**sections).exclusive_reason == "latency may be a timing"


def test_time_limit_of_script_prevents_sharing():
    assert "max-time" in derive_requirements(trial={"command": "python t.py --max-time 60 {args}"}).exclusive_reason
    assert derive_requirements(trial={"command": "python t.py --max-timesteps 60 {args}"}).exclusive_reason is None
