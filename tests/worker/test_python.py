"""Function and trainer trials: their inputs, seeding, checkpoints and pruning."""

from pathlib import Path

import pytest

from helpers.inspection import get_statuses
from helpers.project import SEARCH_MANIFEST, TRAINER_SOURCE, UNIT_RANGE
from helpers.sources import CURVE_SOURCE


def test_function_receives_params_seed_and_directory(project):
    source = """
        import os, pathlib

        def objective(params):
            pathlib.Path(os.environ["HPO_TRIAL_DIR"], "params").write_text(repr(params))
            print("hello from", os.environ["HPO_SEED"])
            params["list"].append("changed")
            return params["x"]
    """
    args = {"seed": "{seed}", "out": "{trial_dir}/o", "list": ["{other}"]}
    result = project.run_experiment(source, trial=SEARCH_MANIFEST["trial"] | {"args": args})
    for trial in result.trials:
        expected = trial.params | {"seed": trial.seed, "out": f"{trial.dir}/o", "list": ["{other}"]}
        assert Path(trial.dir, "params").read_text() == repr(expected)
        assert Path(trial.dir, "output.log").read_text() == f"hello from {trial.seed}\n"
    assert "hello" not in project.last_process.stdout + project.last_process.stderr


@pytest.mark.slow
def test_lazily_imported_generators_are_seeded(project):
    source = """
        import random
        OFFSET = random.random()

        def objective(params):
            import numpy, torch
            return {
                "loss": torch.rand(1),
                "numpy": numpy.float32(numpy.random.rand()),
                "stdlib": random.random() + OFFSET,
            }
    """
    training = {"max_trials": 3}
    serial = project.run_experiment(source, training=training)
    parallel = project.run_experiment(source, run_directory="parallel", resources={"workers": 2}, training=training)
    assert [trial.metrics for trial in serial.trials] == [trial.metrics for trial in parallel.trials]
    assert len({value for trial in serial.trials for value in trial.metrics.values()}) == 9


@pytest.mark.parametrize(("aggregate", "expected_step"), [("best", 4), ("last", 9)])
def test_trainer_result_comes_from_aggregated_step(project, aggregate, expected_step):
    source = """
        class Trainer:
            def __init__(self, params): self.step = 0
            def train(self, params, steps):
                self.step += steps
                return {"loss": params["x"] + abs(self.step - 4), "step": self.step}
            def save(self, directory): (directory / f"step-{self.step}").touch()
            def load(self, directory): self.step = int(next(directory.iterdir()).name.removeprefix("step-"))
            def test(self): return {"step": self.step}
    """
    result = project.run_experiment(
        source,
        trial={"trainer": "train.py:Trainer"},
        objective=SEARCH_MANIFEST["objective"] | {"aggregate": aggregate},
        training={"max_trials": 8, "max_steps": 9, "report_steps": 2},
    )
    best = result.best
    assert best.value == min(trial.params["x"] for trial in result.trials) + abs(expected_step - 4)
    assert best.metrics["step"] == expected_step
    assert best.test["step"] == expected_step
    assert [path.name for path in Path(best.checkpoint).iterdir()] == [f"step-{expected_step}"]
    assert len(list(project.path.glob("run/trials/*/checkpoint"))) == 3


def test_generator_is_pruned_except_baseline(project):
    space = {"x": UNIT_RANGE | {"default": 1.0}}
    result = project.run_experiment(
        CURVE_SOURCE, search_space=space, training={"max_trials": 20}, early_stopping={"min_steps": 1}
    )
    assert result.baseline.params == {"x": 1.0}
    assert result.baseline.status == "completed"
    assert result.baseline.steps == 27
    pruned_trials = [trial for trial in result.trials if trial.status == "stopped"]
    assert len(pruned_trials) > 10
    assert {trial.steps for trial in pruned_trials} <= {1, 3, 9}
    assert result.best.params["x"] == min(trial.params["x"] for trial in result.trials)


def test_trainer_is_pruned(project):
    result = project.run_experiment(
        TRAINER_SOURCE,
        trial={"trainer": "train.py:Trainer"},
        search_space={"lr": {"min": 0.001, "max": 0.1}},
        training={"max_trials": 12, "max_steps": 54},
        early_stopping="asha",
    )
    assert set(get_statuses(result)) == {"completed", "stopped"}
    assert result.best.test
