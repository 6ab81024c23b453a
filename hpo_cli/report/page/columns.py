"""Encode trials in columnar form, from which the page's scripts build the table, the filters and the charts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from hpo_cli.core.formatting import format_value, sanitize_text
from hpo_cli.core.parameter import Parameter, is_number
from hpo_cli.core.secrets import mask_value
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.report.abbreviation import abbreviate_names
from hpo_cli.report.failure_causes import FailureCause
from hpo_cli.report.summary_text import get_objective_names, get_ranking_metric_names, get_ranking_metrics
from hpo_cli.store.run_dir import Run

type Column = dict[str, Any]
"""A `kind` (objective, metric, parameter or builtin), a `name`, and `values`, with one entry for each trial.

A categorical column also has `levels` and their abbreviated `labels`, and its values are indices into them.
"""

FULL_PRECISION_DIGITS = 17
_MAX_NUMERIC_LEVELS = 12
_MAX_LABEL_LENGTH = 16
_MAX_LEVEL_LENGTH = 300
_STATUS_ORDER = ("completed", "stopped", "failed", "running", "unfinished")


def round_significant(value: float | None, digits: int = 7) -> float | None:
    """Round `value` to `digits` significant digits to shorten its JSON. A non-finite value becomes None."""
    if value is None or not math.isfinite(value):
        return None
    if value % 1 == 0:
        # Integers are not rounded, which also keeps the largest float from rounding up to infinity.
        return int(value) if abs(value) < 1e15 else value
    return float(f"{value:.{digits}g}")


class ColumnBuilder:
    """Builds the columns for `trials`, with all text sanitized."""

    def __init__(self, run: Run, trials: Sequence[Trial]) -> None:
        self._run = run
        self._trials = trials
        self._objective_names = get_objective_names(run)

    def build_columns(
        self, parameter_names: Iterable[str], causes: Sequence[FailureCause], parameter_digits: int
    ) -> list[Column]:
        """Return the objectives and every other non-empty column, in the table's order.

        Numeric parameters are rounded to `parameter_digits` significant digits.
        """
        trial_numbers = [trial.number for trial in self._trials]
        columns = [
            self._make_builtin_column("trial", trial_numbers, in_table=True, is_integer=True),
            *self._iter_objective_columns(),
            *self._iter_status_columns(),
            *self._iter_metric_columns(),
            *(self._build_parameter_column(name, parameter_digits) for name in parameter_names),
            *self._iter_lineage_columns(),
            *self._iter_execution_columns(),
            self._build_cause_column(causes),
        ]
        return [
            column
            for column in columns
            if column["kind"] == "objective" or any(value is not None for value in column["values"])
        ]

    def _iter_objective_columns(self) -> Iterator[Column]:
        metrics_by_trial = [get_ranking_metrics(self._run, trial) for trial in self._trials]
        for name, objective in zip(self._objective_names, self._run.history.objectives.all, strict=True):
            values = [round_significant(metrics[name], 10) for metrics in metrics_by_trial]
            yield self._make_column("objective", name, values, goal=objective.goal, in_table=True)

    def _iter_status_columns(self) -> Iterator[Column]:
        """Yield the status, and where they apply, feasibility, Pareto optimality and outdated inputs."""
        history = self._run.history
        is_run_live = self._run.status == "running"
        statuses = [
            "running" if is_run_live and not trial.is_finished and trial.start_time is not None else trial.status
            for trial in self._trials
        ]
        status_levels = [status for status in _STATUS_ORDER if status in statuses]
        yield self._make_builtin_column("status", statuses, status_levels, in_table=True)
        if history.objectives.outcome_constraints:
            feasibility = [_describe_feasibility(trial) for trial in self._trials]
            yield self._make_builtin_column("constraints", feasibility, ["feasible", "infeasible"], in_table=True)
        if history.objectives.is_multi_objective:
            pareto_front = set(history.get_pareto_front())
            optimality = ["Pareto-optimal" if trial in pareto_front else "no" for trial in self._trials]
            yield self._make_builtin_column("front", optimality, ["Pareto-optimal", "no"], in_table=True)
        input_states = ["outdated" if trial.is_outdated else None for trial in self._trials]
        yield self._make_builtin_column("inputs", input_states, ["outdated"], in_table=True)

    def _iter_metric_columns(self) -> Iterator[Column]:
        """Yield each reported metric that is not an objective. Only constrained metrics start in the table."""
        metrics_by_trial = [self._run.history.get_latest_results(trial)[1] for trial in self._trials]
        ranking_metric_names = get_ranking_metric_names(self._run)
        reserved_names = {*self._run.manifest.search_space, "seconds", "steps", "seed"}
        for name in dict.fromkeys(name for metrics in metrics_by_trial for name in metrics):
            if name not in self._objective_names:
                title = f"{name} (reported)" if name in reserved_names else name
                values = [round_significant(metrics.get(name)) for metrics in metrics_by_trial]
                yield self._make_column("metric", title, values, in_table=name in ranking_metric_names)

    def _build_parameter_column(self, name: str, digits: int) -> Column:
        """Build a numeric column for parameter `name`, or a categorical one if it has few or non-numeric values."""
        space = self._run.manifest.space
        parameter = space[name] if name in space.axis_by_name else None  # A derived parameter has no axis.
        configs = [trial.params for trial in self._trials]
        has_few_choices = parameter and 0 < len(parameter.values) <= _MAX_NUMERIC_LEVELS
        if not has_few_choices and all(is_number(config[name]) for config in configs if name in config):
            values = [config.get(name) for config in configs]
            if digits < FULL_PRECISION_DIGITS:
                values = [round_significant(value, digits) for value in values]
            return self._make_column("parameter", name, values, in_table=True, **_get_axis_options(parameter))
        texts = [format_value(config[name]) if name in config else None for config in configs]
        if parameter:
            levels = [format_value(value) for value in parameter.values]
        else:
            levels = sorted({text for text in texts if text is not None})
        return self._make_column("parameter", name, texts, levels, in_table=True)

    def _iter_lineage_columns(self) -> Iterator[Column]:
        """Yield each trial's origin, and under PBT its position in the population."""
        manifest = self._run.manifest
        origins = [trial.origin for trial in self._trials]
        if not manifest.is_pbt:
            if len(set(origins)) > 1:
                yield self._make_builtin_column("origin", origins, sorted(set(origins)), in_table=False)
            return
        yield self._make_builtin_column("origin", origins, sorted(set(origins)), in_table=True)
        for attribute in ("member", "generation", "parent", "start_step", "end_step"):
            get_value = self._run.history.get_parent_number if attribute == "parent" else attrgetter(attribute)
            values = list(map(get_value, self._trials))
            yield self._make_builtin_column(attribute, values, in_table=attribute != "start_step", is_integer=True)
        ratios = manifest.selection_strategy.evolution_frequency_ratios
        if len(ratios) > 1:
            subpopulation_size = (manifest.training.pop_size or 1) // len(ratios)
            levels = [f"subpopulation {index} (ratio {ratio})" for index, ratio in enumerate(ratios)]
            subpopulations = [levels[(trial.member or 0) // subpopulation_size] for trial in self._trials]
            yield self._make_builtin_column("subpopulation", subpopulations, levels)

    def _iter_execution_columns(self) -> Iterator[Column]:
        trials = self._trials
        durations = [round_significant(_get_elapsed_seconds(trial, self._run.history.time), 4) for trial in trials]
        yield self._make_builtin_column("steps", [trial.steps for trial in trials], in_table=True, is_integer=True)
        yield self._make_builtin_column("seconds", durations, in_table=True)
        yield self._make_builtin_column("started", [round_significant(trial.start_time) for trial in trials])
        yield self._make_builtin_column("worker", [trial.worker for trial in trials], is_integer=True)
        yield self._make_builtin_column("seed", [trial.seed for trial in trials], is_integer=True)

    def _build_cause_column(self, causes: Sequence[FailureCause]) -> Column:
        error_by_trial = {trial: cause.error for cause in causes for trial in cause.trials}
        errors = [error_by_trial.get(trial) for trial in self._trials]
        return self._make_builtin_column("cause", errors, [cause.error for cause in causes])

    def _make_builtin_column(
        self, column_id: str, values: list[Any], levels: Sequence[str] = (), **options: Any
    ) -> Column:
        """Make a column that hpo defines. Scripts find it by `column_id`, even if its name needs a suffix."""
        has_name_conflict = column_id in self._run.manifest.search_space or column_id in self._objective_names
        name = f"{column_id} (hpo)" if has_name_conflict else column_id
        return self._make_column("builtin", name, values, levels, id=column_id, **options)

    def _make_column(
        self, kind: str, name: str, values: list[Any], levels: Sequence[str] = (), **options: Any
    ) -> Column:
        """Make a column. With `levels` it is categorical, and each of `values` is replaced by its index there."""
        column = {"kind": kind, "name": sanitize_text(name), "values": values, **options}
        if levels:
            index_by_level = {level: index for index, level in enumerate(levels)}
            masked_levels = [sanitize_text(mask_value(name, level))[:_MAX_LEVEL_LENGTH] for level in levels]
            column["values"] = [index_by_level.get(value) for value in values]
            column["levels"] = masked_levels
            column["labels"] = abbreviate_names(masked_levels, _MAX_LABEL_LENGTH)
        return column


def _describe_feasibility(trial: Trial) -> str | None:
    if trial.state is not TrialState.COMPLETED:
        return None
    return "feasible" if trial.is_feasible else "infeasible"


def _get_elapsed_seconds(trial: Trial, now: float) -> float | None:
    if trial.is_finished:
        return trial.seconds
    return None if trial.start_time is None else now - trial.start_time


def _get_axis_options(parameter: Parameter | None) -> dict[str, Any]:
    """Return the axis properties of a numeric `parameter`, as scales.js defines them."""
    if parameter is None:
        return {}
    if parameter.log:
        scale = "log"
    elif parameter.reverse:
        scale = "reverse"
    else:
        scale = "linear"
    return {"scale": scale, "is_integer": parameter.kind == "int"}
