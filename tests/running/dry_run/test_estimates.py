"""The dry run's estimates of time, disk usage and checkpoint overhead."""

import pytest

from helpers.commands import TRIAL_DIR_COMMAND_TRIAL
from helpers.dry_run import execute_dry_run
from helpers.project import PBT_MANIFEST, QUADRATIC_SOURCE, SEARCH_MANIFEST, TRAINER_SOURCE, replace_text
from helpers.sources import MOMENTUM_SOURCE


@pytest.mark.parametrize(
    ("source", "manifest"),
    [(QUADRATIC_SOURCE, SEARCH_MANIFEST), (TRAINER_SOURCE, PBT_MANIFEST), (MOMENTUM_SOURCE, PBT_MANIFEST)],
    ids=["function", "noisy trainer", "deterministic trainer"],
)
def test_valid_trial_passes_with_estimates(project, source, manifest):
    output = execute_dry_run(project, source, manifest, exit_code=0)
    assert "loss appears" in output
    assert "time: about" in output
    assert "disk: about" in output
    assert "warning" not in output


@pytest.mark.slow
def test_slow_checkpoints_report_overhead(project):
    save_statement = '        (directory / "state").write_text'
    step_statement = '            state["v"] = '
    source = replace_text(MOMENTUM_SOURCE, save_statement, "        time.sleep(0.2)\n" + save_statement)
    source = replace_text(source, step_statement, "            time.sleep(0.01)\n" + step_statement)
    training = {"pop_size": 4, "max_steps": 3000, "evo_steps": 10}
    output = execute_dry_run(project, "import time" + source, PBT_MANIFEST, exit_code=0, training=training)
    assert "overhead: starting, loading and saving would take about" in output


@pytest.mark.slow
def test_disk_estimate_within_factor_of_two(project):
    source = """
        import sys, time
        print("loss=1")
        time.sleep(0.2)
        open(sys.argv[2] + "/model", "wb").write(bytes(10**6))
    """
    project.run_experiment(source, trial=TRIAL_DIR_COMMAND_TRIAL, training={"max_trials": 5})
    output = project.run_cli("validate", "hpo.yaml", "--dry-run").stdout
    size, unit = output.split("disk: about ")[1].split(",")[0].split()
    assert unit == "MB"
    assert 2.5 < float(size) < 10
