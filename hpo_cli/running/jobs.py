"""Converts trials to the jobs that workers run, and workers' messages back to events."""

import math
import os
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hpo_cli.backends.base import Backend, BackendConfig
from hpo_cli.backends.gpu_requirements import derive_gpu_requirements
from hpo_cli.backends.registry import load_backend_class
from hpo_cli.backends.slots import SlotAllocation
from hpo_cli.core.events import MetricsReported, TrialEnded, TrialsRevalued, TrialStarted, TrialSuggested
from hpo_cli.core.history import History
from hpo_cli.core.noise import update_running_mean
from hpo_cli.core.objectives import Objectives
from hpo_cli.core.secret_detection import find_inherited_secrets
from hpo_cli.core.secrets import mask_secrets
from hpo_cli.core.seeds import derive_trial_seed
from hpo_cli.core.trial import Trial, TrialState, TrialSuggestion
from hpo_cli.engines.factory import get_worker_limits
from hpo_cli.manifest.built_in import load_builtin_plugin
from hpo_cli.manifest.rules.command import find_required_globals
from hpo_cli.manifest.rules.trial import resolve_interpreter
from hpo_cli.manifest.schema import Manifest
from hpo_cli.running.self_stopping import apply_final_model
from hpo_cli.runtime.target_import import PICKLED_REFERENCE
from hpo_cli.store.run_dir import CALLABLE_NAME, Run
from hpo_cli.worker import template
from hpo_cli.worker.job import CHECKPOINT_NAME, Job, JobMessage, JobOutcome, JobSpec

_IMPORT_SEED_KEY = 2**30  # Larger than any trial number, so the import seed differs from every trial's.
_MAX_LISTED_METRICS = 20
_POLL_TIMEOUT_SECONDS = 0.1


def build_spec(manifest: Manifest, base_directory: Path, run_dir: str = "", workspace_directory: str = "") -> JobSpec:
    """Return the options that all jobs of `manifest` share, with paths resolved against `base_directory`."""
    trial_config = manifest.trial
    search_space = manifest.search_space
    args = dict(trial_config.args)
    target: str | list[str]
    if plugin := load_builtin_plugin(trial_config):
        target = plugin.TRAINER
        args = plugin.resolve_trainer_args(args, base_directory)
    elif trial_config.command:
        target = template.split_command(trial_config.command)
    elif trial_config.is_pickled:
        target = f"{PICKLED_REFERENCE}:{run_dir}/{CALLABLE_NAME}"
    else:
        target = trial_config.function or trial_config.trainer or ""
    return JobSpec(
        kind=trial_config.kind,
        target=target,
        base_directory=str(base_directory),
        cwd=str(base_directory / trial_config.cwd),
        import_seed=derive_trial_seed(manifest.seed, _IMPORT_SEED_KEY),
        objective=manifest.objectives.primary,
        secondary_objectives=list(manifest.objectives.secondary_metrics.values()),
        resumable=manifest.is_pbt,
        keeps_trial_directory=trial_config.resumable,
        searched_names=frozenset(search_space),
        args=args,
        flags={name: (config.flag.false, config.flag.true) for name, config in search_space.items() if config.flag},
        multi_argument_names=frozenset(name for name, config in search_space.items() if config.words),
        first_args=template.split_command(trial_config.first_args or ""),
        resume_args=template.split_command(trial_config.resume_args or ""),
        checkpoint_paths=trial_config.checkpoint_paths,
        outputs=trial_config.outputs,
        env=trial_config.env,
        metrics_from=trial_config.metrics_from,
        patterns=trial_config.patterns,
        config_path=trial_config.config and str(base_directory / trial_config.config),
        replaces_globals=trial_config.globals,
        required_globals=find_required_globals(manifest),
        step_metric=manifest.first_objective.step_metric,
        report_steps=manifest.training.report_steps,
        timeout=trial_config.timeout,
        fresh_process=trial_config.fresh_process,
        python=trial_config.python and resolve_interpreter(trial_config.python, base_directory),
        reuses_process=plugin is not None and not trial_config.fresh_process,
        has_inherited_secrets=any(find_inherited_secrets(os.environ)),
        run_dir=run_dir,
        workspace_directory=workspace_directory,
    )


