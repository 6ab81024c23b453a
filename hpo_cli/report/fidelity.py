"""Describe how a search used its fidelity parameter."""

from collections import Counter

from hpo_cli.core.formatting import format_count, format_number
from hpo_cli.store.run_dir import Run


def describe_fidelity(run: Run) -> str | None:
    """Return the number of trials and the share of trial time at each value of the fidelity, or None without one."""
    fidelity = run.history.objectives.fidelity
    if fidelity is None or not run.history.trials:
        return None
    counts = Counter(trial.params[fidelity.name] for trial in run.history.trials)
    total_seconds = sum(repeat.seconds for trial in run.history.trials for repeat in trial.get_repeats())
    parts = []
    for value, count in sorted(counts.items()):
        trials = (trial for trial in run.history.trials if trial.params[fidelity.name] == value)
        seconds = sum(repeat.seconds for trial in trials for repeat in trial.get_repeats())
        share = f" ({seconds / total_seconds:.0%} of the time)" if total_seconds else ""
        parts.append(f"{format_count(count, 'trial')} at {fidelity.name} {format_number(value)}{share}")
    return f"{', '.join(parts)}; only those at {format_number(fidelity.maximum)} can win"
