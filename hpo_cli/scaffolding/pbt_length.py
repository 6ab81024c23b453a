"""Converts a script's length option to the steps of a PBT manifest."""

import math
import re
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from hpo_cli.core.parameter import is_number
from hpo_cli.manifest.resolve import DEFAULT_GENERATION_COUNT
from hpo_cli.scaffolding.draft import ManifestDraft
from hpo_cli.scaffolding.options import Channel, ScriptOption
from hpo_cli.scaffolding.probe_run import Observation
from hpo_cli.scaffolding.resume_options import has_trainer_strategies
from hpo_cli.worker.interval_record import IntervalRecord

_EVALUATION_PERIOD_PATTERN = re.compile(
    r"(?:eval|val|valid|validate|test)_(?:interval|every|freq|frequency|period|steps)\w*|check_val_every_n_epoch"
)
_ROUNDING_TOLERANCE = 0.02
"""In reports. A script prints a fractional epoch with few digits."""


class TrainingLength(NamedTuple):
    final_step: int
    period: int
    """An interval must be a multiple of this many steps."""


def find_length_option(options: Iterable[ScriptOption]) -> ScriptOption | None:
    """Return the option that ends training: one that the command gives, and else a limit in steps before epochs."""
    candidates = [option for option in options if option.is_length and is_number(option.default) and option.default > 0]

    def get_sort_key(option: ScriptOption) -> tuple[bool, bool, int, bool]:
        section_count = len(option.name_components) if "trainer" not in option.name_components else 1
        return not option.is_given, option.channel is not Channel.ARGUMENT, section_count, _counts_epochs(option)

    return min(candidates, key=get_sort_key, default=None)


def estimate_full_steps(draft: ManifestDraft, record: IntervalRecord, report_count: int) -> int | None:
    """Return the steps in the script's whole training, or None if no option tells.

    `record` is that of a first interval of `report_count` reports.
    """
    option = find_length_option(draft.options)
    if not (option and record.observation):
        return None
    if draft.objective.step_metric:
        return None if _counts_epochs(option) else int(option.default)
    if _counts_epochs(option):
        first_epoch = record.first_positions[0] if record.first_positions else 0
        is_exact = first_epoch % 1 > 0 or (first_epoch > 0 and has_trainer_strategies(draft.options))
        period = first_epoch if is_exact else _get_evaluation_period(draft, option) or 1
    else:
        stepped_count = sum(bool(optimizer["first"]) for optimizer in record.observation["optimizers"])
        period = record.observation["step_count"] / max(1, stepped_count) / report_count
    if has_trainer_strategies(draft.options):
        return math.ceil(float(option.default) / period - _ROUNDING_TOLERANCE)
    return math.floor(float(option.default) / period + _ROUNDING_TOLERANCE)


def depends_on_batch_size(draft: ManifestDraft, record: IntervalRecord) -> bool:
    """Return whether the script's length is in epochs but its evaluations are not, as `record` shows, or vice versa."""
    option = find_length_option(draft.options)
    strategies = {text for other, text in draft.fixed_values.items() if other.normalized_name == "eval_strategy"}
    if not (option and _counts_epochs(option)):
        return "epoch" in strategies
    return "steps" in strategies or any(position % 1 for position in record.first_positions)


def find_report_period(option: ScriptOption, draft: ManifestDraft, observation: Observation) -> int:
    """Return after how many units of the length `option` the script evaluates."""
    if period := _get_evaluation_period(draft, option):
        return period
    if _counts_epochs(option):
        return 1
    for metric in observation.metrics:
        if re.fullmatch(r"(?i)(?:global_)?step|iter(?:ation)?", metric.name) and len(metric.values) > 1:
            periods = [second - first for first, second in pairwise(metric.values)]
            return max(1, round(max(periods) * max(1, metric.count // draft.objective.metric.count)))
    return math.ceil(float(option.default) / DEFAULT_GENERATION_COUNT)


def _get_evaluation_period(draft: ManifestDraft, length_option: ScriptOption) -> int | None:
    """Return the value of the option that spaces evaluations, if it can be in the unit of `length_option`."""
    other_unit = "step|iter" if _counts_epochs(length_option) else "epoch"
    for option in draft.options:
        name = option.normalized_name
        is_period = _EVALUATION_PERIOD_PATTERN.fullmatch(name) and not re.search(other_unit, name)
        if is_period and type(option.default) is int and 0 < option.default <= length_option.default:
            return option.default
    return None


def _counts_epochs(option: ScriptOption) -> bool:
    return "epoch" in option.normalized_name
