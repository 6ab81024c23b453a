"""A run's results as plain data, which `hpo_cli.load` returns, and their tabular form.

The dataclass fields are public: they are the attributes of the Python API and the keys of `hpo report --json`.
"""

import math
import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from hpo_cli.core.secrets import mask_params, mask_secrets
from hpo_cli.core.trial import Trial
from hpo_cli.engines.finalists import Confirmation, get_baseline_trial, select_best_trial, summarize_confirmations
from hpo_cli.report.metric_reports import Report, read_curves, replace_non_finite
from hpo_cli.report.time_usage import TimeUsage, compute_time_usage
from hpo_cli.store.run_dir import Run, RunDirectory

if TYPE_CHECKING:
    import pandas  # type: ignore[import-untyped, import-not-found, unused-ignore]

type Row = dict[str, Any]

_LEADING_COLUMNS = ("trial", "status", "value", "steps", "seconds")
_PBT_COLUMNS = ("member", "generation", "parent", "origin", "start_step")
_TRAILING_COLUMNS = ("seed", "error", "dir")
_CURVE_COLUMNS = ("trial", "repeat", "step", "seconds")


@dataclass(frozen=True)
class TrialResult:
    """One trial, with its steps and seconds summed over its repeats."""

    trial: int
    status: str
    params: dict[str, Any]
    value: float | None
    """The final value of the first objective, or its latest value while the trial runs."""
    values: list[float | None]
    """One for each objective; `value` is the first."""
    feasible: bool
    """Whether the trial is known to satisfy the outcome constraints. True if there are none."""
    metrics: dict[str, float | None]
    steps: int
    seconds: float
    dir: str
    error: str | None
    member: int | None
    generation: int | None
    parent: int | None
    origin: str
    seed: int
    start_step: int
    outdated: bool
    """Whether code or data that the trial read has changed since, which makes it ineligible for selection."""
    repeat_values: list[float]
    """The first objective's value in each repeat that has one. `value` is their mean."""


@dataclass(frozen=True)
class Best:
    """The selected trial (the winner)."""

    trial: int
    value: float
    values: list[float]
    params: dict[str, Any]
    metrics: dict[str, float | None]
    dir: str
    checkpoint: str | None
    schedule: list[dict[str, Any]] | None
    """Under PBT, the start `step` and the `params` of each interval in the trial's lineage."""
    test: dict[str, float | None] | None
    """The metrics that the trainer's `test()` returned."""
    confirm: Confirmation | None
    """The trial's results on fresh seeds."""


@dataclass(frozen=True, repr=False)
class Result:
    """The status and the trials of one run."""

    name: str
    engine: str
    status: str
    reason: str | None
    dir: str
    metric: str | None
    goal: str
    objectives: list[dict[str, str | None]]
    """The `metric` and the `goal` of each objective."""
    limits: list[str]
    """The expressions of the outcome constraints."""
    seconds: float
    time_usage: TimeUsage
    steps: int
    baseline: TrialResult | None
    best: Best | None
    front: list[int]
    """The numbers of the feasible, completed, non-dominated trials, from best to worst in the first objective."""
    finalists: list[Confirmation]
    trials: list[TrialResult]

    @cached_property
    def curves(self) -> dict[int, list[Report]]:
        """Every metric report, by trial number. They are read from the run directory on first access."""
        curves = read_curves(RunDirectory(self.dir).journal_path)
        return {trial.trial: curves[trial.trial] for trial in self.trials}

    def to_pandas(self, curves: bool = False) -> pandas.DataFrame:
        """Return the table of `hpo report --csv`: a row for each trial, or with `curves` for each metric report."""
        try:
            import pandas
        except ImportError:
            raise ImportError("to_pandas needs pandas; install it with `pip install pandas`") from None
        header, rows = build_table([self], curves)
        return pandas.DataFrame(rows, columns=header)

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        """Return what a notebook displays: the run's report, or nothing special if its directory is gone."""
        from hpo_cli.report.notebook import render_mime_bundle

        return render_mime_bundle(self.dir) if RunDirectory(self.dir).is_run() else {}

    def __repr__(self) -> str:
        return f"Result(name={self.name!r}, status={self.status!r}, trials={len(self.trials)}, best={self.best!r})"


def summarize_run(run: Run) -> Result:
    """Convert the current state of `run` to a `Result`."""
    manifest = run.manifest
    history = run.history
    status = run.status
    trials = [_summarize_trial(run, trial, is_run_live=status == "running") for trial in history.trials]
    baseline_trial = get_baseline_trial(manifest, history)
    selected_trial = select_best_trial(manifest, history)
    finalists = summarize_confirmations(manifest, history)
    return Result(
        name=manifest.name,
        engine=run.engine,
        status=status,
        reason=mask_secrets(history.end_event.reason) if history.end_event else None,
        dir=str(run.directory.path),
        metric=manifest.first_objective.metric,
        goal=manifest.first_objective.goal,
        objectives=[{"metric": objective.metric, "goal": objective.goal} for objective in history.objectives.all],
        limits=[constraint.text for constraint in history.objectives.outcome_constraints],
        seconds=history.time,
        time_usage=compute_time_usage(run),
        steps=history.spent_steps,
        baseline=trials[baseline_trial.number] if baseline_trial else None,
        best=_summarize_selected_trial(run, selected_trial, finalists) if selected_trial else None,
        front=[trial.number for trial in history.get_pareto_front()],
        finalists=finalists,
        trials=trials,
    )


