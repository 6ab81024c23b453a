"""Scripts that use a real framework's early stopping are valued at what their saved model scores."""

import shutil
from pathlib import Path

import psutil
import pytest

from helpers.project import REPOSITORY_ROOT

pytestmark = pytest.mark.frameworks

CSV_SOURCE = {"metrics_from": "{trial_dir}/**/metrics.csv"}


@pytest.mark.parametrize(
    ("recipe", "metric", "trial_options", "keeps_best"),
    [
        ("lightgbm", "valid_0's l2", {}, True),
        ("lightgbm-sparse-log", "valid_0's l2", {}, True),
        ("xgboost-estimator", "validation_0-rmse", {}, True),
        ("xgboost-all-trees", "valid-rmse", {}, False),
        ("xgboost-sliced", "valid-rmse", {}, True),
        ("catboost", "test", {}, True),
        ("catboost-all-trees", "test", {}, False),
        ("keras", "val_loss", {}, True),
        ("keras", "val_mae", {}, True),
        ("keras-last-weights", "val_loss", {}, False),
        ("lightning", "val_loss", {}, True),
        ("lightning", "val_loss", CSV_SOURCE, True),
        ("lightning-last-checkpoint", "val_loss", {}, False),
        ("transformers", "eval_loss", {}, True),
    ],
)
def test_value_is_score_of_saved_model(project, recipe, metric, trial_options, keeps_best):
    if any(status.isup for name, status in psutil.net_if_stats().items() if name != "lo"):
        pytest.fail("these libraries may only run in a network with nothing but loopback: use `make test-frameworks`")
    shutil.copy(REPOSITORY_ROOT / "tests/frameworks/self_stopping.py", project.path)
    manifest = {
        "engine": "grid",
        "trial": {"command": f"python self_stopping.py {recipe} {{args}} --out={{trial_dir}}"} | trial_options,
        "objective": {"metric": metric, "goal": "minimize"},
        "search_space": {"lr": {"values": [0.3, 0.5]}},
        "resources": {"workers": 1},
    }
    project.write_file("hpo.yaml", manifest)
    summary = project.run_cli("run", "hpo.yaml", "--run-dir", "run", timeout=600).stdout
    result = project.load_result()

    scored_metric = metric.replace("val_mae", "val_loss")
    for trial in result.trials:
        saved_score = float(Path(project.path, "run", "trials", str(trial.trial), "saved_score").read_text())
        assert trial.metrics[scored_metric] == pytest.approx(saved_score, rel=2e-5)
        assert trial.value == trial.metrics[metric]
    assert ("keeps its best model" in summary) == keeps_best
