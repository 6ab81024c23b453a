"""Retrains one of a run's trials from scratch."""

import shutil
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from hpo_cli.core.seeds import derive_trial_seed
from hpo_cli.core.trial import Trial, TrialState, TrialSuggestion
from hpo_cli.running.jobs import build_spec, get_repeat_index, open_single_worker, prepare_data, run_single_job
from hpo_cli.running.sources import find_base
from hpo_cli.store.run_dir import Run
from hpo_cli.tracking.findings import describe_findings
from hpo_cli.tracking.registry import open_workspace
from hpo_cli.worker.job import CHECKPOINT_NAME, Job, JobSpec


def get_replay_suggestions(run: Run, trial: Trial, seed: int | None) -> list[TrialSuggestion]:
    """Return the repeats of `trial`, or the PBT intervals of its lineage.

    With `seed`, return only the lineage. Its first interval uses `seed`, and later ones use seeds derived from it.
    """
    if seed is None:
        return list(trial.get_repeats() if trial.previous_repeat else run.history.get_lineage(trial))
    return [
        ancestor.copy_suggestion(seed=derive_trial_seed(seed, index) if index else seed)
        for index, ancestor in enumerate(run.history.get_lineage(trial))
    ]


def replay_trial(
    run: Run, suggestions: list[TrialSuggestion], output_directory: Path, notify: Callable[[str], None]
) -> Generator[tuple[Job, Trial]]:
    """Yield the result of each of `suggestions`, and then of the trainer's test. Stop at the first failure.

    `notify` receives a message for each kind of thing that file tracking did.
    """
    base_directory = find_base(run)
    prepare_data(run.manifest, base_directory)
    workspace = None
    try:
        with open_workspace(str(run.directory.path), str(base_directory)) as workspace:
            spec = build_spec(run.manifest, base_directory, str(run.directory.path), workspace.directory)
            spec = replace(spec, checks_untracked_writes=False)
            yield from _run_suggestions(run, suggestions, spec, output_directory)
    finally:
        for message in describe_findings(workspace).values() if workspace else ():
            notify(message)


def _run_suggestions(
    run: Run, suggestions: list[TrialSuggestion], spec: JobSpec, output_directory: Path
) -> Iterator[tuple[Job, Trial]]:
    """Run `suggestions` in order, each interval from the previous checkpoint. Only the last checkpoint is kept."""
    checkpoint = None
    secrets = run.manifest.secrets
    # Floating-point reductions depend on the thread count, so reproducing the score requires the run's.
    with closing(open_single_worker(run.manifest, run.history.launches[-1].threads)) as backend:
        for index, suggestion in enumerate(suggestions):
            if suggestion.parent_id is None and checkpoint:  # Each repeat starts from scratch.
                shutil.rmtree(checkpoint, ignore_errors=True)
                checkpoint = None
            directory = f"{output_directory}/{index}"
            job = Job(
                index,
                spec,
                suggestion.params,
                suggestion.seed,
                directory,
                steps=suggestion.max_steps,
                start_step=suggestion.start_step,
                load_dir=checkpoint,
                save_dir=f"{directory}/{CHECKPOINT_NAME}" if spec.saves_checkpoints else None,
                number=suggestion.number,
                repeat=get_repeat_index(suggestion, run.history),
            )
            trial, _ = run_single_job(backend, job, secrets, run.history.monitor)
            yield job, trial
            if trial.state is not TrialState.COMPLETED:
                return
            if checkpoint:
                shutil.rmtree(checkpoint, ignore_errors=True)
            checkpoint = job.save_dir if trial.has_checkpoint else None
        if checkpoint and spec.kind == "trainer":
            job = replace(job, directory=f"{output_directory}/test", load_dir=checkpoint, save_dir=None, is_test=True)
            trial, _ = run_single_job(backend, job, secrets)
            yield job, trial