def _summarize_selected_trial(run: Run, trial: Trial, finalists: Sequence[Confirmation]) -> Best:
    checkpoint_directory = run.directory.get_checkpoint_directory(trial.number)
    test_trial = run.history.get_auxiliary_trial("test", trial.number)
    schedule = [
        {"step": ancestor.start_step, "params": mask_params(ancestor.params)}
        for ancestor in run.history.get_lineage(trial)
    ]
    return Best(
        trial=trial.number,
        value=trial.value,
        values=list(trial.values),
        params=mask_params(trial.params),
        metrics=replace_non_finite(trial.metrics),
        dir=run.directory.get_trial_directory(trial),
        checkpoint=checkpoint_directory if trial.has_checkpoint and os.path.isdir(checkpoint_directory) else None,
        schedule=schedule if run.manifest.is_pbt else None,
        test=replace_non_finite(test_trial.metrics) if test_trial and test_trial.metrics else None,
        confirm=finalists[0] if finalists else None,
    )


def _summarize_trial(run: Run, trial: Trial, is_run_live: bool) -> TrialResult:
    latest_values, metrics = run.history.get_latest_results(trial)
    has_valid_reports = trial.is_finished or is_run_live  # The reports of an interrupted attempt are discarded.
    values = [value if has_valid_reports and math.isfinite(value) else None for value in latest_values]
    return TrialResult(
        trial=trial.number,
        status=trial.status,
        params=mask_params(trial.params),
        value=values[0],
        values=values,
        feasible=trial.is_feasible,
        metrics=replace_non_finite(metrics) if has_valid_reports else {},
        steps=sum(repeat.steps for repeat in trial.get_repeats()),
        seconds=sum(repeat.seconds for repeat in trial.get_repeats()),
        dir=run.directory.get_trial_directory(trial),
        error=trial.error and mask_secrets(trial.error),
        member=trial.member,
        generation=trial.generation,
        parent=run.history.get_parent_number(trial),
        origin=trial.origin,
        seed=trial.seed,
        start_step=trial.start_step,
        outdated=trial.is_outdated,
        repeat_values=_compute_repeat_values(trial),
    )


def _compute_repeat_values(trial: Trial) -> list[float]:
    """Recover the value of each finished repeat of `trial` from the running means that the repeats hold."""
    means = [repeat.value for repeat in trial.get_repeats() if repeat.is_finished and math.isfinite(repeat.value)]
    later_values = [previous + count * (mean - previous) for count, (previous, mean) in enumerate(pairwise(means), 2)]
    return [value for value in means[:1] + later_values if math.isfinite(value)]


def build_table(results: Sequence[Result], curves: bool) -> tuple[list[str], list[Row]]:
    """Return the column names, and a row for each trial of `results`, or with `curves` for each metric report.

    A row lacks the columns that do not apply to it. Multiple results get a `run` column, and there is an
    `outdated` column if any trial is outdated.
    """
    iter_rows = _iter_report_rows if curves else _iter_trial_rows
    rows: list[Row] = []
    for result in results:
        run_cell = {"run": result.dir} if len(results) > 1 else {}
        rows += (run_cell | row for row in iter_rows(result))
    if not any(row["outdated"] for row in rows):
        for row in rows:
            del row["outdated"]
    required_columns = _CURVE_COLUMNS if curves else _LEADING_COLUMNS + _TRAILING_COLUMNS
    columns = dict.fromkeys(column for row in (required_columns, *rows) for column in row)
    return sorted(columns, key=_get_column_sort_key), rows


def _get_column_sort_key(column: str) -> tuple[bool, ...]:
    """Order the columns: `run`, undotted names, `values.*` and `params.*`, `metrics.*`, trailing columns."""
    return column != "run", column in _TRAILING_COLUMNS, column.startswith("metrics."), "." in column


def _iter_trial_rows(result: Result) -> Iterator[Row]:
    pbt_columns = _PBT_COLUMNS if result.engine == "pbt" else ()
    columns = (*_LEADING_COLUMNS, "outdated", *pbt_columns, *_TRAILING_COLUMNS)
    is_multi_objective = len(result.objectives) > 1
    pareto_front = set(result.front)
    has_repeats = any(len(trial.repeat_values) > 1 for trial in result.trials)
    for trial in result.trials:
        row = {column: getattr(trial, column) for column in columns}
        if has_repeats:
            values = trial.repeat_values
            row["mean"] = statistics.mean(values) if values else None
            row["std"] = statistics.stdev(values) if len(values) > 1 else None
            row["count"] = len(values)
        if is_multi_objective or result.limits:
            row["feasible"] = trial.feasible
            row["front"] = trial.trial in pareto_front
        if is_multi_objective:
            for objective, value in zip(result.objectives, trial.values, strict=True):
                row[f"values.{objective['metric']}"] = value
        yield row | _add_key_prefix("params", trial.params) | _add_key_prefix("metrics", trial.metrics)


def _iter_report_rows(result: Result) -> Iterator[Row]:
    for trial in result.trials:
        trial_cells: Row = {"trial": trial.trial, "outdated": trial.outdated}
        if trial.member is not None:
            trial_cells["member"] = trial.member
        trial_cells |= _add_key_prefix("params", trial.params)
        for report in result.curves[trial.trial]:
            report_cells = {"repeat": report.repeat, "step": report.step, "seconds": report.seconds}
            yield trial_cells | report_cells | _add_key_prefix("metrics", report.metrics)


def _add_key_prefix(prefix: str, values: Row) -> Row:
    return {f"{prefix}.{name}": value for name, value in values.items()}
