"""Infers from the trials of a run that their script stops itself and keeps its best model, and values them by that.

One learning curve cannot show that. Across trials, such a script ends after different numbers of reports, but always
the same number of reports after its best one. What it saves shows which model it keeps. The inference is revised with
each of the first trials.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from hpo_cli.core.events import Event, TrialEnded, TrialsRevalued, WarningLogged
from hpo_cli.core.final_model import CandidateReport, FinalModel, describe_report_position
from hpo_cli.core.history import History
from hpo_cli.core.noise import update_running_mean
from hpo_cli.core.parameter import is_number
from hpo_cli.core.trial import Trial, TrialState

_MAX_EVIDENCE_TRIALS = 200
_MIN_STOPPED_TRIALS = 3
# With fewer stopped trials, a smaller number of trailing reports could agree by chance.
_MIN_CONCLUSIVE_TRAILING_COUNT = 3
_LENGTH_RATIO_TOLERANCE = 1.03
_LAST_REPORT_WARNING = (
    "The script stops itself, but was not seen to keep its best model, so a trial's value is its last report. "
    "If it does keep its best, start a new run with `objective.aggregate: best`."
)


def apply_final_model(event: TrialEnded, final_model: FinalModel, history: History) -> None:
    """Change the values in `event`, which are those of one repeat's last report, to those of its `final_model`."""
    event.keeps_best = final_model.keeps_best
    event.value_note = final_model.note
    metrics = final_model.metrics
    if final_model.candidates:
        names = {name for candidate in final_model.candidates for name in candidate["metrics"]}
        last_metrics = {name: value for name, value in event.metrics.items() if name in names}
        last_metrics[final_model.candidates[0]["monitor"]] = event.values[0]
        event.candidates = [*final_model.candidates, {"monitor": None, "metrics": last_metrics}]
        if history.monitor and (candidate := _get_candidate(event.candidates, history.monitor)):
            metrics = candidate["metrics"]
            event.value_note = _describe_candidate(candidate, event.steps)
    if metrics:
        event.metrics = event.metrics | metrics
        event.values = _extract_values(history, metrics, event.values)


def revalue_trials(history: History, ended_trial: Trial) -> list[Event]:
    """Return the events that follow if `ended_trial` changes which model the script is inferred to keep."""
    if ended_trial.id >= _MAX_EVIDENCE_TRIALS or not (ended_trial.candidates or ended_trial.keeps_best):
        return []
    trials = [
        trial
        for trial in history.trials_by_id[:_MAX_EVIDENCE_TRIALS]
        if trial.state is TrialState.COMPLETED and not trial.is_outdated
    ]
    open_trials = [trial for trial in trials if trial.candidates]
    monitor = infer_monitor(open_trials)
    if monitor is None and any(trial.keeps_best for trial in trials):
        first_candidates = (trial.candidates[0]["monitor"] for trial in open_trials)
        monitor = history.monitor or history.objectives.primary.metric or next(first_candidates, None)
    events: list[Event] = []
    has_identified_model = any(trial.keeps_best and not trial.candidates for trial in trials)
    if monitor and not has_identified_model:
        has_other_model = _count_saved_models(open_trials, monitor)["other"] > 0
        monitor = _find_saved_monitor(open_trials, monitor)
        if monitor is None and has_other_model and _LAST_REPORT_WARNING not in history.warnings:
            events.append(WarningLogged(_LAST_REPORT_WARNING))
    if monitor != history.monitor:
        results = [result for trial in history.trials_by_id if (result := _revalue_trial(history, trial, monitor))]
        events.append(TrialsRevalued(monitor, results))
    return events


def _find_saved_monitor(trials: Sequence[Trial], stopping_monitor: str) -> str | None:
    """Return the metric whose best model `trials` save, or `stopping_monitor` if they save no model at all.

    Most trials must show it: a minimum improvement skips some saves, and periodic saves may match by chance.
    """
    if _count_saved_models(trials, stopping_monitor)["none"] == len(trials):
        return stopping_monitor
    for monitor in filter(None, (stopping_monitor, *(candidate["monitor"] for candidate in trials[0].candidates))):
        counts = _count_saved_models(trials, monitor)
        if counts["best"] > counts["other"]:
            return monitor
    return None


def _count_saved_models(trials: Sequence[Trial], monitor: str) -> Counter[str | None]:
    return Counter((_get_candidate(trial.candidates, monitor) or {}).get("saved") for trial in trials)


def infer_monitor(trials: Sequence[Trial]) -> str | None:
    """Return the metric whose best report explains where the completed `trials` ended, or None."""
    if len({trial.steps for trial in trials}) < 2 or _is_length_set_by_parameter(trials):
        return None
    monitors = [candidate["monitor"] for candidate in trials[0].candidates if candidate["monitor"]]
    stopped_counts = [_count_stopped_trials(trials, monitor) for monitor in monitors]
    return monitors[stopped_counts.index(max(stopped_counts))] if any(stopped_counts) else None


def _is_length_set_by_parameter(trials: Sequence[Trial]) -> bool:
    """Return whether the steps of `trials` are proportional to a parameter, or inversely so."""
    for values in _iter_numeric_parameters(trials):
        for exponent in (1, -1):
            ratios = [trial.steps * value**exponent for trial, value in zip(trials, values, strict=True)]
            if max(ratios) <= _LENGTH_RATIO_TOLERANCE * min(ratios):
                return True
    return False


