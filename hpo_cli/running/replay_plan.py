"""A replay as a whole, for `hpo replay` and `hpo_cli.replay`: its checks, its trials, and its result."""

import textwrap
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from hpo_cli.core.errors import HpoError
from hpo_cli.core.noise import update_running_mean
from hpo_cli.core.trial import Trial, TrialState, TrialSuggestion
from hpo_cli.running.launch import ConfirmCallback, load_saved_manifest
from hpo_cli.running.pickled_callable import fingerprint_callable
from hpo_cli.running.replay import get_replay_suggestions, replay_trial
from hpo_cli.running.replay_overrides import resolve_overrides
from hpo_cli.running.sources import list_changed_inputs
from hpo_cli.store.run_dir import Run
from hpo_cli.worker.job import Job


@dataclass(frozen=True)
class Replay:
    """The result of a replay. The fields are public."""

    trial: int
    value: float
    """The first objective's value, as a mean if the trial has repeats."""
    recorded_value: float | None
    """The value that the run recorded, or None if the trial did not complete there."""
    metrics: dict[str, float]
    dir: str
    checkpoint: str | None
    test: dict[str, float] | None
    """The metrics that the trainer's `test()` returned."""


@dataclass(frozen=True)
class ReplayPlan:
    """The `suggestions` that retrain `trial`. `run` has the overridden manifest."""

    run: Run
    trial: Trial
    suggestions: list[TrialSuggestion]
    warnings: list[str]

    def execute(self, notify: Callable[[str], None], on_interval: Callable[[Job, Trial], None] | None = None) -> Replay:
        """Train the suggestions in order. Raises HpoError at the first failure.

        Args:
            notify: Receives a message for each kind of thing that file tracking did.
            on_interval: Receives the job and the result of each PBT interval.
        """
        repeat_values: list[float] = []
        test_metrics = None
        replay_directory = self.run.directory.create_replay_directory()
        with closing(replay_trial(self.run, self.suggestions, replay_directory, notify)) as results:
            for job, outcome in results:
                if outcome.state is not TrialState.COMPLETED:
                    detail = textwrap.indent(outcome.detail or "", "  ")
                    raise HpoError(f"The replay failed: {outcome.error or 'its node was lost'}\n{detail}".rstrip())
                if job.is_test:
                    test_metrics = outcome.metrics
                    continue
                if job.spec.resumable and on_interval:
                    on_interval(job, outcome)
                if job.load_dir:  # A PBT interval supersedes the one that it continues.
                    repeat_values.clear()
                repeat_values.append(outcome.value)
                last_job, last_outcome = job, outcome
        # Average in the same order of operations as the run, so that equal repeats give an identical mean.
        mean = repeat_values[0]
        for count, value in enumerate(repeat_values, start=1):
            mean = update_running_mean(mean, value, count)
        return Replay(
            trial=self.trial.number,
            value=mean,
            recorded_value=self.trial.value if self.trial.state is TrialState.COMPLETED else None,
            metrics=last_outcome.metrics,
            dir=last_job.directory,
            checkpoint=last_job.save_dir if last_outcome.has_checkpoint else None,
            test=test_metrics or None,
        )


def plan_replay(
    run: Run, trial: Trial, seed: int | None, override_values: Mapping[str, Any], confirm: ConfirmCallback | None
) -> ReplayPlan:
    """Check that `trial` of `run` can be replayed, and return the plan.

    Args:
        seed: Replaces the recorded seeds, unless it is None.
        override_values: Parameters, constants or manifest keys to change, by name.
        confirm: Approves an untrusted run; None refuses it.
    """
    base_directory = load_saved_manifest(run, (), confirm).base_directory
    suggestions = get_replay_suggestions(run, trial, seed)
    changed_names = list_changed_inputs(run, trial, base_directory)
    recorded_version = run.history.source_versions[trial.source_version_id]
    for name, digest in fingerprint_callable(run.manifest, run.directory).items():
        if recorded_version.get(name, digest) != digest:
            changed_names.append(name)
    warnings = [f"{name} has changed since trial {trial.number} was trained." for name in changed_names]
    if override_values:
        overrides = resolve_overrides(run.manifest, base_directory, override_values)
        run = replace(run, manifest=overrides.manifest)
        suggestions = overrides.apply_to(suggestions)
        for name in overrides.new_constant_names:
            warnings.append(f"the run's trials were not given {name}; this one gets it as a new constant.")
    return ReplayPlan(run, trial, suggestions, warnings)