def prepare_data(manifest: Manifest, base_directory: Path) -> None:
    """Prepare the data set of the built-in trainer, if `manifest` uses one."""
    if plugin := load_builtin_plugin(manifest.trial):
        plugin.prepare_data(plugin.resolve_trainer_args(manifest.trial.args, base_directory))


def build_job(spec: JobSpec, trial: Trial, run: Run, rungs: Sequence[int] = ()) -> Job:
    """Return the job for `trial`. It waits for a pruning decision at each step in `rungs`."""
    run_directory = run.directory
    parent = run.history.get_parent(trial)
    trial_directory = run_directory.get_trial_directory(trial)
    if spec.saves_checkpoints and trial.role in ("search", "restore"):
        save_dir = run_directory.get_checkpoint_directory(trial.number)
    elif spec.resumable and spec.kind == "command":  # Its `{save_dir}` placeholder always needs a value.
        save_dir = f"{trial_directory}/{CHECKPOINT_NAME}"
    else:
        save_dir = None
    return Job(
        trial.id,
        spec,
        trial.params,
        trial.seed,
        trial_directory,
        steps=trial.max_steps,
        start_step=trial.start_step,
        load_dir=run_directory.get_checkpoint_directory(parent.number) if parent else None,
        save_dir=save_dir,
        rungs=rungs,
        is_test=trial.role == "test",
        number=trial.number,
        repeat=get_repeat_index(trial, run.history),
    )


def get_repeat_index(trial: TrialSuggestion, history: History) -> int:
    """Return the value of `{repeat}` for `trial`. It is always below `trial.repeats`, since it may select a fold."""
    if trial.role in ("test", "restore"):  # They use the checkpoint of the last repeat.
        return history.trials[trial.number].repeat
    return trial.repeat % history.objectives.repeat_count


def build_report_events(message: JobMessage) -> list[MetricsReported]:
    return [
        MetricsReported(batch.names, batch.rows, batch.reset_mode, trial_id=message.trial_id)
        for batch in message.reports
    ]


def sanitize_cost(reported_cost: float) -> float:
    """Return the amount to charge to the cost budget: `reported_cost`, or 0 if it is negative or not finite."""
    return reported_cost if 0 <= reported_cost < math.inf else 0.0


def build_end_event(
    history: History, outcome: JobOutcome, now: float, secrets: Sequence[str] = (), cost_metric: str | None = None
) -> TrialEnded:
    """Return the result of the attempt that ended with `outcome`. All its reports must already be in `history`.

    An attempt that the worker completed still fails if an objective is not finite, or if it did not report a
    secondary metric or `cost_metric`. `secrets` are masked in the error text.
    """
    objectives = history.objectives
    trial = history.trials_by_id[outcome.trial_id]
    aggregator = history.aggregators[outcome.trial_id]
    metrics = aggregator.metrics | outcome.metrics
    cost = (aggregator.latest_metrics | outcome.metrics).get(cost_metric or "", math.nan)
    values = [objectives.primary.compute_final_value(aggregator.curve)]
    values += [metrics.get(str(objective.metric), math.nan) for objective in objectives.all[1:]]
    needs_all_metrics = outcome.status == "completed" and trial.role in ("search", "confirm")
    needs_cost = cost_metric and outcome.status == "completed" and trial.role == "search"
    missing_metric = next((name for name in objectives.secondary_metrics if name not in metrics), None)

    event = TrialEnded(
        outcome.trial_id, now, TrialState.FAILED, values, metrics, outcome.steps, round(outcome.seconds, 6)
    )
    if outcome.final_model:
        apply_final_model(event, outcome.final_model, history)
    values, event.values = list(event.values), [math.nan]
    if outcome.status == "failed" or outcome.status == "lost":
        event.error = mask_secrets(outcome.error or "its node was lost", secrets)
        event.phase = outcome.phase
        event.detail = outcome.detail and mask_secrets(outcome.detail, secrets)
    elif aggregator.curve and (error := objectives.describe_non_finite_value(values[:1])):
        event.error = error
    elif needs_all_metrics and missing_metric is not None:
        event.error = _describe_missing_metric(missing_metric, metrics, objectives)
        was_ever_reported = any(missing_metric in other.metrics for other in history.trials)
        event.phase = "run" if was_ever_reported else "manifest"
    elif (
        needs_all_metrics and objectives.is_multi_objective and (error := objectives.describe_non_finite_value(values))
    ):
        event.error = error
    elif needs_cost and (math.isnan(cost) or cost < 0):
        event.error = (
            f"the trial reported no cost in {cost_metric}, only {_format_metric_names(metrics)}; "
            "report it, or correct training.cost_metric"
        )
        event.phase = "manifest"
    else:
        event.state = TrialState.COMPLETED if outcome.status == "completed" else TrialState.PRUNED
        event.values = values
        event.has_checkpoint = outcome.has_checkpoint
        event.parameter_evidence = outcome.parameter_evidence
        _average_over_repeats(event, trial, objectives)
    if cost_metric:
        event.cost = sanitize_cost(cost)
    return event


