"""Compare runs: their budgets and results, their differences, and which is significantly better."""

from collections.abc import Sequence
from dataclasses import dataclass

from hpo_cli.core.formatting import format_table, sanitize_text
from hpo_cli.report.comparison.best_so_far import Curve, build_best_so_far_curve, compute_common_budget
from hpo_cli.report.comparison.significance import build_verdict
from hpo_cli.report.comparison.tables import Table, build_results_table, compare_manifests, compare_winner_params
from hpo_cli.report.result import Result
from hpo_cli.report.summary_text import describe_objectives
from hpo_cli.store.run_dir import Run

_RESULTS_CAPTION = (
    'The "by" columns mark the common budget: the best value in the search by then, which may be a lucky one.'
)


@dataclass(frozen=True)
class Comparison:
    """The content of a comparison, shared by the terminal output and the HTML page."""

    title: str
    curves: list[Curve]
    """Each run's best-so-far curve."""
    common_budget: dict[str, float]
    """By resource, the amount that every run consumed at least."""
    results_table: Table
    results_caption: str
    differences: dict[str, Table]
    """By title. A table has only its header row if nothing differs."""
    verdict: list[str]

    def format_text(self) -> str:
        """Format the comparison for the terminal."""
        lines = [self.title, *format_table(self.results_table), self.results_caption]
        for title, table in self.differences.items():
            if len(table) > 1:
                lines += ["", f"{title}:", *format_table(table)]
            else:
                lines += ["", f"{title}."]
        return sanitize_text("\n".join([*lines, "", *self.verdict]))


def compare_runs(runs: Sequence[Run], results: Sequence[Result]) -> Comparison:
    """Compare `runs`, given their `results` in the same order. A verdict requires identical objectives."""
    curves = [build_best_so_far_curve(run) for run in runs]
    common_budget = compute_common_budget(curves)
    objective_descriptions = list(dict.fromkeys(map(describe_objectives, runs)))
    if len(objective_descriptions) == 1:
        title = f"{len(runs)} runs that {objective_descriptions[0]}"
        verdict = build_verdict(runs, results, curves, common_budget)
    else:
        objectives_text = "; ".join(objective_descriptions)
        title = f"These runs have different objectives ({objectives_text}), so their values may not compare."
        verdict = ["No verdict: the runs do not have the same objective."]

    differences = {}
    for subject, table in (
        ("The winners' parameters", compare_winner_params(runs, results)),
        ("The manifests", compare_manifests(runs)),
    ):
        predicate = "differ" if len(table) > 1 else "are the same"
        differences[f"{subject} {predicate}"] = table
    return Comparison(
        title=title,
        curves=curves,
        common_budget=common_budget,
        results_table=build_results_table(runs, results, curves, common_budget),
        results_caption=_RESULTS_CAPTION,
        differences=differences,
        verdict=verdict,
    )
