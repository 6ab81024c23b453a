"""State which run has the best value at equal trials, steps and time."""

from collections.abc import Iterator, Mapping, Sequence

from hpo_cli.core.formatting import format_number
from hpo_cli.report.comparison.best_so_far import RESOURCES, Curve, format_budget, get_best_within_budget
from hpo_cli.report.summary_text import get_objective_names
from hpo_cli.store.run_dir import Run

_MIN_DIGITS = 5
_FULL_PRECISION_DIGITS = 17


def iter_leads(runs: Sequence[Run], curves: Sequence[Curve], common_budget: Mapping[str, float]) -> Iterator[str]:
    """Yield a sentence for each resource in `common_budget` and each objective, which all `runs` must share."""
    objective_names = get_objective_names(runs[0])
    for resource in RESOURCES:
        budget = common_budget[resource]
        values_by_run = [get_best_within_budget(curve, resource, budget) for curve in curves]
        label = f"At equal {'time' if resource == 'seconds' else resource} ({format_budget(resource, budget)})"
        for index, objective in enumerate(runs[0].history.objectives.all):
            entries = [
                (run.directory.display_path, values[index] if values else None)
                for run, values in zip(runs, values_by_run, strict=True)
            ]
            entries.sort(key=lambda entry: (entry[1] is None, objective.to_loss(entry[1] or 0.0)))
            subject = f", on {objective_names[index]}" if len(objective_names) > 1 else ""
            yield f"{label}{subject}, {_describe_lead(entries)}."


def _describe_lead(entries: Sequence[tuple[str, float | None]]) -> str:
    """Name the leader of `entries`, which are each run's name and value (None for no result), best first."""
    (leader_name, best_value), (next_name, next_value), *_ = entries
    if best_value is None:
        return "no run has a result"
    tied_names = [name for name, value in entries if value == best_value]
    if len(tied_names) > 1:
        return f"{', '.join(tied_names[:-1])} and {tied_names[-1]} tie at {format_number(best_value)}"
    if next_value is None:
        return f"{leader_name} leads: it has {format_number(best_value)}, and no other run has a result"
    digits = _MIN_DIGITS
    while digits < _FULL_PRECISION_DIGITS and format_number(best_value, digits) == format_number(next_value, digits):
        digits += 1
    best_text, next_text = (format_number(value, digits) for value in (best_value, next_value))
    return f"{leader_name} leads: {best_text} against {next_text} for {next_name}"
