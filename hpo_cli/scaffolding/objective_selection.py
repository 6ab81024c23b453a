"""Chooses the objective among the metrics that a script reports, or asks the user to."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hpo_cli.core.errors import HpoError
from hpo_cli.core.formatting import truncate_text
from hpo_cli.scaffolding.metric_names import (
    EVALUATION_ONLY_PATTERN,
    EXCLUDED_TOKENS,
    LOSS_PATTERN,
    REWARD_PATTERN,
    SPLIT_BY_TOKEN,
    Goal,
    classify_name,
    find_split,
    has_token,
    split_tokens,
)
from hpo_cli.scaffolding.phrase_metrics import PhraseMetric, build_value_pattern
from hpo_cli.worker.errors import render_terminal_line
from hpo_cli.worker.fixes import AGGREGATE_KEY, METRIC_KEY, PATTERN_KEY_PREFIX, SOURCE_KEY, Fix
from hpo_cli.worker.metrics.discovery import DiscoveredMetric
from hpo_cli.worker.metrics.matches import MatchFormat, MetricMatch
from hpo_cli.worker.metrics.metric_files import is_per_trial

type FixVerifier = Callable[[list[Fix]], list[Fix]]
type Prompt = Callable[[str, Sequence[str]], int]
"""Shows a question and its answers, and returns the index of the chosen answer."""

GOALS: tuple[Goal, Goal] = ("minimize", "maximize")

_RANK_BY_SPLIT = {"val": 0, "test": 1, None: 2, "train": 3}
_MAX_VERIFIED_METRICS = 12
_MAX_LISTED_CANDIDATES = 12


@dataclass(frozen=True)
class ObjectiveCandidate:
    """A way to read a metric that has worked on a try's output."""

    name: str
    goal: Goal | None
    """None if the name does not tell."""
    metric: DiscoveredMetric
    split: str | None = None
    line: str = ""
    """The output that its value was read from."""
    metric_source: str | None = None
    patterns: dict[str, str] = field(default_factory=dict)
    aggregate: Any = None
    step_metric: str | None = None
    is_summary: bool = False
    """Whether it is read from the line that concludes an evaluation, and not from a running average."""
    is_superseded: bool = False
    """Whether the script trained on after its last report and then evaluated something else, as after pretraining."""

    @property
    def is_reward(self) -> bool:
        return has_token(self.name, REWARD_PATTERN)

    @property
    def is_training_criterion(self) -> bool:
        """Whether it is a loss, which a script computes with the criterion that it trains with."""
        return has_token(self.name, LOSS_PATTERN)

    @property
    def is_held_out(self) -> bool:
        """Whether its name or its line shows that it is no training metric."""
        if self.is_reward or self.split:
            return self.is_reward or self.split != "train"
        is_beside_training = "train" in map(SPLIT_BY_TOKEN.get, split_tokens(self.metric.line))
        is_beside_loss = has_token(self.metric.line, LOSS_PATTERN)
        is_evaluation_only = any(map(EVALUATION_ONLY_PATTERN.fullmatch, split_tokens(self.name)))
        return is_evaluation_only and not (is_beside_training or is_beside_loss)


def is_quality_metric(metric: DiscoveredMetric) -> bool:
    """Return whether the name of `metric` is that of a loss, a score or a reward."""
    return EXCLUDED_TOKENS.isdisjoint(split_tokens(metric.name)) and classify_name(metric.name)[1] is not None


def _build_candidate(metric: DiscoveredMetric) -> ObjectiveCandidate:
    split = find_split(metric.name)
    if not split and (name_start := metric.line.rfind(metric.name)) >= 0:
        split = MetricMatch(metric.name, metric.line, name_start, "", None, MatchFormat.PAIR).split
    return ObjectiveCandidate(
        metric.name, classify_name(metric.name)[1], metric, split, metric.line, metric.metric_source
    )


def _get_sort_key(candidate: ObjectiveCandidate) -> tuple[int, ...]:
    """Order by preference: a reward, then held-out data, then a metric that is reported repeatedly."""
    metric = candidate.metric
    set_number = re.search(r"valid(?:ation)?_(\d+)", candidate.name)
    return (
        not is_quality_metric(metric),
        not candidate.is_reward,  # An RL agent's losses do not measure its performance.
        not candidate.is_held_out,
        _RANK_BY_SPLIT[candidate.split],
        -int(set_number[1]) if set_number else 0,  # A boosting library's earlier sets may be the training data.
        has_token(candidate.name, "step|batch|iter"),  # One batch's value, as in Lightning's `val_loss_step`.
        metric.count == 1,
        candidate.is_superseded,
        bool(candidate.patterns) and not candidate.is_summary,
        candidate.is_reward and not re.search(r"(?i)mean|av(?:era)?ge?|running", candidate.name),
        len(set(metric.values)) == 1,  # A constant, such as a message's error code.
        classify_name(candidate.name)[0],
        not is_per_trial(metric.metric_source),
        not (metric.metric_source is None and metric.count > 1),
        len(split_tokens(candidate.name)),  # The total, and not one of its terms.
        -metric.count,
    )