def _average_over_repeats(event: TrialEnded, trial: Trial, objectives: Objectives) -> None:
    """Replace the values and secondary metrics in `event` by their means over the repeats of `trial` so far."""
    previous = trial.previous_repeat
    if not previous:
        return
    repeat_count = trial.repeat + 1
    event.values = [
        update_running_mean(mean, value, repeat_count)
        for mean, value in zip(previous.values, event.values, strict=True)
    ]
    for name in objectives.secondary_metrics.keys() & previous.metrics.keys() & event.metrics.keys():
        event.metrics[name] = update_running_mean(previous.metrics[name], event.metrics[name], repeat_count)


def _describe_missing_metric(name: str, metrics: dict[str, float], objectives: Objectives) -> str:
    constraints = [constraint for constraint in objectives.outcome_constraints if name in constraint.metrics]
    required_by = f"the constraint `{constraints[0].text}`" if constraints else "an objective"
    frequency = f" beside each {objectives.primary.metric}" if objectives.primary.aggregate == "best" else ""
    return (
        f"the trial reported no {name}, which {required_by} needs, only {_format_metric_names(metrics)}; "
        f"report it{frequency}, or correct the name"
    )


def _format_metric_names(metrics: dict[str, float]) -> str:
    return ", ".join(list(metrics)[:_MAX_LISTED_METRICS])


def plan_workers(manifest: Manifest) -> SlotAllocation:
    """Return the workers and per-worker resources that the backend of `manifest` would use."""
    backend_class = load_backend_class(manifest.resources.backend)
    return backend_class.plan_slots(manifest.resources, *get_worker_limits(manifest), derive_gpu_requirements(manifest))


def open_single_worker(manifest: Manifest, thread_count: int | None = None) -> Backend:
    """Open a backend with one worker that is configured like a run's, with `thread_count` threads if given."""
    slots = plan_workers(manifest)
    single_slot = replace(slots, worker_count=1, thread_count=thread_count or slots.thread_count)
    backend_class = load_backend_class(manifest.resources.backend)
    return backend_class(BackendConfig(manifest.resources, single_slot))


def run_single_job(
    backend: Backend, job: Job, secrets: Sequence[str], monitor: str | None = None
) -> tuple[Trial, JobOutcome]:
    """Run `job` without an engine or a journal. It is pruned at its first rung, and resubmitted if it is lost.

    `monitor` is the metric on which the script is known to stop itself.
    """
    history = History(Objectives((job.spec.objective,)))
    history.apply(TrialsRevalued(monitor, []))
    history.apply(TrialSuggested(0, job.params, job.seed, job.steps, job.start_step, trial_id=0))
    while not backend.has_free_slot():
        backend.poll(_POLL_TIMEOUT_SECONDS)
    history.apply(TrialStarted(0, backend.submit(replace(job, trial_id=0)), 0.0))
    while True:
        for message in backend.poll(_POLL_TIMEOUT_SECONDS):
            for event in build_report_events(message):
                history.apply(event)
            if isinstance(message, JobOutcome):
                if message.status == "lost":
                    shutil.rmtree(job.directory, ignore_errors=True)
                    return run_single_job(backend, job, secrets, monitor)
                history.apply(build_end_event(history, message, 0.0, secrets))
                return history.trials[0], message
            if message.awaits_decision:
                backend.send_decision(0, False)
