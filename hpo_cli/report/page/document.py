"""Render a report or a comparison as one self-contained HTML file, whose scripts draw the charts from embedded JSON."""

import os
import shlex
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from hpo_cli.core import formatting
from hpo_cli.core.errors import HpoError
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.report import pbt_schedule, summary_text
from hpo_cli.report.abbreviation import subsample_evenly
from hpo_cli.report.analysis import RunAnalysis
from hpo_cli.report.comparison import Comparison
from hpo_cli.report.comparison.best_so_far import RESOURCES, Curve
from hpo_cli.report.failure_causes import FailureCause, group_failures
from hpo_cli.report.page.columns import FULL_PRECISION_DIGITS, ColumnBuilder, round_significant
from hpo_cli.report.page.details import DetailBuilder, serialize_script_data
from hpo_cli.report.result import Result
from hpo_cli.store.atomic_write import write_atomically
from hpo_cli.store.run_dir import Run

_DATA_BUDGET_BYTES = 12_000_000  # Keeps a page small enough for an email attachment.
_MAX_CELLS = 750_000
_MAX_FULL_PRECISION_CELLS = 200_000
_ROUNDED_PARAMETER_DIGITS = 5
_ESTIMATED_BUILTIN_COLUMNS = 12
_EXTRA_RERUN_ROWS = 1000
_FEATURED_TRIAL_COUNT = 50
_MAX_COMPARISON_POINTS = 2000
_STATUS_RANKING = ("completed", "unfinished", "stopped", "failed")

# The scripts are concatenated in this order, and share one global scope.
_CHART_SCRIPTS = ("dom", "scales", "figure", "plot")
_COMPARISON_SCRIPTS = (*_CHART_SCRIPTS, "comparison")
_REPORT_SCRIPTS = (
    *_CHART_SCRIPTS,
    "selection",
    "query",
    "location",
    "table",
    "trial_dialog",
    "search_charts",
    "pbt_charts",
    "parallel_coordinates",
    "report",
)


def write_report(run: Run, result: Result, analysis: RunAnalysis) -> None:
    """Write the HTML report of `run` into its directory."""
    _write_page(run.directory.report_path, render_report(run, result, analysis))


def render_report(run: Run, result: Result, analysis: RunAnalysis) -> str:
    """Return the HTML report of `run`."""
    causes = group_failures(run.history)
    page_data = _build_trial_data(run, result, analysis, causes)
    context = {"run": run, "result": result, "analysis": analysis, "causes": causes, "page_data": page_data}
    return _render_page("report.html.j2", _REPORT_SCRIPTS, context)


def write_comparison(path: Path, runs: Sequence[Run], comparison: Comparison) -> None:
    """Write the `comparison` of `runs` to `path`, with a best-so-far chart for each objective and resource."""
    run_names = [formatting.sanitize_text(run.directory.display_path) for run in runs]
    objective_names = summary_text.get_objective_names(runs[0])
    charts = []
    for index, objective in enumerate(runs[0].history.objectives.all):
        for resource in RESOURCES:
            series = [
                {"name": name, "points": _encode_curve(curve, resource, index)}
                for name, curve in zip(run_names, comparison.curves, strict=True)
            ]
            chart = {
                "title": f"Best so far, by {resource}",
                "resource": resource,
                "objective": {"name": formatting.sanitize_text(objective_names[index]), "goal": objective.goal},
                "common_budget": comparison.common_budget[resource],
                "runs": series,
            }
            charts.append(chart)
    context = {"comparison": comparison, "page_data": {"charts": charts}}
    _write_page(path, _render_page("comparison.html.j2", _COMPARISON_SCRIPTS, context))


def _encode_curve(curve: Curve, resource: str, objective_index: int) -> list[tuple[float, float | None]]:
    """Return the points of `curve` as pairs of consumed `resource` and best value of one objective."""
    points = [point for point in curve if objective_index < len(point.best_values)]
    return [
        (point.consumed[resource], round_significant(point.best_values[objective_index], 10))
        for point in subsample_evenly(points, _MAX_COMPARISON_POINTS)
    ]


