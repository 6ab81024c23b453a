"""The runner's loop: budgets, retries, the circuit breaker and a full disk."""

from pathlib import Path

import pytest

from helpers.inspection import get_statuses, get_values
from helpers.project import PBT_MANIFEST, QUADRATIC_SOURCE, SEARCH_MANIFEST, TRAINER_SOURCE, get_decisions, replace_text
from helpers.sources import CURVE_SOURCE


def test_step_budget_ends_run(project):
    assert len(project.run_experiment(CURVE_SOURCE, training={"max_total_steps": 108}).trials) == 4


def test_target_ends_run(project):
    objective = {"goal": "minimize", "target": 1e-4}
    *earlier_values, last_value = get_values(
        project.run_experiment(QUADRATIC_SOURCE, objective=objective, training={"max_trials": 999})
    )
    assert all(value > 1e-4 for value in earlier_values)
    assert last_value <= 1e-4


@pytest.mark.extended
def test_target_cancels_running_trials(project):
    source = "import time\ndef objective(params):\n    time.sleep(600 * params['x'])\n    return params['x']"
    result = project.run_experiment(
        source,
        engine="grid",
        objective={"goal": "minimize", "target": 0},
        search_space={"x": {"values": [0, 1]}},
        training={"max_trials": 2},
        resources={"workers": 2},
    )
    assert get_statuses(result) == ["completed", "unfinished"]
    assert "target" in result.reason


@pytest.mark.slow
def test_time_budget_interrupts_trial_and_persists(project):
    source = """
        import os, time
        def objective(params):
            time.sleep(600 if os.environ["HPO_TRIAL_DIR"].endswith("/2") else 0)
            return params["x"]
    """
    result = project.run_experiment(source, training={"max_time": "3s"})
    assert get_statuses(result) == ["completed", "completed", "unfinished"]
    project.run_cli("run", "run")
    assert get_decisions(project.load_result()) == get_decisions(result)


def test_exhausted_space_ends_run(project):
    space = {
        "x": {"values": [0.1, 0.2]},
        "kind": {"values": ["a", "b"]},
        "n": {"values": [1, 2], "when": {"kind": "a"}},
    }
    result = project.run_experiment(
        QUADRATIC_SOURCE, engine="grid", search_space=space, training={}, resources={"workers": 2}
    )
    assert len(result.trials) == 6
    assert len({repr(trial.params) for trial in result.trials}) == 6
    assert "all 6 points of the space have been tried" in project.last_process.stdout


@pytest.mark.slow
def test_reproducible_search_is_independent_of_timing(project, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    # The delay depends on the trial's path, so it differs between the two run directories.
    delay = "        time.sleep(hash(os.environ['HPO_TRIAL_DIR']) % 256 / 1e5)\n"
    source = "import os, time" + replace_text(CURVE_SOURCE, "        yield", delay + "        yield")
    sections = {
        "engine": "tpe",
        "reproducible": True,
        "early_stopping": "asha",
        "training": {"max_trials": 30},
        "resources": {"workers": 3},
    }
    first = project.run_experiment(source, run_directory="first", **sections)
    second = project.run_experiment(source, run_directory="second", **sections)
    assert get_decisions(first) == get_decisions(second)


def test_retry_reuses_params_in_clean_directory(project):
    source = """
        import os, pathlib
        def objective(params):
            attempt_marker = pathlib.Path(os.environ["HPO_SEED"] + repr(params))
            pathlib.Path(os.environ["HPO_TRIAL_DIR"], "output").mkdir()
            if not attempt_marker.exists():
                attempt_marker.touch()
                raise OSError("flaky")
            return params["x"]
    """
    result = project.run_experiment(source, trial=SEARCH_MANIFEST["trial"] | {"retries": 1})
    assert set(get_statuses(result)) == {"completed"}


@pytest.mark.extended
def test_initial_failures_abort_without_spending_budget(project):
    training = {"max_trials": 20}
    failed = project.run_experiment(replace_text(QUADRATIC_SOURCE, "params[", "parms["), exit_code=1, training=training)
    assert len(failed.trials) == 8
    assert failed.status == "failed"
    error = project.last_process.stderr
    assert 'train.py", line 2, in objective' in error
    assert "NameError" in error
    assert "hpo run run" in error
    assert "NameError" in Path(failed.trials[0].dir, "output.log").read_text()

    fixed = project.run_experiment(QUADRATIC_SOURCE, training=training)
    assert "train.py has changed" in project.last_process.stderr
    uninterrupted = project.run_experiment(QUADRATIC_SOURCE, run_directory="uninterrupted", training=training)
    assert get_decisions(fixed) == get_decisions(uninterrupted)


@pytest.mark.parametrize(
    ("source", "trial_options", "message"),
    [
        ("def objective(:", {}, "SyntaxError"),
        ("def objectve(params): pass", {}, "train.py has no `objective`; it defines objectve"),
        ("", {"function": None, "command": "no-such-program {args}"}, "cannot start no-such-program"),
    ],
)
def test_setup_failures_abort_early(project, source, trial_options, message):
    result = project.run_experiment(source, exit_code=1, trial=SEARCH_MANIFEST["trial"] | trial_options)
    assert len(result.trials) == 3
    assert message in project.last_process.stderr


@pytest.mark.extended
def test_consecutive_failures_abort_without_spending_budget(project):
    source = "import os" + replace_text(
        QUADRATIC_SOURCE, "    return", "    assert not os.path.exists('fault')\n    return"
    )
    project.run_experiment(source, training={"max_trials": 12})
    fault_marker = project.write_file("fault", "")
    failed = project.run_experiment(source, exit_code=1, training={"max_trials": 99})
    assert len(failed.trials) == 24
    assert "12 trials in a row failed" in project.last_process.stderr

    fault_marker.unlink()
    assert set(get_statuses(project.run_experiment(source, training={"max_trials": 99}))) == {"completed"}


@pytest.mark.extended
def test_full_disk_in_trial_interrupts_run(project):
    fault = (
        "        if os.path.exists('.full') and len(self.state['lrs']) > 2: open('/dev/full', 'wb', 0).write(b'x')\n"
    )
    save_statement = '        (directory / "state.json").write'
    source = replace_text(TRAINER_SOURCE, save_statement, fault + save_statement)
    fault_marker = project.write_file(".full", "")
    assert "failed" not in get_statuses(project.run_experiment(source, PBT_MANIFEST, exit_code=1))
    assert "No space left on device" in project.last_process.stderr

    fault_marker.unlink()
    continued = project.run_experiment(source, PBT_MANIFEST)
    uninterrupted = project.run_experiment(source, PBT_MANIFEST, run_directory="uninterrupted")
    assert get_decisions(continued) == get_decisions(uninterrupted)
