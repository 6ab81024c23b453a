"""`trial.globals`, and a `trial.config` that the script opens by itself."""

import pytest

from helpers.project import UNIT_RANGE

COMMAND = "python train.py"


def run_script(project, source, trial, name="X", **options):
    return project.run_experiment(
        source, trial=trial, search_space={name: UNIT_RANGE}, training={"max_trials": 2}, **options
    )


@pytest.mark.parametrize("command", [COMMAND, f"env {COMMAND}"], ids=["forked", "cold"])
def test_module_constant_is_replaced(project, command):
    project.write_file("settings.py", "X = 5")
    source = "from settings import X\nprint('loss:', X)"
    result = run_script(project, source, {"command": command, "globals": True}, "settings.X")
    assert [trial.value for trial in result.trials] == [trial.params["settings.X"] for trial in result.trials]


def test_constant_is_replaced_in_spawned_process(project):
    source = """
        import multiprocessing
        X = 5
        def report(): print("loss:", X)
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=report).start()
    """
    result = run_script(project, source, {"command": COMMAND, "globals": True})
    assert result.best.value == result.best.params["X"]
    assert project.run_cli("best", "run", "--format", "command").stdout.startswith("hpo replay")


def test_undefined_constant_stops_run(project):
    run_script(project, "x = 5\nprint('loss:', x)", {"command": COMMAND, "globals": True}, exit_code=1)
    assert "defines no constant X" in project.last_process.stderr


def test_unopened_config_stops_run(project):
    project.write_file("config.toml", "X = 5")
    run_script(project, "print('loss: 1')", {"command": COMMAND, "config": "config.toml"}, exit_code=1)
    assert "no Python code of the trial opened config.toml" in project.last_process.stderr