def has_held_out_reports(metrics: Iterable[DiscoveredMetric], name: str | None, report_count: int) -> bool:
    """Return whether the metric `name`, or without one a likely objective, has `report_count` reports in `metrics`."""
    return any(
        metric.name == name if name else is_quality_metric(metric) and _build_candidate(metric).is_held_out
        for metric in metrics
        if metric.count >= report_count
    )


def list_candidates(
    metrics: Sequence[DiscoveredMetric],
    lines: Sequence[str],
    verify_fixes: FixVerifier,
    requested_name: str | None = None,
) -> list[ObjectiveCandidate]:
    """Return the ways to read `metrics` that `verify_fixes` accepts, best first: only `requested_name`, if it works.

    `lines` are the script's output.
    """
    # A phrase has the whole label of a number, of which a pair has only the last word.
    phrases = {(metric.line, metric.values) for metric in metrics if isinstance(metric, PhraseMetric)}
    metrics = [item for item in metrics if isinstance(item, PhraseMetric) or (item.line, item.values) not in phrases]
    candidates = sorted(map(_build_candidate, metrics), key=_get_sort_key)
    if requested_name:
        requested = [candidate for candidate in candidates if candidate.name == requested_name]
        requested = requested or [_build_candidate(DiscoveredMetric(requested_name, None, 1))]
        if verified_requests := [
            result for item in requested for result in _iter_verified(item, metrics, verify_fixes)
        ]:
            candidates = verified_requests
        else:
            return list_candidates(metrics, lines, verify_fixes)
    else:
        candidates = [item for item in candidates if item.goal or item.split or not _is_counter(item.metric)]
        candidates = [
            result
            for item in candidates[:_MAX_VERIFIED_METRICS]
            for result in _iter_verified(item, metrics, verify_fixes)
        ]
    unique: dict[tuple[str, str | None], ObjectiveCandidate] = {}
    for candidate in sorted(_mark_superseded(candidates, lines), key=_get_sort_key):
        unique.setdefault((candidate.name, candidate.split), _add_step_metric(candidate, metrics))
    return list(unique.values())


def _mark_superseded(candidates: Sequence[ObjectiveCandidate], lines: Sequence[str]) -> Iterator[ObjectiveCandidate]:
    """Yield `candidates` with `is_superseded` set, from the order of their last reports in `lines`."""
    index_by_line = {render_terminal_line(line).strip(): index for index, line in enumerate(lines)}
    printed = [
        (index_by_line[candidate.line.strip()], candidate)
        for candidate in candidates
        if candidate.goal and candidate.line.strip() in index_by_line
    ]
    training_indices = [index for index, candidate in printed if not candidate.is_held_out]
    for candidate in candidates:
        last_index = max((index for index, other in printed if other.split == candidate.split), default=0)
        own_index = index_by_line.get(candidate.line.strip(), last_index)
        yield replace(candidate, is_superseded=any(own_index < index < last_index for index in training_indices))


def _is_counter(metric: DiscoveredMetric) -> bool:
    return all(float(value).is_integer() for value in metric.values)


def _iter_verified(
    candidate: ObjectiveCandidate, metrics: Sequence[DiscoveredMetric], verify_fixes: FixVerifier
) -> Iterator[ObjectiveCandidate]:
    """Yield `candidate`, one of `metrics`, with settings that read one number, once for each that it may mean."""
    settings = {METRIC_KEY: candidate.name, SOURCE_KEY: candidate.metric_source}
    if isinstance(candidate.metric, PhraseMetric):
        settings[PATTERN_KEY_PREFIX + candidate.name] = candidate.metric.pattern
    fixes = verify_fixes([Fix(settings)]) or verify_fixes(_build_statement_fixes(candidate.metric))
    is_meter = any(
        key.startswith(PATTERN_KEY_PREFIX) for fix in fixes for key in fix.overrides.keys() - settings.keys()
    )
    if is_meter and (summary_fixes := verify_fixes(_build_summary_fixes(candidate.metric))):
        # A line of its own after the running averages of an evaluation summarizes it.
        meter_lines = [metric.line for metric in metrics if candidate.name in metric.line]
        split = min(map(find_split, meter_lines), key=_RANK_BY_SPLIT.__getitem__)
        pattern = str(summary_fixes[0].overrides[PATTERN_KEY_PREFIX + candidate.name])
        yield replace(candidate, split=split, patterns={candidate.name: pattern}, is_summary=True)
        return
    for fix in fixes:
        overrides = fix.overrides
        name = overrides.get(METRIC_KEY) or candidate.name
        patterns = {
            key.removeprefix(PATTERN_KEY_PREFIX): text
            for key, text in overrides.items()
            if text and key.startswith(PATTERN_KEY_PREFIX)
        }
        split = find_split(name) or (find_split(fix.line) if len(fixes) > 1 else candidate.split)
        aggregate = overrides.get(AGGREGATE_KEY)
        if aggregate == "mean" or not any(other.overrides.get(AGGREGATE_KEY) == "mean" for other in fixes):
            # If the name matches different things, this fix reads only some of its occurrences.
            metric = replace(candidate.metric, count=fix.report_count) if len(fixes) > 1 else candidate.metric
            yield replace(
                candidate, name=name, metric=metric, split=split, line=fix.line, patterns=patterns, aggregate=aggregate
            )


