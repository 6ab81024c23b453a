"""Runs a draft's trials on a real worker, and compares them with the command as it was typed."""

import itertools
import json
import math
import os
import shutil
import statistics
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from hpo_cli.backends.base import Backend
from hpo_cli.core.aggregation import Objective
from hpo_cli.core.formatting import format_number, format_short_value
from hpo_cli.core.secrets import mask_secrets
from hpo_cli.core.trial import TrialState
from hpo_cli.manifest.diagnostics import ManifestError
from hpo_cli.running.dry_run.probe import has_diverged
from hpo_cli.running.jobs import build_spec, open_single_worker, run_single_job
from hpo_cli.running.temporary_workspace import TemporaryWorkspace
from hpo_cli.scaffolding.draft import ManifestDraft
from hpo_cli.scaffolding.objective_selection import is_quality_metric
from hpo_cli.scaffolding.option_discovery import read_option_values
from hpo_cli.scaffolding.options import ScriptOption, are_values_equal, parse_scalar
from hpo_cli.scaffolding.probe_run import PROBE_VARIABLES, Observation
from hpo_cli.scaffolding.yaml_formatting import escape_braces
from hpo_cli.worker.job import LOG_NAME, Job, JobSpec
from hpo_cli.worker.metrics.discovery import MAX_LOG_BYTES, DiscoveredMetric, discover_metrics
from hpo_cli.worker.metrics.metric_files import is_per_trial
from hpo_cli.worker.script_trace import read_trace

type Reports = dict[str, tuple[float, ...]]

_PROBE_REPORT_COUNT = 2
"""The first report may precede any training."""
_COMPLETE_PROBES_PER_TIMEOUT = 10
"""Probes run to completion if this many fit in the timeout."""
_MIN_STARTUP_SECONDS = 30.0
_CURVE_KEY = ""
"""The key of the objective's learning curve among a probe's reports."""


@dataclass
class ProbeResult:
    error: str | None = None
    """A clause that says how the probe failed, such as "exited with code 1"."""
    detail: str | None = None
    seconds: float = 0.0
    is_complete: bool = False
    expired_timeout: float = math.inf
    """The timeout in seconds, if it ended the probe."""
    has_progressed: bool = False
    """Whether the objective's reports differ from each other, so that the model has trained."""
    reports: Reports = field(default_factory=dict)
    """The values of each loss and score."""
    option_values: dict[tuple[str, str], Any] = field(default_factory=dict)
    unreached_options: list[ScriptOption] = field(default_factory=list)
    """The searched options for which the script's parser holds another value than the one that was passed."""
    metrics: list[DiscoveredMetric] = field(default_factory=list)

    def describe_failure(self) -> str:
        return f"{self.error}\n{textwrap.indent(self.detail or '', '  ')}".rstrip()

    def has_same_reports(self, other: ProbeResult) -> bool:
        """Return whether both probes have reported the same values, as far as both have run."""
        if self.error or not (self.reports and other.reports):
            return False
        if self.is_complete and other.is_complete:
            return self.reports == other.reports
        return all(_share_prefix(values, other.reports.get(name, ())) for name, values in self.reports.items())


