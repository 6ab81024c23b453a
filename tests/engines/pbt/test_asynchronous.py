"""PBT without generations, in which a member is ranked as soon as it ends an interval."""

import math
import shutil

import pytest

from helpers.pbt import ASYNCHRONOUS
from helpers.project import PBT_MANIFEST, TRAINER_SOURCE, get_decisions, replace_text, resolve_manifest
from hpo_cli.engines.finalists import select_best_trial
from hpo_cli.testing.simulation import simulate

ASYNCHRONOUS_MANIFEST = PBT_MANIFEST | {"selection_strategy": ASYNCHRONOUS}
# The loss is minus the sum of the learning rates so far, so it improves with every interval.
CUMULATIVE_TRAINER_SOURCE = replace_text(
    TRAINER_SOURCE, 'self.state["w"] ** 2, "intervals"', '-sum(self.state["lrs"]), "intervals"'
)


def build_manifest(**sections):
    return resolve_manifest(ASYNCHRONOUS_MANIFEST | sections)


def test_asynchronous_selection_raises_worker_utilization():
    def measure_utilization(strategy):
        history = simulate(
            build_manifest(selection_strategy=strategy, training={"pop_size": 8, "max_steps": 60, "evo_steps": 1}),
            lambda trial: trial.params["lr"] / 100 - trial.end_step,
            workers=8,
            duration=lambda trial: 1 + trial.member % 4,
        ).history
        for trial in history.trials[8:]:
            assert trial.start_step == history.get_parent(trial).end_step
            assert trial.end_step <= 60
        assert history.get_top_trials(1)[0].end_step == 60
        return sum(trial.seconds for trial in history.trials) / (8 * history.time)

    assert measure_utilization("truncation") < 0.65
    assert measure_utilization(ASYNCHRONOUS) > 0.9


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_queued_member_is_ranked_before_later_results(project, seed):
    space = {"lr": {"min": 0.5, "max": 1.0, "mutable": False}}
    result = project.run_experiment(CUMULATIVE_TRAINER_SOURCE, ASYNCHRONOUS_MANIFEST, search_space=space, seed=seed)
    assert result.best.params["lr"] == max(trial.params["lr"] for trial in result.trials)


def test_population_respects_total_steps():
    for seed in range(10):
        manifest = build_manifest(seed=seed, training={"pop_size": 8, "max_total_steps": 400, "evo_steps": 10})
        run = simulate(manifest, lambda trial: trial.params["lr"], workers=8, duration=lambda trial: 1 + trial.member)
        assert run.history.spent_steps <= 400


@pytest.mark.slow
def test_extended_run_ranks_members_at_equal_steps(project):
    training = {"pop_size": 8, "max_steps": 2, "evo_steps": 1}
    original_result = project.run_experiment(CUMULATIVE_TRAINER_SOURCE, ASYNCHRONOUS_MANIFEST, training=training)
    original_count = len(original_result.trials)
    project.run_cli("run", "run", "--set", "training.max_steps=12")
    new_trials = project.load_result().trials[original_count:]
    assert all(trial.parent < original_count for trial in new_trials[:8])
    assert len(new_trials) >= 72


@pytest.mark.parametrize("seed", range(20))
def test_rebuilt_engine_is_deterministic(seed):
    manifest = build_manifest(seed=seed, training={"pop_size": 8, "max_steps": 8, "evo_steps": 1})

    def compute_loss(trial):
        return math.nan if trial.seed % 10 == 0 else trial.seed % 97 - trial.end_step

    def collect_decisions(rebuild):
        trials = simulate(manifest, compute_loss, rebuild=rebuild).history.trials
        return [(trial.member, trial.parent_id, trial.params) for trial in trials]

    assert collect_decisions(rebuild=True) == collect_decisions(rebuild=False)


@pytest.mark.slow
def test_single_worker_resumes_from_any_journal_prefix(project):
    backup_statement = "        shutil.copytree(directory, f'backups/{directory.parent.name}', dirs_exist_ok=True)\n"
    source = "import shutil" + replace_text(TRAINER_SOURCE, "\n    def load", f"{backup_statement}\n    def load")
    training = PBT_MANIFEST["training"] | {"pop_size": 6}
    uninterrupted = project.run_experiment(source, ASYNCHRONOUS_MANIFEST, training=training)
    lines = (project.path / "run/journal.jsonl").read_bytes().splitlines(keepends=True)
    for line_count in (40, 41, 42, 43, 80, len(lines) - 12):
        directory = shutil.copytree(project.path / "run", project.path / f"truncated{line_count}")
        (directory / "journal.jsonl").write_bytes(b"".join(lines[:line_count]))
        for trial in uninterrupted.trials:  # Restore the checkpoints that the uninterrupted run deleted.
            checkpoint_directory = directory / f"trials/{trial.trial}/checkpoint"
            shutil.copytree(project.path / f"backups/{trial.trial}", checkpoint_directory, dirs_exist_ok=True)
        project.run_cli("run", directory.name)
        assert get_decisions(project.load_result(directory.name)) == get_decisions(uninterrupted)


def test_slow_member_at_target_ends_run():
    manifest = build_manifest(
        training={"pop_size": 4, "max_steps": 100, "evo_steps": 1},
        objective=PBT_MANIFEST["objective"] | {"target": -1.0},
    )
    history = simulate(
        manifest,
        lambda trial: -2.0 if trial.member == 3 and trial.end_step >= 2 else trial.member / 10,
        workers=4,
        duration=lambda trial: 4 if trial.member == 3 else 1,
    ).history
    assert select_best_trial(manifest, history).value == -2
    assert history.incumbent.end_step < 12


def test_better_slow_member_wins_at_timeout():
    manifest = build_manifest(
        search_space={"pause": {"values": [1, 2, 50], "mutable": False}},
        training={"pop_size": 3, "max_time": 200, "evo_steps": 1},
    )
    history = simulate(
        manifest, lambda trial: -trial.params["pause"], workers=3, duration=lambda trial: trial.params["pause"]
    ).history
    assert select_best_trial(manifest, history).value == -50
    assert history.incumbent.value > -50
