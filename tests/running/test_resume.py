"""Continuing a killed or finished run, and which manifest changes it accepts."""

import subprocess
import sys

import pytest

from helpers.inspection import read_journal
from helpers.project import QUADRATIC_SOURCE, REPOSITORY_ROOT, UNIT_RANGE, get_decisions, replace_text
from helpers.sources import GATED_SOURCE


@pytest.mark.parametrize("engine_name", ["tpe", "gp_bo"])
@pytest.mark.extended
def test_killed_trial_reruns_with_same_params(project, engine_name):
    engine = {"name": engine_name, "n_initial": 2}
    project.write_experiment(GATED_SOURCE, engine=engine)
    runner = project.start_cli()
    project.wait_for_results(3)
    runner.kill()
    assert project.run_cli("report", "run").stdout.count("interrupted") == 1

    project.write_file("gate", "")
    project.run_cli("run", "run")
    calls = (project.path / "calls").read_text().splitlines()
    assert len(set(calls)) == 6
    assert set(calls[:3]).isdisjoint(calls[3:])
    uninterrupted = project.run_experiment(GATED_SOURCE, run_directory="uninterrupted", engine=engine)
    assert get_decisions(project.load_result()) == get_decisions(uninterrupted)


@pytest.mark.slow
def test_short_soak_matches_uninterrupted_run():
    command = [sys.executable, REPOSITORY_ROOT / "benchmarks/soak.py", "--kills", "6"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "identical" in process.stdout


@pytest.mark.extended
def test_finished_run_extends_budget_and_space(project):
    space = {"x": {"min": 0.5, "max": 1.0}, "kind": {"values": ["a", "b"]}}
    original = project.run_experiment(QUADRATIC_SOURCE, engine="auto", search_space=space, training={"max_trials": 12})
    overrides = [
        "training.max_trials=30",
        "search_space.x.min=0.0",
        "search_space.kind.values=[c, a, b]",
        "trial.timeout=1h",
    ]
    project.run_cli("run", "run", "--workers", "2", *(f"--set={override}" for override in overrides))
    project.run_cli("run", "run")
    extended = project.load_result()
    assert get_decisions(extended)[:12] == get_decisions(original)
    assert len(extended.trials) == 30
    assert extended.engine == original.engine
    assert extended.best.params["x"] < 0.5


@pytest.mark.parametrize(
    "override",
    [
        "seed=1",
        "engine=tpe",
        "objective.goal=maximize",
        "search_space.x.max=0.5",
        "search_space.y={values: [1]}",
        "trial.args.a=1",
        "name=other",
        "training.max_steps=3",
        "search_space.x.step=0.5",
    ],
)
def test_incompatible_change_is_rejected_by_key(project, override):
    project.run_experiment(QUADRATIC_SOURCE)
    journal_before = read_journal(project)
    error = project.run_cli("run", "run", "--set", override, exit_code=2).stderr
    key_parts = override.partition("=")[0].split(".")
    assert ".".join(key_parts[:2]) in error
    assert "start a new run" in error
    assert read_journal(project) == journal_before


def test_new_parameter_error_suggests_warm_start(project):
    project.run_experiment(QUADRATIC_SOURCE)
    error = project.run_cli("run", "run", "--set", "search_space.y={values: [1, 2]}", exit_code=2).stderr
    assert "search_space.y: cannot be added within a run" in error
    assert 'warm_start: ["run"]' in error


@pytest.mark.extended
def test_widening_accepts_integer_bounds_and_new_conditions(project):
    space = {"x": UNIT_RANGE, "kind": {"values": ["a", "b"]}, "y": UNIT_RANGE | {"when": {"kind": "a"}}}
    project.run_experiment(QUADRATIC_SOURCE, search_space=space)
    overrides = ["x.min=0", "x.max=2", "kind.values=[a, b, c]", "y.when.kind=[a, c]"]
    project.run_cli("run", "run", *(f"--set=search_space.{override}" for override in overrides))
    # Trials with kind=b have already run without y.
    error = project.run_cli("run", "run", "--set=search_space.y.when.kind=[a, b, c]", exit_code=2).stderr
    assert "when.kind" in error


@pytest.mark.extended
def test_renamed_manifest_continues_run(project):
    project.run_experiment(QUADRATIC_SOURCE)
    (project.path / "hpo.yaml").rename(project.path / "other.yaml")
    project.run_cli("run", "other.yaml", "--run-dir", "run", "--set", "training.max_trials=7")
    result = project.load_result()
    assert result.name == "hpo"
    assert len(result.trials) == 7


@pytest.mark.slow
def test_expired_time_budget_suggests_working_extension(project):
    source = "import os, time\n" + replace_text(
        QUADRATIC_SOURCE, "    return", "    time.sleep(60 if os.path.exists('slow') else 0)\n    return"
    )
    slow_marker = project.write_file("slow", "")
    project.run_experiment(source, training={"max_time": 1, "max_trials": 2}, exit_code=1)
    slow_marker.unlink()
    suggested_arguments = project.last_process.stderr.split("with more time: hpo ")[1].split()
    project.run_cli(*suggested_arguments)
    assert project.load_result().status == "finished"


@pytest.mark.extended
def test_failed_confirmation_trials_rerun(project):
    source = "import os\ndef objective(params): return 1 / ('/confirm/' not in os.environ['HPO_TRIAL_DIR'])"
    confirm = {"top": 1, "repeats": 2}
    assert project.run_experiment(source, confirm=confirm).best.confirm.values == [None, None]
    assert None not in project.run_experiment(QUADRATIC_SOURCE, confirm=confirm).best.confirm.values
