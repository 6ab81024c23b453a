"""Runs probes: short trials outside any run, each in its own temporary directory."""

import itertools
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from hpo_cli.backends.base import Backend
from hpo_cli.core.formatting import format_params
from hpo_cli.core.parameter import Params
from hpo_cli.core.secrets import mask_secrets
from hpo_cli.core.seeds import derive_trial_seed
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.engines.factory import get_first_trial_steps
from hpo_cli.manifest.schema import Manifest
from hpo_cli.running.jobs import run_single_job
from hpo_cli.worker.job import CHECKPOINT_NAME, Job, JobSpec


@dataclass(frozen=True)
class Finding:
    """The result of one dry-run check."""

    level: Literal["ok", "note", "warning", "error"]
    message: str


class ProbeFailedError(Exception):
    """A probe failed, and the remaining checks depend on its result."""


class ProbeRunner:
    """Runs probes one at a time on `backend`, in numbered subdirectories of `scratch_directory`."""

    def __init__(self, manifest: Manifest, spec: JobSpec, backend: Backend, scratch_directory: Path) -> None:
        self.manifest = manifest
        self.spec = spec
        self.steps_per_trial = get_first_trial_steps(manifest)
        self.controls_steps = spec.saves_checkpoints
        """Whether the trial is told how many steps to train. Otherwise only pruning can shorten a probe."""
        self.matched_lines: dict[str, str | None] = {}
        """The output line that each probe's value was parsed from, keyed by the probe's directory."""
        self._timed_out_directories: set[str] = set()
        self._backend = backend
        self._scratch_directory = scratch_directory
        self._probe_indices = itertools.count()

    def run_probe(
        self,
        params: Params,
        steps: int | None,
        *,
        seed_index: int = 0,
        seed: int | None = None,
        save: bool = True,
        report_steps: int | None = None,
        timeout: float | None = None,
        **job_fields: Any,
    ) -> tuple[Job, Trial]:
        """Train `params` for `steps` steps, and return the job and its result.

        Args:
            seed_index: Selects one of the trial seeds that derive from the manifest's seed.
            seed: An explicit trial seed, which takes precedence over `seed_index`.
            save: Whether to request a checkpoint. A resumable command is always given a `save_dir`.
            report_steps: The number of steps between a trainer's reports.
            timeout: Overrides the timeout in `spec`, in seconds.
            job_fields: Other fields of the `Job`.
        """
        spec = replace(self.spec, report_steps=report_steps, timeout=timeout or self.spec.timeout)
        directory = f"{self._scratch_directory}/{next(self._probe_indices)}"
        if seed is None:
            seed = derive_trial_seed(self.manifest.seed, seed_index)
        should_save = spec.saves_checkpoints and (save or spec.kind == "command")
        save_dir = f"{directory}/{CHECKPOINT_NAME}" if should_save else None
        job = Job(0, spec, params, seed, directory, steps, save_dir=save_dir, **job_fields)

        secrets = self.manifest.secrets
        trial, outcome = run_single_job(self._backend, job, secrets)
        if outcome.has_timed_out:
            self._timed_out_directories.add(directory)
        self.matched_lines[directory] = outcome.matched_line and mask_secrets(outcome.matched_line, secrets)
        return job, trial

    def run_required_probe(
        self, params: Params, steps: int, keep_files: bool = False, **options: Any
    ) -> tuple[Job, Trial]:
        """Call `run_probe` with `options`, and raise ProbeFailedError if the probe fails.

        With `keep_files`, the probe saves a checkpoint. Otherwise its directory is deleted.
        """
        job, trial = self.run_probe(params, steps, save=keep_files, **options)
        if not keep_files:
            shutil.rmtree(job.directory, ignore_errors=True)
        if trial.state is TrialState.FAILED:
            raise ProbeFailedError(self.describe_failure(job, trial))
        return job, trial

    def measure_value(self, params: Params, steps: int, **options: Any) -> float:
        """Return the objective value from `run_required_probe`."""
        _, trial = self.run_required_probe(params, steps, **options)
        return trial.value

    def has_timed_out(self, job: Job) -> bool:
        return job.directory in self._timed_out_directories

    def describe_failure(self, job: Job, trial: Trial) -> str:
        """Format the parameters of `job`, and the error and traceback of its failed `trial`."""
        reason = trial.error or ""
        if self.has_timed_out(job):
            metric = self.spec.objective.metric or "result"
            reason = f"no {metric} within {job.spec.timeout:g} s; if that is normal, raise --patience"
            if self.spec.kind == "command":
                reason += ", and if it is printed below, add trial.patterns"
        stage = " after load" if job.load_dir else ""
        summary = f"with {format_params(job.params, 200)}{stage}: {reason}"
        return f"{summary}\n{trial.detail}" if trial.detail else summary


def has_diverged(trial: Trial) -> bool:
    """Return whether `trial` ran to its end with a non-finite value, which a poor configuration can cause."""
    return trial.state is TrialState.FAILED and trial.phase is None
