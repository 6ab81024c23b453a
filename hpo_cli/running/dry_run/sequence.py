"""Runs the dry-run checks in order. The first is that the trial accepts its parameters and reports the objective."""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpo_cli.backends.registry import BACKENDS
from hpo_cli.core.formatting import format_number
from hpo_cli.core.parameter import Params, to_hashable
from hpo_cli.core.seeds import RandomStream, create_rng
from hpo_cli.core.trial import TrialState
from hpo_cli.engines.pbt.mutation import sample_initial_population
from hpo_cli.manifest.loading import LoadedManifest
from hpo_cli.manifest.schema import Manifest
from hpo_cli.running.dry_run.checkpoint_checks import check_checkpoints
from hpo_cli.running.dry_run.estimates import estimate_checkpoint_overhead, estimate_resources
from hpo_cli.running.dry_run.probe import Finding, ProbeFailedError, ProbeRunner, has_diverged
from hpo_cli.running.jobs import build_spec, open_single_worker, prepare_data
from hpo_cli.running.temporary_workspace import open_temporary_workspace

_CONFIG_POOL_SIZE = 200
_MAX_PROBE_CONFIGS = 6
_TARGET_PROBE_SECONDS = 0.4
_COMMAND_PROBE_STEPS = 10
_LOCAL_RESOURCES = {"backend": "local", "workers": 1, "gpus_per_trial": None, "cpus_per_trial": None}


def run_dry_run(loaded: LoadedManifest, timeout: float, notify: Callable[[str], None]) -> Generator[Finding]:
    """Yield the finding of each check. `timeout` is the number of seconds to wait for any one report.

    `notify` is told which changes to the user's files were undone, even if the dry run is interrupted.
    """
    manifest = loaded.manifest
    prepare_data(manifest, loaded.base_directory)
    if BACKENDS[manifest.resources.backend].is_remote:  # Other nodes cannot access the temporary directory.
        resources = manifest.resources.model_copy(update=_LOCAL_RESOURCES)
        manifest = manifest.model_copy(update={"resources": resources})
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    with open_temporary_workspace(str(loaded.base_directory), notify) as workspace:
        spec = build_spec(manifest, loaded.base_directory, workspace.scratch_directory, workspace.directory)
        spec = replace(spec, timeout=min(timeout, spec.timeout or timeout))
        with closing(open_single_worker(manifest)) as backend:
            try:
                yield from _run_checks(ProbeRunner(manifest, spec, backend, Path(workspace.scratch_directory)))
            except ProbeFailedError as error:
                yield Finding("error", str(error))


def _run_checks(runner: ProbeRunner) -> Iterator[Finding]:
    configs = _select_probe_configs(runner.manifest)
    steps = _choose_probe_steps(runner, configs[0]) if runner.controls_steps else runner.steps_per_trial
    rungs = () if runner.controls_steps else (0,)  # A rung at step 0 prunes the probe at its first report.
    results = [runner.run_probe(params, steps, rungs=rungs) for params in configs]
    successes = [(job, trial) for job, trial in results if trial.state is not TrialState.FAILED]
    if not successes:
        raise ProbeFailedError(runner.describe_failure(*results[0]))
    for job, trial in results:
        if trial.state is TrialState.FAILED:
            yield Finding("warning" if has_diverged(trial) else "error", runner.describe_failure(job, trial))

    first_job, first_trial = successes[0]
    metric = runner.spec.objective.metric or "a value"
    message = f"{metric} appears ({format_number(first_trial.value)}) in {len(successes)} of {len(results)} probes"
    if matched_line := runner.matched_lines[first_job.directory]:
        message += f"\nread from: {matched_line}"
    yield Finding("ok", message)

    successful_trials = [trial for _, trial in successes]
    if len(successful_trials) > 1 and len({trial.value for trial in successful_trials}) == 1:
        yield Finding("warning", "different parameters scored exactly the same; check that they reach the trial")
    if first_trial.has_checkpoint and steps:
        # A sampled value identifies its parameter in an optimizer or a checkpoint, and a default such as 0.1 does not.
        is_sampled_later = runner.spec.kind == "command" and runner.manifest.initial_configs
        yield from check_checkpoints(runner, *successes[-1 if is_sampled_later else 0], steps)
    yield from estimate_resources(runner, first_job, successful_trials)
    if runner.spec.resumable and first_trial.has_checkpoint:
        yield from estimate_checkpoint_overhead(runner, first_job)


def _select_probe_configs(manifest: Manifest) -> list[Params]:
    """Select a few configurations by greedy set cover of the active parameters and the categorical values."""
    categorical_names = {parameter.name for parameter in manifest.space.parameters if parameter.kind == "category"}
    pool = sample_initial_population(manifest, _CONFIG_POOL_SIZE, create_rng(manifest.seed, RandomStream.ANALYSIS))

    def get_features(params: Params) -> set[Any]:
        return {(name, to_hashable(value) if name in categorical_names else None) for name, value in params.items()}

    selected = [pool[0]]
    covered = get_features(pool[0])
    while len(selected) < _MAX_PROBE_CONFIGS:
        config = max(pool, key=lambda params: (len(get_features(params) - covered), params not in selected))
        if config in selected or (len(selected) > 1 and get_features(config) <= covered):
            break
        selected.append(config)
        covered |= get_features(config)
    return selected


def _choose_probe_steps(runner: ProbeRunner, params: Params) -> int:
    """Return a step count that keeps a probe short, measured by training `params`."""
    max_steps = runner.steps_per_trial
    assert max_steps
    if runner.spec.kind == "command":
        steps = min(_COMMAND_PROBE_STEPS, max_steps)
        _, trial = runner.run_probe(params, steps)
        # A script that evaluates periodically may report nothing in so few steps.
        return max_steps if trial.state is TrialState.FAILED else steps
    job, warmup_trial = runner.run_probe(params, 1, save=False)  # The first step includes loading the data.
    if warmup_trial.state is TrialState.FAILED and not has_diverged(warmup_trial):
        raise ProbeFailedError(runner.describe_failure(job, warmup_trial))
    _, timed_trial = runner.run_probe(params, 1, save=False)
    return max(1, min(max_steps, int(_TARGET_PROBE_SECONDS / max(timed_trial.seconds, 1e-6))))
