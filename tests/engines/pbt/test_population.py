"""What synchronous and asynchronous PBT share: checkpoints, failures, constraints and the initial population."""

import json
import math
import statistics
from pathlib import Path

import pytest

from helpers.pbt import ASYNCHRONOUS, SELECTION_STRATEGIES, build_pbt_manifest
from helpers.project import PBT_MANIFEST, TRAINER_SOURCE, UNIT_RANGE, replace_text
from hpo_cli.engines.finalists import select_best_trial
from hpo_cli.manifest.diagnostics import ManifestError
from hpo_cli.testing.simulation import simulate


@pytest.mark.slow
def test_best_checkpoint_matches_reported_schedule(project):
    best = project.run_experiment(
        TRAINER_SOURCE, PBT_MANIFEST, selection_strategy="tournament", resources={"workers": 2}
    ).best
    state = json.loads(Path(best.checkpoint, "state.json").read_text())
    assert state["lrs"] == [entry["params"]["lr"] for entry in best.schedule]
    assert len(set(state["lrs"])) > 1
    assert [entry["step"] for entry in best.schedule] == [0, 4, 8, 12, 16]
    assert best.value == state["w"] ** 2
    assert best.test["held_out"] == best.value
    project.run_cli("run", "run")
    assert (project.path / "tested").read_text() == "once"


@pytest.mark.slow
def test_mutation_reaches_loaded_optimizer(project):
    source = """
        import torch

        class Trainer:
            def __init__(self, params):
                self.weight = torch.nn.Parameter(torch.ones(1))
                self.optimizer = torch.optim.SGD([self.weight], lr=params["lr"])
            def train(self, params, steps):
                self.optimizer.param_groups[0]["lr"] = params["lr"]
                previous_weight = self.weight.item()
                self.weight.sum().backward()
                self.optimizer.step()
                return {"loss": self.weight.item(), "update": previous_weight - self.weight.item()}
            def save(self, directory):
                torch.save([self.weight.data, self.optimizer.state_dict()], directory / "state.pt")
            def load(self, directory):
                self.weight.data, optimizer_state = torch.load(directory / "state.pt")
                self.optimizer.load_state_dict(optimizer_state)
    """
    trials = project.run_experiment(source, PBT_MANIFEST).trials
    clones = [trial for trial in trials if trial.origin == "clone" and trial.params != trials[trial.parent].params]
    assert clones
    for clone in clones:  # The gradient is 1, so each update equals the optimizer's learning rate.
        assert trials[clone.parent].value - clone.value == pytest.approx(clone.params["lr"], abs=1e-5)


@pytest.mark.parametrize("strategy", ["truncation", ASYNCHRONOUS])
@pytest.mark.parametrize("fault", ["os._exit(3)", "return float('nan')"])
def test_failed_member_does_not_stall_run(project, fault, strategy):
    source = replace_text(
        TRAINER_SOURCE, "        time.sleep", f"        if params['lr'] > 0.15: {fault}\n        time.sleep"
    )
    result = project.run_experiment(source, PBT_MANIFEST, selection_strategy=strategy)
    failed_numbers = {trial.trial for trial in result.trials if trial.status == "failed"}
    assert failed_numbers
    assert not failed_numbers & {trial.parent for trial in result.trials}
    assert result.trials[result.best.trial].generation == 4


@pytest.mark.slow
def test_clone_load_failure_suggests_immutable_parameter(project):
    source = """
        class Trainer:
            def __init__(self, params): self.width = str(params["width"])
            def train(self, params, steps): return abs(params["width"] - 50)
            def save(self, directory): (directory / "width").write_text(self.width)
            def load(self, directory): assert (directory / "width").read_text() == self.width, "size mismatch"
    """
    width = {"type": "int", "min": 1, "max": 100}
    project.run_experiment(source, PBT_MANIFEST, exit_code=1, search_space={"width": width})
    assert "mutable: false" in project.last_process.stderr
    assert "size mismatch" in project.last_process.stderr
    fixed_space = {"width": width | {"mutable": False}}
    result = project.run_experiment(source, PBT_MANIFEST, run_directory="fixed", search_space=fixed_space)
    assert result.status == "finished"


def test_window_averages_within_one_interval(project):
    source = replace_text(TRAINER_SOURCE, 'self.state["w"] ** 2, "intervals"', 'len(self.state["lrs"]), "intervals"')
    result = project.run_experiment(source, PBT_MANIFEST, objective=PBT_MANIFEST["objective"] | {"window": 2})
    assert [trial.value for trial in result.trials[::4]] == [1.5, 3.5, 5.5, 7.5, 9.5]


@pytest.mark.parametrize("strategy", SELECTION_STRATEGIES)
def test_infeasible_members_rank_last(strategy):
    manifest = build_pbt_manifest({"x": UNIT_RANGE}, selection_strategy=strategy, constraints=["size <= 0.5"])
    run = simulate(manifest, lambda trial: {"loss": -trial.params["x"] - trial.end_step, "size": trial.params["x"]})
    assert 0.45 < select_best_trial(manifest, run.history).params["x"] <= 0.5
    assert statistics.median(trial.params["x"] for trial in run.history.trials[-24:]) < 0.55


def test_infeasible_member_does_not_reach_target():
    objective = {"metric": "loss", "goal": "minimize", "target": -0.6}
    manifest = build_pbt_manifest({"x": UNIT_RANGE}, objective=objective, constraints=["size <= 0.5"])
    history = simulate(manifest, lambda trial: {"loss": -trial.params["x"], "size": trial.params["x"]}).history
    assert history.incumbent.end_step == 1000


def test_population_starts_from_first_trials_then_warm_start(project):
    rows = [f"{lr},{abs(math.log10(lr) + 2)}" for lr in (0.001, 0.01, 0.0101, 0.05, 0.8)]
    project.write_file("search.csv", "\n".join(["lr,loss", *rows]))
    training = {"pop_size": 5, "max_steps": 2}
    result = project.run_experiment(
        TRAINER_SOURCE, PBT_MANIFEST, training=training, first_trials=[{"lr": 0.3}], warm_start="search.csv"
    )
    assert [trial.params["lr"] for trial in result.trials[:3]] == pytest.approx([0.3, 0.01, 0.05])


def test_first_trials_cannot_exceed_population():
    with pytest.raises(ManifestError, match="9 configurations for 8 members"):
        build_pbt_manifest(first_trials=[{"lr": 0.1 * index} for index in range(1, 10)])


def test_total_steps_must_cover_population(project):
    training = {"pop_size": 4, "max_total_steps": 3, "evo_steps": 1}
    project.write_experiment(TRAINER_SOURCE, PBT_MANIFEST, training=training)
    assert "each of the 4 members" in project.run_cli("validate", "hpo.yaml", exit_code=2).stderr
