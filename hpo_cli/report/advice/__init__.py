"""Recommend what to try next. Each rule gives advice only when the data clearly supports it."""

from collections.abc import Iterable, Mapping

from hpo_cli.report.advice.base import Advice
from hpo_cli.report.advice.bounds import suggest_wider_bounds
from hpo_cli.report.advice.failure_regions import detect_failure_regions
from hpo_cli.report.advice.ignored_parameters import detect_ignored_parameters
from hpo_cli.report.advice.relevance import detect_irrelevant_parameters
from hpo_cli.report.advice.trend import detect_trend
from hpo_cli.report.importance import Importance
from hpo_cli.report.summary_text import get_objective_names
from hpo_cli.store.run_dir import Run

__all__ = ["Advice", "collect_advice"]


def collect_advice(run: Run, estimates: Mapping[str, Importance]) -> list[Advice]:
    """Apply every rule to `run`, given the available importance `estimates` by metric name.

    Contradictory advice is suppressed: a range is not widened if it is ignored or the best trial lies among
    failures, a run whose range is too narrow is not said to have plateaued, and a parameter that other advice
    names is not said to be irrelevant.
    """
    objective_estimates = [estimates.get(name) for name in get_objective_names(run)]
    failure_advice = list(detect_failure_regions(run))
    ignored_advice = list(detect_ignored_parameters(run, _get_parameter_names(failure_advice)))
    fixed_names = _get_parameter_names(
        advice for advice in (*failure_advice, *ignored_advice) if advice.forbids_widening
    )
    bound_advice = [
        advice for advice in suggest_wider_bounds(run, objective_estimates) if fixed_names.isdisjoint(advice.parameters)
    ]
    trend_advice = detect_trend(run, objective_estimates, report_plateau=not bound_advice)
    all_advice = [*ignored_advice, *bound_advice, *trend_advice, *failure_advice]
    return [*all_advice, *detect_irrelevant_parameters(run, estimates, _get_parameter_names(all_advice))]


def _get_parameter_names(advice_items: Iterable[Advice]) -> set[str]:
    return {name for advice in advice_items for name in advice.parameters}