def _iter_numeric_parameters(trials: Sequence[Trial]) -> Iterator[list[float]]:
    """Yield the values of each parameter that is a positive number in all `trials`, and varies."""
    for name in trials[0].params:
        values = [trial.params.get(name, 0) for trial in trials]
        if all(is_number(value) and 1e-100 < value < 1e100 for value in values) and len(set(values)) > 1:
            yield values


def _count_stopped_trials(trials: Sequence[Trial], monitor: str) -> int:
    """Return how many of `trials` a stopping rule on `monitor` explains, or 0 if no rule is conclusive.

    A rule's limit on the reports without improvement is a constant, or a searched parameter.
    """
    candidates = [_get_candidate(trial.candidates, monitor) for trial in trials]
    ranges = [candidate["trailing"] for candidate in candidates if candidate]
    if len(ranges) < len(trials):
        return 0
    max_trailing_count = max(low for low, _ in ranges)
    constants = {count for bounds in ranges for count in bounds if count >= max(1, max_trailing_count)}
    rules: list[Sequence[float]] = [[constant] * len(trials) for constant in constants]
    if len(trials) >= _MIN_STOPPED_TRIALS:
        for values in _iter_numeric_parameters(trials):
            rules += [values, [value + 1 for value in values]]
    return max((_test_rule(trials, ranges, limits) for limits in rules), default=0)


def _test_rule(trials: Sequence[Trial], ranges: Sequence[Sequence[int]], limits: Sequence[float]) -> int:
    """Return how many `trials` ended exactly `limits` reports after their best, or 0 if that is inconclusive.

    `ranges` bound the number of reports after each trial's best. The longest trials may have reached the script's
    maximum length, and a minimum improvement lets a few others end early.
    """
    max_steps = max(trial.steps for trial in trials)
    stopped_lengths = []
    short_count = unexplained_count = 0
    for trial, (low, high), limit in zip(trials, ranges, limits, strict=True):
        if low > limit:
            return 0
        if low >= 1 and limit <= high:
            stopped_lengths.append(trial.steps)
        if trial.steps < max_steps:
            short_count += 1
            unexplained_count += high < limit
    if not any(length < max_steps for length in stopped_lengths):
        return 0
    has_varying_lengths = len(set(stopped_lengths)) > 1
    if has_varying_lengths and len(stopped_lengths) >= _MIN_STOPPED_TRIALS and 2 * unexplained_count <= short_count:
        return len(stopped_lengths)
    has_repeated_maximum = len(trials) - short_count > 1
    is_exact = not unexplained_count and len(set(limits)) == 1 and limits[0] >= _MIN_CONCLUSIVE_TRAILING_COUNT
    return len(stopped_lengths) if is_exact and (has_varying_lengths or has_repeated_maximum) else 0


def _revalue_trial(history: History, trial: Trial, monitor: str | None) -> list[Any] | None:
    """Return the row of `TrialsRevalued.results` for `trial` under `monitor`, or None if it does not change."""
    repeats = trial.get_repeats()
    if not (math.isfinite(trial.loss) and all(repeat.candidates for repeat in repeats)):
        return None
    metrics = trial.metrics | _get_metrics(trial, monitor)
    repeat_metrics = [_get_metrics(repeat, monitor) for repeat in repeats]
    for name in (trial.candidates[0]["monitor"], *history.objectives.secondary_metrics):
        if all(name in own_metrics for own_metrics in repeat_metrics):
            for count, own_metrics in enumerate(repeat_metrics, 1):
                metrics[name] = update_running_mean(metrics[name], own_metrics[name], count)
    values = _extract_values(history, metrics, trial.values)
    if not math.isfinite(values[0]):
        return None
    candidate = _get_candidate(trial.candidates, monitor) if monitor else None
    return [trial.id, values, metrics, candidate and _describe_candidate(candidate, trial.steps)]


def _get_candidate(candidates: Sequence[CandidateReport], monitor: str | None) -> CandidateReport | None:
    return next((candidate for candidate in candidates if candidate["monitor"] == monitor), None)


def _get_metrics(trial: Trial, monitor: str | None) -> dict[str, float]:
    """Return the metrics of the single repeat `trial` under `monitor`, or else those of its last report."""
    candidate = _get_candidate(trial.candidates, monitor) or _get_candidate(trial.candidates, None)
    return {name: float(value) for name, value in candidate["metrics"].items()} if candidate else {}


def _extract_values(history: History, metrics: dict[str, float], default_values: Sequence[float]) -> list[float]:
    """Return each objective's value in `metrics`, or else the one in `default_values`."""
    secondary_defaults = zip(history.objectives.all[1:], default_values[1:], strict=True)
    secondary_values = [metrics.get(str(objective.metric), default) for objective, default in secondary_defaults]
    primary_name = history.objectives.primary.metric or next(iter(metrics))  # Unnamed, it is the only metric.
    return [metrics[primary_name], *secondary_values]


def _describe_candidate(candidate: CandidateReport, last_step: int) -> str | None:
    if candidate["step"] == last_step:
        return None
    position = describe_report_position(candidate["step"], last_step)
    return f"{position}, with the best {candidate['monitor']}, as the script stops itself or keeps its best model"