class DraftProber:
    """Runs probes in `workspace`, each at most once. `observation` is the try of the typed command."""

    def __init__(self, workspace: TemporaryWorkspace, observation: Observation, timeout_seconds: float) -> None:
        self.compares_reports = True
        """False if the baseline is not meant to repeat the try, which resumed from a checkpoint or had no seed."""
        self._workspace = workspace
        self._observation = observation
        self._timeout_seconds = timeout_seconds
        self._baseline = ProbeResult()
        self._changed_results: list[ProbeResult] = []
        self._results: dict[str, ProbeResult] = {}
        self._probe_indices = itertools.count()
        self._backend: Backend | None = None
        self._exit_stack = ExitStack()

    @property
    def runs_to_completion(self) -> bool:
        """Whether the script is short enough for that. Otherwise a probe is pruned at an early report."""
        durations = self._list_durations()
        max_seconds = max(self._timeout_seconds, _MIN_STARTUP_SECONDS) / _COMPLETE_PROBES_PER_TIMEOUT
        if len(durations) == 1:  # The first trial also pays for imports.
            max_seconds *= _COMPLETE_PROBES_PER_TIMEOUT / 2
        return self._observation.exit_code == 0 and min(durations, default=0) <= max_seconds

    def estimate_trial_seconds(self) -> float | None:
        """Return the typical duration of the probes that ran to completion, or None if none did."""
        return estimate_duration(list(self._results.values()))

    def estimate_report_seconds(self) -> float:
        """Return an upper estimate of the seconds between a forked trial's reports, or infinity if none is known."""
        return estimate_report_interval(list(self._results.values()))

    def is_objective_constant(self) -> bool:
        """Return whether every probe with changed parameters ran to completion with the baseline's learning curve."""
        return bool(self._changed_results) and all(
            result.is_complete and result.reports.get(_CURVE_KEY) == self._baseline.reports.get(_CURVE_KEY)
            for result in self._changed_results
        )

    def _list_durations(self) -> list[float]:
        return [result.seconds for result in self._results.values() if result.is_complete]

    def close(self) -> None:
        self._exit_stack.close()

    def run_baseline(self, draft: ManifestDraft) -> ProbeResult:
        """Probe the defaults of `draft`. A difference from the typed command is an error."""
        # A worker has fewer threads than the try had.
        timeout_seconds = max(_MIN_STARTUP_SECONDS, self._timeout_seconds) + 2 * self._observation.seconds
        if draft.fixed_values and not is_per_trial(draft.objective.metric_source):
            # The file may now be elsewhere, and then no report ends the probe.
            result = self._run_draft(draft, {}, _MIN_STARTUP_SECONDS + self._observation.seconds)
            if not result.reports and (metric_source := _find_moved_source(draft, result)):
                draft.objective = replace(draft.objective, metric_source=metric_source)
        result = self._run_draft(draft, {}, timeout_seconds)
        if result.error or result.unreached_options:
            return result
        if not result.reports:
            return replace(result, error=f"reported no {draft.objective.name} within {timeout_seconds:.0f} s")
        if difference := self._find_difference(draft, result):
            return replace(result, error=f"the baseline differs from the command: {difference}")
        self._baseline = result
        return result

    def run_changes(self, draft: ManifestDraft, changes: Mapping[ScriptOption, Any]) -> ProbeResult:
        """Probe the defaults of `draft` with `changes`. A trial that is still running at the timeout has started."""
        timeout_seconds = min(_MIN_STARTUP_SECONDS + 2 * self._baseline.seconds, self._timeout_seconds)
        result = self._run_draft(draft, changes, max(timeout_seconds, _MIN_STARTUP_SECONDS))
        if not result.error:
            self._changed_results.append(result)
        return result

    def run_typed_command(self, draft: ManifestDraft) -> ProbeResult:
        """Probe the command of `draft` with no parameter passed."""
        invocation = draft.invocation
        spec = JobSpec(
            "command",
            [escape_braces(argument) for argument in invocation.command],
            os.getcwd(),
            os.path.abspath(invocation.cwd),
            0,
            Objective(draft.objective.name, aggregate=draft.objective.aggregate),
            args=dict(invocation.notebook_parameters),
            env={name: escape_braces(text) for name, text in invocation.environment.items()},
            patterns=draft.objective.patterns,
            metrics_from=draft.objective.metric.metric_source,
            replaces_globals=bool(invocation.notebook_parameters),
            run_dir=self._workspace.scratch_directory,
            workspace_directory=self._workspace.directory,
        )
        return (
            self._run_job(spec, {}, 0, _MIN_STARTUP_SECONDS + self._timeout_seconds) if self._backend else ProbeResult()
        )

    def _run_draft(self, draft: ManifestDraft, changes: Mapping[ScriptOption, Any], timeout: float) -> ProbeResult:
        try:
            loaded = draft.load()
        except ManifestError as error:
            return ProbeResult(f"the manifest is invalid: {str(error).splitlines()[-1]}")
        manifest = loaded.manifest
        if not self._backend:
            self._backend = self._exit_stack.enter_context(closing(open_single_worker(manifest)))
        workspace = self._workspace
        spec = build_spec(manifest, loaded.base_directory, workspace.scratch_directory, workspace.directory)
        values = {option: declaration["default"] for option, declaration in draft.search_space.items()} | {**changes}
        values = {option: value for option, value in values.items() if draft.is_active(option, values)}
        params = manifest.normalize_partial_config({option.manifest_key: value for option, value in values.items()})
        result = self._run_job(spec, params, manifest.trial.baseline_seed or 0, timeout)
        unreached_options = [
            option
            for option, value in values.items()
            if not are_values_equal(result.option_values.get(option.record_key, value), parse_scalar(value))
        ]
        return replace(result, unreached_options=unreached_options)

    def _run_job(self, spec: JobSpec, params: dict[str, Any], seed: int, timeout: float) -> ProbeResult:
        assert self._backend
        key = json.dumps([repr(replace(spec, searched_names=frozenset())), params, seed])
        if key in self._results and self._results[key].expired_timeout >= timeout:
            return self._results[key]
        directory = f"{self._workspace.scratch_directory}/{next(self._probe_indices)}"
        spec = replace(spec, env=spec.env | PROBE_VARIABLES, timeout=timeout)
        rungs = () if self.runs_to_completion else (_PROBE_REPORT_COUNT,)
        trial, outcome = run_single_job(self._backend, Job(0, spec, params, seed, directory, rungs=rungs), ())
        log_path = os.path.join(directory, LOG_NAME)
        metrics = discover_metrics(log_path, directory) if os.path.exists(log_path) else []
        curve = tuple(value for _, value in trial.curve)
        has_failed = trial.state is TrialState.FAILED and not (outcome.has_timed_out or has_diverged(trial))
        result = self._results[key] = ProbeResult(
            error=mask_secrets(trial.error or "failed").splitlines()[0] if has_failed else None,
            detail=trial.detail,
            seconds=trial.seconds,
            is_complete=trial.state is TrialState.COMPLETED,
            expired_timeout=timeout if outcome.has_timed_out else math.inf,
            has_progressed=len(set(curve)) > 1,
            reports=_collect_reports(metrics) | {_CURVE_KEY: curve} if curve else {},
            option_values=read_option_values(read_trace(directory)),
            metrics=metrics,
        )
        shutil.rmtree(directory, ignore_errors=True)
        return result

    def _find_difference(self, draft: ManifestDraft, baseline: ProbeResult) -> str | None:
        """Describe a setting or a report in which `baseline` differs from the try, if the typed command repeats it."""
        observation = self._observation
        tried = ProbeResult(
            reports=_collect_reports(observation.metrics), option_values=read_option_values(observation.trace)
        )
        differences = dict(self._iter_differences(draft, tried, baseline))
        if differences:
            unstable = dict(self._iter_differences(draft, tried, repeated := self.run_typed_command(draft)))
            for key, description in differences.items():
                if key not in unstable and (key in repeated.reports or key in repeated.option_values):
                    return description
        return None

    def _iter_differences(
        self, draft: ManifestDraft, expected: ProbeResult, actual: ProbeResult
    ) -> Iterator[tuple[Any, str]]:
        """Yield the key and a description of each numeric setting, and the objective, if two probes differ in it."""
        passed_keys = {option.record_key for option in (*draft.fixed_values, *draft.search_space)}
        for key, value in expected.option_values.items():
            actual_value = actual.option_values.get(key, value)
            if isinstance(value, int | float) and key not in passed_keys and not are_values_equal(value, actual_value):
                yield key, f"{key[1]} is {format_short_value(actual_value)}, not {format_short_value(value)}"
        name = draft.objective.metric.name
        # Metrics are discovered in a log's tail, so those of a longer log may start anywhere.
        if not self.compares_reports or os.path.getsize(self._observation.log_path) > MAX_LOG_BYTES // 2:
            return
        for value, actual_value in zip(expected.reports.get(name, ()), actual.reports.get(name, ()), strict=False):
            if math.isfinite(value) and not math.isclose(value, actual_value, rel_tol=1e-6):
                yield name, f"{name} is {format_number(actual_value)}, not {format_number(value)}"
                return


