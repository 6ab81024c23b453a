"""`hpo replay` reproduces a trial, with or without overrides."""

from contextlib import nullcontext
from pathlib import Path

import pytest

from helpers.grid_command import GRID_COMMAND_MANIFEST, GRID_COMMAND_SOURCE
from helpers.project import PBT_MANIFEST, QUADRATIC_SOURCE, SEARCH_MANIFEST, TRAINER_SOURCE
from hpo_cli.core.errors import UsageError
from hpo_cli.manifest.loading import load_manifest_data
from hpo_cli.running.replay_overrides import resolve_overrides

TRAINER_SEARCH_MANIFEST = PBT_MANIFEST | {
    "engine": "random",
    "selection_strategy": None,
    "training": {"max_trials": 3, "max_steps": 9},
}


@pytest.mark.parametrize("base", [PBT_MANIFEST, TRAINER_SEARCH_MANIFEST], ids=["pbt", "search"])
@pytest.mark.extended
def test_replay_reproduces_value_and_checkpoint(project, base):
    best = project.run_experiment(TRAINER_SOURCE, base).best
    assert f"Replayed loss: {best.value!r}, the same as" in project.run_cli("replay", "run").stdout
    (state_path,) = project.path.glob("run/replays/replay-1/*/checkpoint/state.json")
    assert state_path.read_text() == Path(best.checkpoint, "state.json").read_text()
    assert "against the recorded" in project.run_cli("replay", "run", "--seed", "5").stdout
    assert "may confirm nothing" not in project.last_process.stderr


def test_seed_that_changes_nothing_is_not_presented_as_a_confirmation(project):
    project.run_experiment(QUADRATIC_SOURCE, SEARCH_MANIFEST)
    assert "may confirm nothing" in project.run_cli("replay", "run", "--seed", "5").stderr


@pytest.mark.slow
def test_replay_accepts_trial_and_overrides(project):
    project.run_experiment(GRID_COMMAND_SOURCE, GRID_COMMAND_MANIFEST)
    assert "0.5, the same as the recorded" in project.run_cli("replay", "run", "--trial", 0).stdout
    options = [f"--set={override}" for override in ("epochs=5", "x=20", "shift=1", "trial.timeout=60")]
    assert "Replayed loss: 1.01, against" in project.run_cli("replay", "run", *options).stdout
    for override, message in {"tags=a": "did you mean `tag`", "x=many": "a number", "engine=tpe": "no part"}.items():
        assert message in project.run_cli("replay", "run", "--set", override, exit_code=2).stderr


def test_seed_is_a_constant_unless_the_command_is_given_the_placeholder(project):
    project.write_file("train.py", "")
    for command, is_accepted in (("python train.py {args}", True), ("python train.py {args} -s {seed}", False)):
        manifest = load_manifest_data(SEARCH_MANIFEST | {"trial": {"command": command}}, project.path).manifest
        with nullcontext() if is_accepted else pytest.raises(UsageError, match="use --seed"):
            assert resolve_overrides(manifest, project.path, {"seed": 1}).manifest.trial.args == {"seed": 1}
