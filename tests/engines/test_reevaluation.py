"""Reruns of outdated trials, on the simulated backend."""

import pytest

from helpers.project import PBT_MANIFEST, SEARCH_MANIFEST, resolve_manifest
from hpo_cli.core.events import SourcesEdited, SourceVersionAdded
from hpo_cli.core.history import History
from hpo_cli.testing import simulation

pytestmark = pytest.mark.quick

TWO_OBJECTIVES = [{"metric": "loss", "goal": "minimize"}, {"metric": "size", "goal": "minimize"}]


class EditingMonitor(simulation._NullWorkspaceMonitor):
    """Edits the only input at each of `edit_times`. The version of an input is its number of edits."""

    def __init__(self, history, edit_times):
        self._history = history
        self._edit_times = edit_times
        self.version_by_id = {}

    def get_version(self):
        return sum(self._history.time >= edit_time for edit_time in self._edit_times)

    def record_start(self, trial):
        self.version_by_id[trial.id] = self.get_version()

    def record_end(self, trial, inputs):
        digests = {"train.py": str(self.version_by_id[trial.id])}
        versions = self._history.source_versions
        return ([], versions.index(digests)) if digests in versions else ([SourceVersionAdded(digests)], len(versions))

    def poll_changes(self, force=False):
        digests = {"train.py": str(self.get_version())}
        return [SourcesEdited(digests)] if self._history.source_digests not in ({}, digests) else []


@pytest.fixture
def simulate_edits(monkeypatch):
    """Provide a function that simulates a run whose `function` receives each trial and the version that it read."""

    def simulate_run(function, edit_times, base=SEARCH_MANIFEST, workers=1, seconds=lambda version: 1.0, **sections):
        manifest = resolve_manifest(base | {"search_space": {"x": {"min": 0.0, "max": 1.0}}} | sections)
        history = History(manifest.objectives)
        monitor = EditingMonitor(history, edit_times)
        monkeypatch.setattr(simulation, "_NullWorkspaceMonitor", lambda: monitor)
        simulation.simulate(
            manifest,
            lambda trial: function(trial, monitor.version_by_id[trial.id]),
            workers,
            lambda trial: seconds(monitor.version_by_id[trial.id]),
            history=history,
        )
        return history

    return simulate_run


def compute_shifted_loss(trial, version):
    return trial.params["x"] + version


def compute_tradeoff(trial, version):
    return {"loss": trial.params["x"] + version, "size": 1 - trial.params["x"]}


def get_lowest_x(history):
    return min(trial.params["x"] for trial in history.trials if trial.is_finished)


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("edit_times", [[5], [27], [5, 15]])
def test_reruns_end_within_max_time(simulate_edits, edit_times, workers):
    history = simulate_edits(compute_shifted_loss, edit_times, workers=workers, training={"max_time": 30})
    assert history.time <= 30
    assert history.incumbent.value == get_lowest_x(history) + len(edit_times)


def test_edit_at_deadline_costs_one_rerun(simulate_edits):
    history = simulate_edits(compute_shifted_loss, [30], workers=4, training={"max_time": 30})
    assert history.time == 31
    assert history.incumbent.value == get_lowest_x(history) + 1


def test_reruns_that_became_slower_stop_at_max_time(simulate_edits):
    training = {"max_trials": 20, "max_time": 30}
    history = simulate_edits(compute_shifted_loss, [20], seconds=lambda version: 1 + 9 * version, training=training)
    assert history.time == 30
    assert history.incumbent is not None


@pytest.mark.parametrize("edit_times", [[40], [20, 50]])
def test_whole_pareto_front_is_restored(simulate_edits, edit_times):
    history = simulate_edits(compute_tradeoff, edit_times, objective=TWO_OBJECTIVES, training={"max_trials": 40})
    assert len(history.get_pareto_front()) == 40


def test_partly_restored_front_keeps_its_extremes(simulate_edits):
    history = simulate_edits(compute_tradeoff, [25], objective=TWO_OBJECTIVES, training={"max_time": 30})
    values = sorted(trial.params["x"] for trial in history.trials)
    front = history.get_pareto_front()
    assert history.time <= 30
    assert [front[0].params["x"], front[-1].params["x"]] == [values[0], values[-1]]


@pytest.mark.parametrize("repeats", [1, 2])
def test_infeasible_rerun_is_followed_by_another(simulate_edits, repeats):
    def compute_metrics(trial, version):
        return {"loss": trial.params["x"], "size": version * (trial.params["x"] < 0.5)}

    trial_section = SEARCH_MANIFEST["trial"] | {"repeats": repeats}
    sections = {"constraints": ["size < 1"], "trial": trial_section, "training": {"max_trials": 30}}
    history = simulate_edits(compute_metrics, [30 * repeats], **sections)
    assert history.incumbent is not None
    assert sum(map(history.objectives.is_eligible, history.trials)) >= 3


def test_second_edit_reruns_best_of_latest_version(simulate_edits):
    def compute_loss(trial, version):
        return 10 - trial.params["x"] if version else trial.params["x"]

    history = simulate_edits(compute_loss, [20, 60], training={"max_trials": 50})
    results = [trial for trial in history.trials_by_id if trial.value > 5]
    assert history.incumbent.value == min(trial.value for trial in results)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("edit_time", [10, 29, 30, 32, 33])
def test_pbt_under_max_time_has_winner_without_retraining(simulate_edits, edit_time, asynchronous):
    training = {"pop_size": 8, "evo_steps": 1, "max_time": 30}
    sections = {"training": training, "selection_strategy": {"strategy": "truncation", "asynchronous": asynchronous}}
    history = simulate_edits(compute_shifted_loss, [edit_time], PBT_MANIFEST, **sections)
    assert history.time <= 35
    assert history.incumbent is not None
    assert not any(trial.role == "restore" for trial in history.trials_by_id)


def test_pbt_does_not_select_across_edit(simulate_edits):
    history = simulate_edits(
        compute_shifted_loss, [10], PBT_MANIFEST, training={"pop_size": 4, "evo_steps": 1, "max_steps": 6}
    )
    clone_generations = {trial.generation for trial in history.trials if trial.origin == "clone"}
    assert clone_generations == {1, 2, 4, 5}