def _build_trial_data(
    run: Run, result: Result, analysis: RunAnalysis, causes: Sequence[FailureCause]
) -> dict[str, Any]:
    """Build the scripts' `pageData`: a row for each trial, best first, and then for each rerun."""
    history = run.history
    selected_trial = history.trials[result.best.trial] if result.best else None
    baseline_trial = history.trials[result.baseline.trial] if result.baseline else None
    pareto_front = set(summary_text.get_pareto_front(run))
    ranked_trials = _rank_trials(run, selected_trial, pareto_front)
    featured_trials = {
        *ranked_trials[:_FEATURED_TRIAL_COUNT],
        *history.unfinished_trials.values(),
        *([baseline_trial] if baseline_trial else []),
        *(cause.trials[0] for cause in causes[:_FEATURED_TRIAL_COUNT]),
    }
    required_trials = featured_trials | pareto_front
    if selected_trial:
        required_trials.update(history.get_lineage(selected_trial))
    listed_trials, reruns = _select_rows(run, ranked_trials, required_trials)
    trials = [*listed_trials, *reruns]

    # Parameters are ordered by their importance for the first metric that has an estimate.
    estimates = list(analysis.estimates.values())
    names_by_importance = list(estimates[0].shares) if estimates else []
    parameter_names = dict.fromkeys([*names_by_importance, *run.manifest.search_space])
    is_rounded = len(trials) * len(parameter_names) > _MAX_FULL_PRECISION_CELLS
    parameter_digits = _ROUNDED_PARAMETER_DIGITS if is_rounded else FULL_PRECISION_DIGITS
    columns = ColumnBuilder(run, trials).build_columns(parameter_names, causes, parameter_digits)
    detail_budget_bytes = _DATA_BUDGET_BYTES - len(serialize_script_data(columns).encode())
    return {
        "trial_count": len(listed_trials),
        "eligible_count": sum(map(history.objectives.is_eligible, listed_trials)),
        "winner_row": 0 if selected_trial else None,
        "baseline_row": listed_trials.index(baseline_trial) if baseline_trial else None,
        "is_rounded": is_rounded,
        "has_commands": summary_text.has_standalone_command(run),
        "can_replay": not run.manifest.trial.is_external,
        "run_directory": formatting.sanitize_text(os.path.normpath(run.directory.display_path)),
        "quoted_run_directory": formatting.sanitize_text(shlex.quote(run.directory.display_path)),
        "columns": columns,
        "details": DetailBuilder(run).build_details(trials, featured_trials, detail_budget_bytes),
    }


def _rank_trials(run: Run, selected_trial: Trial | None, pareto_front: set[Trial]) -> list[Trial]:
    """Sort the trials: `selected_trial`, then `pareto_front`, then other eligible trials, then others by status."""
    objectives = run.history.objectives

    def get_sort_key(trial: Trial) -> tuple[Any, ...]:
        return (
            trial is not selected_trial,
            trial not in pareto_front,
            not objectives.is_eligible(trial),
            _STATUS_RANKING.index(trial.status),
            objectives.get_sort_key(trial),
        )

    return sorted(run.history.trials, key=get_sort_key)


def _select_rows(run: Run, ranked_trials: list[Trial], required_trials: set[Trial]) -> tuple[list[Trial], list[Trial]]:
    """Return the trials and the reruns (earlier repeats and auxiliary trials) that fit in about `_MAX_CELLS`.

    If there are too many `ranked_trials`, keep `required_trials`, fill a quarter of the rows with the
    best, and fill three quarters with evenly spaced trials. Failed reruns take precedence over others.
    """
    metric_count = max((len(trial.metrics) for trial in ranked_trials), default=0)
    column_count = len(run.manifest.search_space) + metric_count + _ESTIMATED_BUILTIN_COLUMNS
    max_rows = _MAX_CELLS // column_count
    trials = ranked_trials
    if len(ranked_trials) > max_rows:
        included_trials = {
            *required_trials,
            *ranked_trials[: max_rows // 4],
            *subsample_evenly(run.history.trials, max_rows * 3 // 4),
        }
        trials = [trial for trial in ranked_trials if trial in included_trials]

    reruns = [repeat for trial in trials for repeat in trial.get_repeats()[:-1]]
    reruns += run.history.auxiliary_trials.values()
    reruns.sort(key=lambda trial: trial.state is not TrialState.FAILED)
    max_reruns = max(0, max_rows - len(trials)) + _EXTRA_RERUN_ROWS
    return trials, reruns[:max_reruns]


def _render_page(template_name: str, script_names: Sequence[str], context: dict[str, Any]) -> str:
    """Render `template_name` with `context`, inlining `script_names` and masking every interpolated string."""

    def mask_expression(value: Any) -> Any:
        # The exact type check exempts `Markup`, a subclass of str that only the templates produce.
        return formatting.sanitize_text(value) if type(value) is str else value

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hpo_cli.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=mask_expression,
    )
    script_directory = files("hpo_cli.report") / "templates" / "scripts"
    script_source = "\n".join((script_directory / f"{name}.js").read_text(encoding="utf-8") for name in script_names)
    return environment.get_template(template_name).render(
        context,
        script_source=script_source,
        render_time=datetime.now().astimezone(),
        formatting=formatting,
        pbt_schedule=pbt_schedule,
        summary_text=summary_text,
        serialize_script_data=serialize_script_data,
    )


def _write_page(path: Path, html: str) -> None:
    """Write `html` to `path` atomically, so that a browser that reloads it never reads a partial file."""
    try:
        write_atomically(path, html.encode(errors="replace"))
    except OSError as error:
        raise HpoError(
            f"cannot write {path}: {error.strerror}; copy the run somewhere writable, or use --json"
        ) from None
