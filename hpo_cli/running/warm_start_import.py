"""Reads the source tasks in `warm_start`: run directories, or CSV files from hpo, Optuna or another tool."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Collection, Container, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpo_cli.core.aggregation import Objective
from hpo_cli.core.errors import UsageError
from hpo_cli.core.events import SourceTaskImported
from hpo_cli.core.formatting import format_value
from hpo_cli.core.objectives import Objectives
from hpo_cli.core.parameter import Parameter, Params
from hpo_cli.core.trial import TrialState
from hpo_cli.engines.multi_objective import MultiObjectiveObservations
from hpo_cli.engines.observations import ObservationCache
from hpo_cli.manifest.schema import Manifest
from hpo_cli.running.study_direction import infer_direction
from hpo_cli.store.run_dir import RunDirectory
from hpo_cli.worker.errors import TrialError
from hpo_cli.worker.metrics.formats import CsvParser
from hpo_cli.worker.metrics.numbers import parse_number
from hpo_cli.worker.metrics.records import Record

_BEST_RESULT_COUNT = 500
_MAX_SUBSAMPLED_RESULTS = 500
_MAX_CSV_BYTES = 100_000_000
_MAX_LITERAL_CHARS = 1000
_INCOMPLETE_STATUSES = ("stopped", "unfinished", "pruned", "running", "waiting", "crashed", "killed", "preempted")
_PARAMETER_COLUMN_PREFIXES = ("params.", "params_", "config/", "config/train_loop_config/", "config.", "")
_METRIC_COLUMN_PREFIXES = ("metrics.", "value_", "values_", "user_attrs_", "")


class _SourceTrial(NamedTuple):
    """One result of a source task."""

    params: Params
    value: float
    """The value of the primary objective."""
    metrics: dict[str, float]
    is_outdated: bool


def import_source_tasks(
    manifest: Manifest, base_directory: Path, imported_names: Container[str] = ()
) -> list[SourceTaskImported]:
    """Return an event for each source task of `manifest` that is not in `imported_names`.

    Raises:
        UsageError: A source task is unreadable or has no usable result.
    """
    return [
        SourceTaskImported(name, _read_results(manifest, base_directory / name, f"warm_start: {name}"))
        for name in dict.fromkeys(manifest.warm_start)
        if name not in imported_names
    ]


def _read_results(manifest: Manifest, path: Path, error_prefix: str) -> list[tuple[Params, float]]:
    """Return (params, value) pairs from `path`: the best results, and an evenly spaced subsample of the others."""
    try:
        trials = _read_run_trials(manifest, path) if path.is_dir() else list(_read_csv_trials(manifest, path))
    except OSError as error:
        raise UsageError(
            f"{error_prefix}: {error.strerror}; give a run directory or a CSV file, relative to the manifest"
        ) from None
    except (UsageError, TrialError) as error:
        raise UsageError(f"{error_prefix}: {error}") from None
    names = list(manifest.searched_parameters)
    configs = [{name: trial.params[name] for name in names if name in trial.params} for trial in trials]
    results = list(zip(configs, _compute_values(manifest.objectives, trials), strict=True))
    if not any(params and math.isfinite(value) for params, value in results):
        raise UsageError(f"{error_prefix}: has no finished result with any of the parameters {', '.join(names[:10])}")
    results.sort(key=lambda result: manifest.objectives.to_loss(result[1]))
    stride = 1 + len(results) // _MAX_SUBSAMPLED_RESULTS
    return results[:_BEST_RESULT_COUNT] + results[_BEST_RESULT_COUNT::stride]


def _compute_values(objectives: Objectives, trials: list[_SourceTrial]) -> list[float]:
    """Return one value for each of `trials`, such that the outdated ones rank behind the best current one.

    Values from before and after a change of inputs are not comparable. The outdated trials keep their differences,
    and are shifted so that the best of them trails the median current trial by its lead over the second best.
    """
    losses = np.empty(len(trials))
    is_outdated = np.array([trial.is_outdated for trial in trials], dtype=bool)
    sign = 1 if objectives.primary.goal == "minimize" else -1
    for group in (False, True):
        if group_trials := [trial for trial in trials if trial.is_outdated == group]:
            losses[is_outdated == group] = sign * np.array(_scalarize_trials(objectives, group_trials))
    current_losses = losses[~is_outdated & np.isfinite(losses)]
    outdated_losses = np.unique(losses[is_outdated & np.isfinite(losses)])
    if current_losses.size and outdated_losses.size:
        margin = outdated_losses[1] - outdated_losses[0] if outdated_losses.size > 1 else 1.0
        losses[is_outdated] += np.median(current_losses) + margin - outdated_losses[0]
    return list(map(float, sign * losses))


def _scalarize_trials(objectives: Objectives, trials: list[_SourceTrial]) -> list[float]:
    """Return one value for each of `trials`, in the direction of the primary objective.

    If the trials recorded the metrics of other objectives or of outcome constraints in `objectives`, the values
    order the trials by feasibility and Pareto dominance.
    """
    recorded_metrics = {name for trial in trials for name in trial.metrics}
    other_objectives = [objective for objective in objectives.all[1:] if objective.metric in recorded_metrics]
    constraints = [
        constraint for constraint in objectives.outcome_constraints if recorded_metrics.issuperset(constraint.metrics)
    ]
    if not (other_objectives or constraints):
        return [trial.value for trial in trials]

    loss_rows = []
    violations = []
    for trial in trials:
        other_losses = [
            objective.to_loss(trial.metrics.get(str(objective.metric), math.nan)) for objective in other_objectives
        ]
        loss_rows.append([objectives.to_loss(trial.value), *other_losses])
        variables = {**trial.metrics, **objectives.constants, **trial.params}
        violations.append(sum(constraint.compute_violation(variables) for constraint in constraints))
    losses = np.where(np.isinf(loss_rows).any(axis=1, keepdims=True), np.inf, loss_rows)
    observations = MultiObjectiveObservations(losses, np.empty((len(trials), 0, 2)), np.array(violations, dtype=float))
    scores = observations.scalarize_by_dominance()
    return list(map(float, scores if objectives.primary.goal == "minimize" else -scores))


def _read_run_trials(manifest: Manifest, path: Path) -> list[_SourceTrial]:
    """Read the run at `path`. Values are of the objective of `manifest` if the run recorded it, or else of its own."""
    run = RunDirectory(path).read_run()
    history = run.history
    objective = manifest.objectives.primary
    trials = [
        trial
        for trial in history.trials
        if trial.is_finished and trial.parent_id is None and trial.state is not TrialState.CANCELLED
    ]
    has_different_objective = objective.metric != run.manifest.first_objective.metric
    if has_different_objective and any(objective.metric in trial.metrics for trial in trials):
        trials = [trial for trial in trials if trial.state is not TrialState.PRUNED]
        values = [trial.metrics.get(objective.metric or "", math.nan) for trial in trials]
    else:
        observations = ObservationCache(run.manifest, history).get_table_before(len(history.trials))
        losses = observations.estimate_final_losses()
        sign = 1 if objective.goal == "minimize" else -1
        values = [sign * float(losses[trial.number]) for trial in trials]
    return [
        _SourceTrial(run.manifest.trial.args | trial.params, value, trial.metrics, trial.is_outdated)
        for trial, value in zip(trials, values, strict=True)
    ]


def _read_csv_trials(manifest: Manifest, path: Path) -> Iterator[_SourceTrial]:
    """Yield the completed and failed trials in the CSV file at `path`. A failed trial without a value gets NaN."""
    if path.stat().st_size > _MAX_CSV_BYTES:
        raise UsageError(f"is over {_MAX_CSV_BYTES:,} bytes; keep its best few thousand rows")
    metric = manifest.first_objective.metric or "value"
    value_column, rows = _parse_csv(path.read_bytes(), metric)
    finished_rows = {}
    values = {}
    for row_number, row in enumerate(rows, 1):
        status = _get_status(row)
        value_text = row.get(value_column.lower(), "nan" if status.startswith("fail") else None)
        if value_text is None or status in _INCOMPLETE_STATUSES:
            continue
        value = parse_number(value_text)
        if value is None:
            raise UsageError(
                f"row {row_number} has {value_text!r} under {value_column}, which is not a number; correct or empty it"
            )
        finished_rows[row_number] = row
        # W&B keeps the last value that a failed run logged, which is not a result.
        values[row_number] = math.nan if row.get("state", "").lower() == "failed" else value
    configs = [_read_config(manifest, row, row_number) for row_number, row in finished_rows.items()]
    if not any(configs):
        return
    sign = _get_column_sign(value_column.lower(), finished_rows.values(), manifest.objectives.primary)
    secondary_columns = _find_secondary_columns(manifest.objectives, list(finished_rows.values()))
    for params, (row_number, row) in zip(configs, finished_rows.items(), strict=True):
        metrics = {metric: sign * values[row_number]}
        for name, (column, column_sign) in secondary_columns.items():
            if (secondary_value := parse_number(row.get(column))) is not None:
                metrics[name] = column_sign * secondary_value
        yield _SourceTrial(params, metrics[metric], metrics, is_outdated=row.get("outdated", "").lower() == "true")


def _get_status(row: Record) -> str:
    return str(row.get("status", row.get("state", ""))).lower().removeprefix("trialstate.")


def _read_config(manifest: Manifest, row: Record, row_number: int) -> Params:
    """Return the searched parameters that have a cell in `row`."""
    params = {}
    for parameter in manifest.space.parameters:
        name = parameter.name.lower()
        # Ray Tune joins the keys of a nested config with slashes.
        spellings = (name, name.replace(".", "/"))
        columns = [prefix + spelling for prefix in _PARAMETER_COLUMN_PREFIXES for spelling in spellings]
        if cell := _get_first_cell(row, columns):
            params[parameter.name] = _parse_parameter_value(parameter, cell, row_number)
    return params


def _parse_csv(data: bytes, metric: str) -> tuple[str, list[Record]]:
    """Return the name of the column of `data` that holds `metric`, and the rows, whose keys are in lower case."""
    header = data.partition(b"\n")[0].decode(errors="replace")
    named_columns = [metric, f"metrics.{metric}", f"value_{metric}", f"values_{metric}"]
    # After `set_metric_names`, Optuna calls its only objective `value_<name>`.
    other_columns = re.findall(r'(?:^|[,;\t])"?(value_[^,;\t"\r]+)', header)
    for column in (*named_columns, "value", *_list_positional_columns(0), *other_columns[:1]):
        parser = CsvParser(column, file_label="the file", ignore_case=True)
        rows = [row for row in (*parser.parse_chunk(data), *parser.parse_chunk(b"")) if row]
        if rows:
            return column, rows
    raise UsageError(f"has no rows under a column named {metric} or value; name the one with the results so")


def _list_positional_columns(objective_index: int) -> list[str]:
    """Return the names of the column of an objective that Optuna has numbered, with any direction that a user added."""
    return [f"values_{objective_index}{suffix}" for suffix in ("", "_minimize", "_maximize")]


def _get_column_sign(column: str, rows: Collection[Record], objective: Objective) -> int:
    """Return -1 if Optuna optimized `column` of `rows` in the opposite direction to `objective`, and otherwise 1.

    Raises:
        UsageError: The column is not named after the objective's metric, and its direction cannot be inferred.
    """
    is_from_optuna = any(name.startswith("params_") for row in rows for name in row)
    metric_columns = [prefix + (objective.metric or "").lower() for prefix in _METRIC_COLUMN_PREFIXES]
    if not is_from_optuna or (objective.metric and column in metric_columns):
        return 1
    direction: str | None = column.rpartition("_")[2]
    if direction not in ("minimize", "maximize"):
        direction = infer_direction(list(rows), column)
    if direction is None:
        raise UsageError(
            f"Optuna's CSV does not say whether `{column}` was minimized or maximized, and its results do not show "
            f"it; rename the column to {column}_minimize or {column}_maximize"
        )
    return 1 if direction == objective.goal else -1


def _find_secondary_columns(objectives: Objectives, rows: Collection[Record]) -> dict[str, tuple[str, int]]:
    """Return the column of `rows` that holds each secondary metric, and the sign of its values."""
    existing_columns = {column for row in rows for column in row}
    objective_indices = {objective.metric: index for index, objective in enumerate(objectives.all)}
    columns_by_metric = {}
    for name in objectives.secondary_metrics:
        index = objective_indices.get(name)
        columns = [prefix + name.lower() for prefix in _METRIC_COLUMN_PREFIXES]
        columns += [] if index is None else _list_positional_columns(index)
        if column := next(filter(existing_columns.__contains__, columns), None):
            sign = 1 if index is None else _get_column_sign(column, rows, objectives.all[index])
            columns_by_metric[name] = column, sign
    return columns_by_metric


def _get_first_cell(row: Record, columns: Iterable[str]) -> str | None:
    """Return the first non-empty cell of `row` among `columns`."""
    return next((row[column] for column in columns if row.get(column)), None)


def _parse_parameter_value(parameter: Parameter, text: str, row_number: int) -> Any:
    """Parse the cell `text` as a number, or as one of the categories of `parameter`. Other text is returned as is."""
    if parameter.kind != "category":
        number = parse_number(text)
        if number is None or not math.isfinite(number):
            raise UsageError(
                f"row {row_number} has {text!r} for {parameter.name}, which is not a number; correct or empty it"
            )
        return number
    interpretations: list[Any] = [text, text.removeprefix("'")]  # An apostrophe escapes a spreadsheet formula.
    for parse_literal in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            # The JSON round trip converts tuples to lists.
            interpretations.append(json.loads(json.dumps(parse_literal(text[:_MAX_LITERAL_CHARS]))))
    interpretations += [value for value in parameter.values if format_value(value).lower() == text.lower()]
    return next(filter(parameter.contains_value, interpretations), text)
