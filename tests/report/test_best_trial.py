"""`hpo best`: its output formats and its cache."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from helpers.grid_command import GRID_COMMAND_MANIFEST, GRID_COMMAND_SOURCE
from helpers.project import PBT_MANIFEST, QUADRATIC_SOURCE, TRAINER_SOURCE


def query_best(project, *options, run_directory="run"):
    return project.run_cli("best", run_directory, *options).stdout.removesuffix("\n")


@pytest.mark.slow
def test_best_prints_each_format(project):
    best = project.run_experiment(GRID_COMMAND_SOURCE, GRID_COMMAND_MANIFEST).best
    assert json.loads(query_best(project)) == best.params
    assert yaml.safe_load(query_best(project, "--format", "yaml")) == best.params
    assert float(query_best(project, "--format", "value")) == best.value
    assert query_best(project, "--format", "args") == "--x=3 '--tag=it'\"'\"'s $HOME' --half=1.5"
    assert json.loads(query_best(project, "--trial", 0))["x"] == 1
    assert "has no trial 3" in project.run_cli("best", "run", "--trial", 3, exit_code=2).stderr


@pytest.mark.slow
def test_command_format_preserves_trial_files(project):
    best = project.run_experiment(GRID_COMMAND_SOURCE, GRID_COMMAND_MANIFEST).best
    model_path = project.path / best.dir / "model"
    original_mtime = model_path.stat().st_mtime_ns
    command = query_best(project, "--format", "command")
    assert f"loss={best.value}" in subprocess.check_output(command, shell=True, cwd=project.path, text=True)
    assert model_path.stat().st_mtime_ns == original_mtime
    assert (project.path / f"run/replays/trial-{best.trial}/model").read_text() == model_path.read_text()


@pytest.mark.parametrize(("args", "expected_program"), [({}, "python"), ({"out": "{trial_dir}"}, "hpo")])
@pytest.mark.slow
def test_params_file_command_avoids_trial_directory(project, args, expected_program):
    source = "import json, sys; print('loss:', json.load(open(sys.argv[1]))['x'])"
    trial = {"command": "python train.py {params_file}", "args": args}
    best = project.run_experiment(source, trial=trial, training={"max_trials": 1}).best
    command = query_best(project, "--format", "command")
    assert command.split()[0] == expected_program
    assert repr(best.value) in subprocess.check_output(command, shell=True, text=True, cwd=project.path)


@pytest.mark.slow
def test_cache_is_used_only_while_valid(project):
    result = project.run_experiment(QUADRATIC_SOURCE)
    directory = project.path / "run"
    original_cache = (directory / "best.json").read_text()
    script = "import atexit, sys; atexit.register(lambda: print('numpy' in sys.modules)); import hpo_cli.__main__"
    output = subprocess.check_output([sys.executable, "-c", script, "best", directory], text=True)
    params_line, numpy_imported_line = output.splitlines()
    assert params_line == json.dumps(result.best.params)
    assert numpy_imported_line == "False"

    copied_directory = shutil.copytree(directory, project.path / "copy")
    assert str(copied_directory) in query_best(project, "--format", "command", run_directory="copy")

    project.run_cli("add", "run", "x=0.3")
    project.run_cli("run", "run")
    for invalid_cache in (original_cache, "{"):
        (directory / "best.json").write_text(invalid_cache)
        assert query_best(project) == '{"x": 0.3}'


@pytest.mark.slow
def test_pbt_schedule_is_printed_and_extendable(project):
    best = project.run_experiment(TRAINER_SOURCE, PBT_MANIFEST).best
    changes = json.loads(query_best(project))
    for interval in best.schedule:
        active_change = [change for change in changes if change["step"] <= interval["step"]][-1]
        assert active_change["params"] == interval["params"]
    replay_output = project.run_cli("replay", "run", "--set", "training.max_steps=50").stderr
    replayed_steps = re.findall(r"step (\d+):", replay_output)
    assert replayed_steps[-1] == "50"
    assert len(replayed_steps) == len(best.schedule)