def estimate_duration(results: Sequence[ProbeResult]) -> float | None:
    """Return a whole trial's duration in seconds from `results`, in the order that they ran. None if none completed.

    The first probe also pays for imports that later ones inherit.
    """
    complete_results = [result for result in results if result.is_complete]
    if len(complete_results) != 1:
        return statistics.median(result.seconds for result in complete_results[1:]) if complete_results else None
    first = complete_results[0]
    extrapolations = [
        result.seconds * len(first.reports.get(_CURVE_KEY, ())) / len(result.reports[_CURVE_KEY])
        for result in results
        if result.reports and first.reports and not (result is first or result.error)
    ]
    return min(first.seconds, statistics.median(extrapolations or [first.seconds]))


def estimate_report_interval(results: Sequence[ProbeResult]) -> float:
    """Return the typical seconds for each report after the first in `results`, without the first probe's imports."""
    counts = [(result, len(result.reports.get(_CURVE_KEY, ()))) for result in results[1:] if not result.error]
    return statistics.median([result.seconds / (count - 1) for result, count in counts if count > 1] or [math.inf])


def _collect_reports(metrics: Sequence[DiscoveredMetric]) -> Reports:
    """Return the values of the losses and scores in `metrics`, by name. A printed one precedes a file's."""
    return {metric.name: metric.values for metric in reversed(metrics) if is_quality_metric(metric)}


def _share_prefix(first: tuple[float, ...], second: tuple[float, ...]) -> bool:
    return all(map(are_values_equal, first, second, strict=False))


def _find_moved_source(draft: ManifestDraft, result: ProbeResult) -> str | None:
    """Return the file in `{trial_dir}` that holds the objective, if redirecting the outputs has moved it there."""
    objective = draft.objective
    sources = [metric.metric_source for metric in result.metrics if metric.name == objective.metric.name]
    if not objective.metric_source or objective.metric_source in sources:
        return None
    return next(filter(None, sources), None)
