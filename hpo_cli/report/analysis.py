"""Analyze a run's trials: parameter importance, attribution of the gain over the baseline, and advice."""

from dataclasses import dataclass

from hpo_cli.report.advice import Advice, collect_advice
from hpo_cli.report.attribution import KeyChanges, find_key_changes
from hpo_cli.report.importance import Importance, InsufficientDataError, estimate_importance
from hpo_cli.report.summary_text import get_objective_names, get_ranking_metric_names
from hpo_cli.store.run_dir import Run

_MAX_MODELED_METRICS = 6


@dataclass(frozen=True)
class RunAnalysis:
    """The model-based part of a run's report."""

    metric_names: list[str]
    """The metrics that were modeled: each objective of a search, then each constrained metric."""
    estimates: dict[str, Importance]
    """By metric name, where importance could be estimated."""
    estimation_errors: dict[str, str]
    """For each other metric, why there is no estimate."""
    key_changes: dict[str, KeyChanges]
    """By objective name, for the objectives with a significant gain over the baseline."""
    advice: list[Advice]


def analyze_run(run: Run) -> RunAnalysis:
    """Estimate importance for `run` (unless it uses PBT), and derive the key changes and the advice."""
    metric_names = [] if run.manifest.is_pbt else get_ranking_metric_names(run)[:_MAX_MODELED_METRICS]
    estimates = {}
    estimation_errors = {}
    for name in metric_names:
        try:
            estimates[name] = estimate_importance(run, name)
        except InsufficientDataError as error:
            estimation_errors[name] = str(error)
    key_changes = {}
    for objective_index, name in enumerate(get_objective_names(run)):
        if changes := find_key_changes(run, objective_index, estimates.get(name)):
            key_changes[name] = changes
    return RunAnalysis(metric_names, estimates, estimation_errors, key_changes, collect_advice(run, estimates))
