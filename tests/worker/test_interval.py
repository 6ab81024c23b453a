"""Intervals of a stock torch script: where they end, what the optimizer uses, and the faults that stop a run."""

import json
from contextlib import closing
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from helpers.torch_script import TORCH_SCRIPT_SOURCE
from hpo_cli.core.trial import TrialState
from hpo_cli.manifest.loading import load_manifest_data
from hpo_cli.running.jobs import build_spec, open_single_worker, run_single_job
from hpo_cli.tracking.registry import open_workspace
from hpo_cli.worker.job import CHECKPOINT_NAME, Job

pytestmark = pytest.mark.extended

OLD_PARAMS = {"lr": 0.0312345, "weight-decay": 0.00123456, "momentum": 0.712345}
NEW_PARAMS = {"lr": 0.0845678, "weight-decay": 0.0456789, "momentum": 0.556789}
EPOCH_COUNT = 6
STEPS_PER_EPOCH = 2
DECAYS = ["none", "step", "cosine", "warmup", "one_cycle", "sequential", "plateau", "own", "assigned", "multiplied"]


class IntervalRunner:
    """Runs the script's intervals on one worker, so that torch is imported once."""

    def __init__(self, directory, workspace):
        self.directory = directory
        self._workspace = workspace
        self._indices = count()
        self.warnings = []
        """Those of the latest interval."""
        self.backend = open_single_worker(self._load_manifest("", {}))

    def run_lineage(self, options, intervals, **trial_keys):
        """Train `intervals`, each `(params, steps)`, until one fails. Return the jobs, and the last result."""
        manifest = self._load_manifest(options, trial_keys)
        spec = build_spec(manifest, self.directory, str(self.directory / "run"), self._workspace.directory)
        jobs = []
        for params, steps in intervals:
            directory = f"{spec.run_dir}/{next(self._indices)}"
            resume = {"load_dir": jobs[-1].save_dir, "start_step": sum(job.steps for job in jobs)} if jobs else {}
            jobs.append(Job(0, spec, params, 0, directory, steps, save_dir=f"{directory}/{CHECKPOINT_NAME}", **resume))
            trial, outcome = run_single_job(self.backend, jobs[-1], ())
            self.warnings = outcome.warnings
            if trial.state is not TrialState.COMPLETED:
                break
        return jobs, trial

    def trace_optimizer(self, options, intervals, **trial_keys):
        """Return the hyperparameters of each optimizer step of `intervals`, and the last objective value."""
        jobs, trial = self.run_lineage(options, intervals, **trial_keys)
        assert trial.state is TrialState.COMPLETED, f"{trial.error}\n{trial.detail}"
        lines = [line for job in jobs for line in Path(job.directory, "optimizer.log").read_text().splitlines()]
        return np.array([json.loads(line) for line in lines]), trial.value

    def _load_manifest(self, options, trial_keys):
        trial = {"command": f"python train.py {{args}} --output-dir={{save_dir}} {options}"}
        data = {
            "trial": trial | {"resume_args": "--resume={load_dir}/last.pt"} | trial_keys,
            "objective": {"metric": "val_loss", "goal": "minimize"},
            "search_space": {name: {"min": 0.0, "max": 1.0} for name in OLD_PARAMS},
            "training": {"pop_size": 2, "max_steps": EPOCH_COUNT},
            "resources": {"workers": 1, "cpus_per_trial": 1},
        }
        return load_manifest_data(data, self.directory).manifest


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    (directory / "train.py").write_text(TORCH_SCRIPT_SOURCE)
    (directory / "run").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        with open_workspace(str(directory / "run"), str(directory)) as workspace:
            interval_runner = IntervalRunner(directory, workspace)
            with closing(interval_runner.backend):
                # The first trial of a worker decides whether its fork server can redirect paths.
                interval_runner.run_lineage("", [(OLD_PARAMS, 1)], checkpoint_paths=["unused.pt"])
                yield interval_runner


def list_files(job):
    return sorted(path.name for path in Path(job.save_dir).iterdir())


@pytest.mark.parametrize(
    "options",
    [
        *(f"--decay={decay}" for decay in DECAYS),
        "--decay=warmup --variant=adam",
        "--decay=own --variant=late_scheduler",
        "--variant=sets_rate",
        "--variant=edits_state",
        "--decay=step --variant=scales_rate",
    ],
)
def test_each_step_uses_the_values_of_an_unbroken_run_with_its_parameters(runner, options):
    trace, _ = runner.trace_optimizer(options, [(OLD_PARAMS, 2), (NEW_PARAMS, 2), (OLD_PARAMS, 2)])
    expected_trace, _ = runner.trace_optimizer(options, [(OLD_PARAMS, EPOCH_COUNT)])
    new_trace, _ = runner.trace_optimizer(options, [(NEW_PARAMS, EPOCH_COUNT)])
    mutated_steps = slice(2 * STEPS_PER_EPOCH, 4 * STEPS_PER_EPOCH)
    expected_trace[mutated_steps] = new_trace[mutated_steps]
    np.testing.assert_allclose(trace, expected_trace, rtol=1e-9)


