"""Convert a run's trials to the records that experiment trackers store, with all text masked and sanitized."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from hpo_cli.core.formatting import format_value, sanitize_text
from hpo_cli.core.parameter import is_number
from hpo_cli.core.secrets import mask_params
from hpo_cli.core.trial import Trial, TrialStatus
from hpo_cli.report.metric_reports import read_reports
from hpo_cli.report.result import Result, TrialResult, summarize_run
from hpo_cli.report.summary_text import get_objective_names, get_pareto_front
from hpo_cli.store.inventory import get_start_timestamp
from hpo_cli.store.run_dir import Run

type Scalar = bool | int | float | str

_RUN_ID_LENGTH = 12


class Point(NamedTuple):
    """One value of a metric. A value that was not finite is NaN."""

    step: int
    timestamp: float
    value: float


@dataclass
class TrialRecord:
    """One trial, with all of its repeats."""

    number: int
    name: str
    """A label that is also a valid file name."""
    status: TrialStatus
    start_timestamp: float
    end_timestamp: float | None
    params: dict[str, Scalar]
    tags: dict[str, Scalar]
    """What hpo knows about the trial. Each key starts with `hpo.`."""
    error: str | None
    curves: dict[str, list[Point]] = field(default_factory=dict)


def compute_run_id(run: Run) -> str:
    """Return an identifier of `run` that stays the same when it is continued, moved or copied."""
    launch = run.history.launches[0]
    identity = repr((launch.date, launch.runner, launch.manifest_location))
    return hashlib.sha256(identity.encode()).hexdigest()[:_RUN_ID_LENGTH]


def iter_trial_records(run: Run) -> Iterator[TrialRecord]:
    """Yield a record for each trial of `run`, in order."""
    result = summarize_run(run)
    builder = _RecordBuilder(run, result)
    return map(builder.build_record, run.history.trials, result.trials, strict=True)


class _RecordBuilder:
    """Builds the records of `run`, whose summary is `result`."""

    def __init__(self, run: Run, result: Result) -> None:
        self._run = run
        self._result = result
        self._start_timestamp = get_start_timestamp(run)
        self._objective_names = get_objective_names(run)
        self._reports_by_id = read_reports(run.directory.journal_path)[1]
        self._pareto_front = set(get_pareto_front(run))
        self._finalist_by_number = {finalist.trial: finalist for finalist in result.finalists}
        self._number_width = len(str(len(run.history.trials) - 1))
        self._sanitize_name = cache(sanitize_text)

    def build_record(self, trial: Trial, trial_result: TrialResult) -> TrialRecord:
        suffix = "-outdated" if trial.is_outdated else ""
        end_time = trial.end_time
        record = TrialRecord(
            number=trial.number,
            name=f"trial-{trial.number:0{self._number_width}}{suffix}",
            status=trial.status,
            start_timestamp=self._get_start_timestamp(trial.first_repeat),
            end_timestamp=None if end_time is None else self._start_timestamp + end_time,
            params={self._sanitize_name(name): _to_scalar(value) for name, value in trial_result.params.items()},
            tags={f"hpo.{key}": value for key, value in self._build_tags(trial, trial_result).items()},
            error=trial_result.error and sanitize_text(trial_result.error),
        )
        # The reports of an interrupted attempt are discarded, as in the results.
        has_valid_reports = trial.is_finished or self._result.status == "running"
        for repeat in trial.get_repeats():
            if repeat.is_finished or has_valid_reports:
                self._add_reports(record, f"repeat-{repeat.repeat}/" if repeat.repeat else "", repeat)
        if trial.is_finished:
            self._add_final_values(record, trial, trial_result)
        if self._run.manifest.is_pbt and record.tags["hpo.winner"]:
            self._add_lineage(record, self._run.history.get_lineage(trial))
        return record

    def _build_tags(self, trial: Trial, trial_result: TrialResult) -> dict[str, Scalar]:
        best = self._result.best
        tags: dict[str, Scalar | None] = {
            "trial": trial.number,
            "status": trial.status,
            "outdated": trial.is_outdated,
            "winner": best is not None and best.trial == trial.number,
            "baseline": trial_result is self._result.baseline,
            "eligible": self._run.history.objectives.is_eligible(trial),
            "origin": trial.origin,
            "seed": trial.seed,
            "feasible": trial.is_feasible if self._result.limits else None,
            "front": trial in self._pareto_front if len(self._objective_names) > 1 else None,
            "member": trial.member,
            "generation": trial.generation,
            "parent": trial_result.parent,
        }
        return {key: value for key, value in tags.items() if value is not None}

    def _get_start_timestamp(self, trial: Trial) -> float:
        start_time = trial.start_time if trial.start_time is not None else trial.end_time
        return self._start_timestamp + (start_time or 0)

    def _add_reports(self, record: TrialRecord, prefix: str, trial: Trial) -> None:
        """Add every report of `trial` to `record`, under its metric's name with `prefix`."""
        start_timestamp = self._get_start_timestamp(trial)
        for report in self._reports_by_id[trial.id]:
            self._add_points(record, prefix, report.metrics, report.step, start_timestamp + (report.seconds or 0))

    def _add_final_values(self, record: TrialRecord, trial: Trial, trial_result: TrialResult) -> None:
        """Add the values that rank `trial`, which need not be its last reports, and those of its auxiliary trials."""
        reported_names = set(record.curves)
        metrics_by_prefix: dict[str, Mapping[str, float | None]] = {
            "": {name: value for name, value in trial_result.metrics.items() if name not in reported_names},
            "hpo/final/": dict(zip(self._objective_names, trial_result.values, strict=True)),
        }
        if finalist := self._finalist_by_number.get(trial.number):
            metrics_by_prefix["hpo/confirm/"] = {self._objective_names[0]: finalist.mean}
        if record.tags["hpo.winner"] and self._result.best:
            metrics_by_prefix["hpo/test/"] = self._result.best.test or {}
        for prefix, metrics in metrics_by_prefix.items():
            finite_metrics = {name: value for name, value in metrics.items() if value is not None}
            timestamp = record.end_timestamp or record.start_timestamp
            self._add_points(record, prefix, finite_metrics, trial.start_step + trial.steps, timestamp)

    def _add_lineage(self, record: TrialRecord, lineage: Iterable[Trial]) -> None:
        """Add the curves of the whole `lineage` of a PBT trial, and each numeric parameter's schedule."""
        for ancestor in lineage:
            self._add_reports(record, "hpo/lineage/", ancestor)
            params = {name: value for name, value in mask_params(ancestor.params).items() if is_number(value)}
            self._add_points(record, "hpo/schedule/", params, ancestor.start_step, self._get_start_timestamp(ancestor))

    def _add_points(
        self, record: TrialRecord, prefix: str, metrics: Mapping[str, float | None], step: int, timestamp: float
    ) -> None:
        for name, value in metrics.items():
            point = Point(step, timestamp, math.nan if value is None else float(value))
            record.curves.setdefault(prefix + self._sanitize_name(name), []).append(point)


def _to_scalar(value: Any) -> Scalar:
    """Return a number or a Boolean `value` as it is, and any other as sanitized text."""
    return value if isinstance(value, bool | int | float) else sanitize_text(format_value(value))
