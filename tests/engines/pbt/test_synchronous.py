"""PBT in generations."""

import pytest

from helpers.project import PBT_MANIFEST, TRAINER_SOURCE, get_decisions, replace_text, resolve_manifest
from helpers.simulation import simulate_manifest
from hpo_cli.testing.simulation import simulate

MULTI_FREQUENCY = {"strategy": "multi_frequency", "evolution_frequency_ratios": [1, 2]}


@pytest.mark.parametrize("strategy", ["tournament", "truncation", MULTI_FREQUENCY])
@pytest.mark.extended
def test_decisions_are_independent_of_worker_count(project, strategy):
    base = PBT_MANIFEST | {"selection_strategy": strategy, "training": {"pop_size": 8, "max_steps": 18, "evo_steps": 4}}
    serial = project.run_experiment(TRAINER_SOURCE, base)
    parallel = project.run_experiment(TRAINER_SOURCE, base, run_directory="parallel", resources={"workers": 3})
    assert get_decisions(serial) == get_decisions(parallel)
    assert [trial.steps for trial in serial.trials[::8]] == [4, 4, 4, 4, 2]
    assert serial.best.value == min(trial.value for trial in serial.trials[-8:])


@pytest.mark.slow
def test_failed_generation_is_resumable_after_fix(project):
    failing_source = replace_text(
        TRAINER_SOURCE, "        time.sleep", "        assert len(self.state['lrs']) < 2, 'oops'\n        time.sleep"
    )
    result = project.run_experiment(failing_source, PBT_MANIFEST, exit_code=1)
    assert "every member failed in generation 2" in project.last_process.stderr
    assert "oops" in project.last_process.stderr
    assert result.status == "failed"
    assert result.trials[result.best.trial].generation == 1
    assert result.best.checkpoint

    resumed = project.run_experiment(TRAINER_SOURCE, PBT_MANIFEST)
    uninterrupted = project.run_experiment(TRAINER_SOURCE, PBT_MANIFEST, run_directory="uninterrupted")
    assert get_decisions(resumed) == get_decisions(uninterrupted)


@pytest.mark.slow
def test_extended_run_matches_longer_run(project):
    base = PBT_MANIFEST | {"mutation": "perturb"}  # `auto` depends on the remaining fraction of the run.
    project.run_experiment(TRAINER_SOURCE, base)
    project.run_cli("run", "run", "--set", "training.max_steps=32")
    training = base["training"] | {"max_steps": 32}
    longer = project.run_experiment(TRAINER_SOURCE, base, run_directory="longer", training=training)
    assert get_decisions(project.load_result()) == get_decisions(longer)


def test_budgets_end_run_between_generations():
    def count_generations(**sections):
        return len(simulate_manifest(lambda trial: 1 / trial.end_step, PBT_MANIFEST, **sections).history.trials) / 4

    assert count_generations(objective={"goal": "minimize", "target": 0.1}) == 3
    assert count_generations(training=PBT_MANIFEST["training"] | {"max_total_steps": 33}) == 2


@pytest.mark.slow
def test_population_scales_to_1024_members():
    training = {"pop_size": 1024, "max_steps": 3, "evo_steps": 1}
    manifest = resolve_manifest(PBT_MANIFEST | {"selection_strategy": MULTI_FREQUENCY, "training": training})
    trials = simulate(manifest, lambda trial: trial.params["lr"], workers=256).history.trials
    assert len(trials) == 3072
    assert {trial.origin for trial in trials[2048:]} == {"continued", "clone", "migrant"}