@pytest.mark.parametrize(
    "options", ["--decay=cosine", "--decay=warmup --variant=adam,initial_evaluation", "--variant=progress_bar"]
)
def test_intervals_without_mutation_equal_an_unbroken_run(runner, options):
    _, value = runner.trace_optimizer(options, [(OLD_PARAMS, 1), (OLD_PARAMS, 3), (OLD_PARAMS, 2)])
    assert value == runner.trace_optimizer(options, [(OLD_PARAMS, EPOCH_COUNT)])[1]


def test_script_that_is_told_its_length_is_mutated_too(runner):
    trace, _ = runner.trace_optimizer("--epochs={end_step}", [(OLD_PARAMS, 2), (NEW_PARAMS, 2)])
    assert list(trace[:, 0]) == [OLD_PARAMS["lr"]] * 4 + [NEW_PARAMS["lr"]] * 4


def test_script_that_is_told_its_length_must_save_at_its_end(runner):
    _, trial = runner.run_lineage("--epochs={end_step} --variant=saves_rarely", [(OLD_PARAMS, 3), (NEW_PARAMS, 4)])
    assert "last checkpoint is from before step 7" in trial.error
    assert trial.phase == "manifest"


def test_parameters_that_the_optimizer_holds_are_recorded(runner):
    _, trial = runner.run_lineage("", [(OLD_PARAMS, 1)])
    assert trial.parameter_evidence == dict.fromkeys(OLD_PARAMS, "applied")


def test_parameter_that_scales_the_rate_is_recorded_after_a_mutation(runner):
    _, trial = runner.run_lineage("--variant=derives_rate", [(OLD_PARAMS, 1), (NEW_PARAMS, 1)])
    assert trial.parameter_evidence["lr"] == "applied"


def test_newest_numbered_checkpoint_is_resumed_and_is_the_only_one_copied(runner):
    options = "--variant=numbered --output-dir={checkpoint_dir}"
    intervals = [(OLD_PARAMS, 3), (NEW_PARAMS, 1)]
    jobs, trial = runner.run_lineage(options, intervals, resume_args="--resume={checkpoint_dir}/epoch-*.pt")
    assert trial.state is TrialState.COMPLETED, trial.error
    assert list_files(jobs[1]) == ["epoch-3.pt", "epoch-4.pt"]


def test_fixed_paths_are_redirected_into_the_checkpoint(runner):
    intervals = [(OLD_PARAMS, 2), (NEW_PARAMS, 2)]
    keys = {"checkpoint_paths": ["last.pt", "best.pt"], "resume_args": "--resume=last.pt"}
    jobs, trial = runner.run_lineage("--variant=fixed_path", intervals, **keys)
    assert trial.state is TrialState.COMPLETED, trial.error
    assert list_files(jobs[1]) == ["best.pt", "last.pt"]
    assert not list(runner.directory.glob("*.pt"))


@pytest.mark.parametrize("seeding", ["seeded", "unseeded"])
@pytest.mark.parametrize(
    ("options", "trial_keys", "expected_error"),
    [
        ("--variant=", {"resume_args": "--resume={load_dir}/other.pt"}, "never read its checkpoint"),
        ("--variant=", {"resume_args": "--resume={load_dir}/step-*.pt"}, "nothing in the checkpoint matches step-*.pt"),
        ("--variant=skips_weights", {}, "did not resume from the weights"),
        ("--variant=skips_epoch", {}, "started again from its first epoch"),
        ("--decay=step --variant=skips_optimizer", {}, "learning rate schedule started again"),
        ("--variant=restores_options", {}, "a mutation of lr has no effect after load"),
        ("--variant=restores_rate", {}, "a mutation of lr has no effect after load"),
        ("--variant=saves_rarely", {}, "saved no checkpoint at step 2"),
    ],
)
def test_faulty_resume_stops_the_run(runner, options, trial_keys, expected_error, seeding):
    _, trial = runner.run_lineage(f"{options},{seeding}", [(OLD_PARAMS, 2), (NEW_PARAMS, 2)], **trial_keys)
    assert expected_error in trial.error
    assert trial.phase == "manifest"


@pytest.mark.parametrize("variant", ["", "skips_scheduler"])
def test_scheduler_that_is_not_restored_causes_a_warning(runner, variant):
    runner.run_lineage(f"--decay=step --variant={variant}", [(OLD_PARAMS, 2), (NEW_PARAMS, 2)])
    assert any("does not restore its learning rate scheduler" in text for text in runner.warnings) == bool(variant)


@pytest.mark.parametrize("variant", ["", "progress_bar", "final_evaluation"])
def test_script_that_ends_within_an_interval_fails(runner, variant):
    _, trial = runner.run_lineage(f"--epochs=4 --variant={variant}", [(OLD_PARAMS, 2), (OLD_PARAMS, 3)])
    assert "the script ended at step 4, before the interval's end at 5" in trial.error
