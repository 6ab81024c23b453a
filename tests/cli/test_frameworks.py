"""From `hpo init` to a winner with the real libraries. `make test-frameworks` runs this with only loopback."""

import json
import shutil
from pathlib import Path

import psutil
import pytest

from helpers.inspection import get_statuses
from helpers.project import PBT_MANIFEST, REPOSITORY_ROOT
from hpo_cli.manifest.loading import load_manifest_file

pytestmark = pytest.mark.frameworks

METRIC_BY_FRAMEWORK = {
    "lightning": "val_loss",
    "transformers": "eval_loss",
    "keras": "val_loss",
    "xgboost": "valid-mlogloss",
    "lightgbm": "valid_1's multi_logloss",
    "stable_baselines": "rollout/ep_rew_mean",
    "wandb": "val/loss",
}


@pytest.fixture(autouse=True)
def framework_scripts(project):
    if any(status.isup for name, status in psutil.net_if_stats().items() if name != "lo"):
        pytest.fail("these libraries may only run in a network with nothing but loopback: use `make test-frameworks`")
    shutil.copytree(REPOSITORY_ROOT / "tests/frameworks", project.path, dirs_exist_ok=True)


@pytest.mark.parametrize("framework", METRIC_BY_FRAMEWORK)
def test_generated_manifest_improves_on_defaults(project, framework):
    print(project.run_cli("init", "--", "python", f"with_{framework}.py").stdout)
    manifest = load_manifest_file(project.path / "hpo.yaml").manifest
    assert manifest.first_objective.metric == METRIC_BY_FRAMEWORK[framework]

    options = ["--run-dir", "run", "--set", "training.max_trials=8", "--workers", "2"]
    options += ["--set", "early_stopping={method: asha, min_steps: 2}"]  # `auto` may prune none of so few trials.
    project.run_cli("run", "hpo.yaml", *options, timeout=600)
    result = project.load_result()
    assert set(get_statuses(result)) == {"completed", "stopped"}
    assert result.best.trial != 0
    assert "the same as the recorded" in project.run_cli("replay", "run").stdout


def test_pbt_resumes_transformers_checkpoints(project):
    command = "python with_transformers.py {args} --output_dir={checkpoint_dir} --max_steps={end_step}"
    sections = {
        "trial": {"command": command, "resume_args": "--resume"},
        "objective": {"metric": "eval_loss", "goal": "minimize"},
        "search_space": {"learning_rate": {"min": 1e-4, "max": 1e-2, "log": True}},
        "training": {"pop_size": 2, "max_steps": 90, "evo_steps": 30},
        "resources": {"workers": 2},
    }
    project.write_file("hpo.yaml", PBT_MANIFEST | sections)
    project.run_cli("run", "hpo.yaml", "--run-dir", "run", timeout=600)
    best = project.load_result().best
    log_history = json.loads(Path(best.checkpoint, "checkpoint-90/trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in log_history] == list(range(10, 91, 10))
    assert log_history[-1]["eval_loss"] == pytest.approx(best.value, rel=1e-3)
