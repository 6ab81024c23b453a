"""Assigning steps to a trial's reports."""

import pytest

from helpers.commands import TRIAL_DIR_COMMAND_TRIAL
from helpers.project import SEARCH_MANIFEST
from helpers.sources import CURVE_SOURCE


def test_step_metric_counts_toward_max_steps(project):
    objective = SEARCH_MANIFEST["objective"] | {"step_metric": "tokens"}
    result = project.run_experiment(CURVE_SOURCE, objective=objective, training={"max_trials": 2, "max_steps": 500})
    for trial in result.trials:
        assert trial.status == "completed"
        assert trial.steps == 500
        assert trial.value == trial.params["x"] + 1 / 5


@pytest.mark.parametrize(
    "trial_section", [TRIAL_DIR_COMMAND_TRIAL, SEARCH_MANIFEST["trial"]], ids=["command", "function"]
)
@pytest.mark.slow
def test_restarted_steps_require_explicit_aggregate(project, trial_section):
    source = """
        import sys
        def objective(params):
            for fold_loss in (params["x"], 1, 2):
                for step in (1, 2):
                    yield {"step": step, "loss": fold_loss + 2 - step}
        if __name__ == "__main__":
            for report in objective({"x": float(sys.argv[1].removeprefix("--x="))}):
                print("step={step} loss={loss}".format(**report))
    """
    objective = SEARCH_MANIFEST["objective"] | {"step_metric": "step"}
    project.run_experiment(source, trial=trial_section, objective=objective, exit_code=1)
    project.run_cli("run", "run", "--set", "objective.aggregate=mean")
    for trial in project.load_result().trials:
        assert trial.value == pytest.approx((trial.params["x"] + 3) / 3)