def _build_statement_fixes(metric: DiscoveredMetric) -> list[Fix]:
    """Return a pattern for the print statement of the last line of `metric`, whose name alone does not read it."""
    base_name = re.escape(metric.name.rpartition(" ")[2])
    for match in re.finditer(
        rf"(?<![\w/])(?:{base_name})['\" :=]+(?=(?P<value>[-+]?\d*\.?\d+(?:e[-+]?\d+)?))", metric.line
    ):
        if float(match["value"]) == metric.values[-1]:
            pattern = build_value_pattern(metric.line, match.end(), match.start())
            return [Fix({METRIC_KEY: metric.name, PATTERN_KEY_PREFIX + metric.name: pattern})]
    return []


def _build_summary_fixes(metric: DiscoveredMetric) -> list[Fix]:
    """Return a pattern for lines like the last one of `metric`, if that has no label, counter or running average."""
    match = re.match(rf"\W*(?P<name>{re.escape(metric.name)})[ :=]+(?P<value>[-+\d.e]++)(?! *\()", metric.line)
    if not match:
        return []
    occurrence = MetricMatch(metric.name, metric.line, match.start("name"), match["value"], None, MatchFormat.BARE)
    return [Fix({METRIC_KEY: metric.name, PATTERN_KEY_PREFIX + metric.name: occurrence.build_pattern()})]


def _add_step_metric(candidate: ObjectiveCandidate, metrics: Sequence[DiscoveredMetric]) -> ObjectiveCandidate:
    """An RL agent reports once per episode, and episode lengths vary, so its report count does not measure progress."""
    for metric in metrics if candidate.is_reward else ():
        is_step = metric.name in ("global_step", "step") and metric.metric_source == candidate.metric_source
        if is_step and metric.count >= candidate.metric.count and list(metric.values) == sorted(metric.values):
            return replace(candidate, step_metric=metric.name)
    return candidate


def choose_objective(
    candidates: Sequence[ObjectiveCandidate], name: str | None, goal: Goal | None, prompt: Prompt | None
) -> ObjectiveCandidate:
    """Return the first of `candidates` if it is certain or has the requested `name`, with `goal` if that is given.

    Otherwise ask through `prompt`. Without one, raise HpoError, which lists the candidates.
    """
    chosen = candidates[0]
    if name and name not in (chosen.name, chosen.metric.name):
        problem = f"The script reports no metric that is named {name}."
    elif name and len(candidates) > 1 and not (chosen.is_held_out or chosen.metric_source):
        problem = f"{name} matches different things." if candidates[1].name != chosen.name else ""
    elif name or (chosen.is_held_out and is_quality_metric(chosen.metric)):
        problem = ""
    elif chosen.is_held_out and chosen.metric.count > 1:
        problem = f"{chosen.name} seems to be a validation metric, but its name does not tell its goal."
    else:
        problem = "No metric is recognizable as a validation metric."
    if problem:
        listed = candidates[:_MAX_LISTED_CANDIDATES]
        if not prompt:
            rows = [f"  {_format_options(item, goal)}\n      {_describe_origin(item)}" for item in listed]
            raise HpoError("\n".join([f"{problem} Add one of these to `hpo init`, before the `--`:", *rows]))
        answers = [f"{item.name}: {_describe_origin(item)}" for item in listed]
        chosen = listed[prompt(f"{problem} Which one is the objective?", answers)]
    if not (goal or chosen.goal):
        if not prompt:
            raise HpoError(f"Is {chosen.name} better low or high? Add --goal minimize or --goal maximize.")
        goal = GOALS[prompt(f"Is {chosen.name} better low or high?", GOALS)]
    return replace(chosen, goal=goal or chosen.goal)


def _format_options(candidate: ObjectiveCandidate, goal: Goal | None) -> str:
    return f"--metric {shlex.quote(candidate.name)} --goal {goal or candidate.goal or 'minimize|maximize'}"


def _describe_origin(candidate: ObjectiveCandidate) -> str:
    source = f"in {candidate.metric_source}: " if candidate.metric_source else ""
    return truncate_text(f"{source}`{' '.join(candidate.line.split())}`", 150)
