"""Sizes a search's budget from the time that its script took."""

import math
import re
from typing import NamedTuple

from hpo_cli.core.formatting import format_count, format_duration
from hpo_cli.core.parameter import is_number
from hpo_cli.running.jobs import plan_workers
from hpo_cli.scaffolding.default_ranges import Declaration
from hpo_cli.scaffolding.draft import ManifestDraft
from hpo_cli.scaffolding.options import ScriptOption
from hpo_cli.scaffolding.probe_run import Observation

_TRIALS_PER_PARAMETER = 8
_MIN_TRIAL_COUNT = 20
_MAX_TRIAL_COUNT = 100
_MIN_AFFORDED_TRIAL_COUNT = 5
_SHORT_RUN_SECONDS = 60
"""A faster run than this gets more trials."""
_NIGHT_HOURS = 8
_COUNTER_PATTERN_BY_UNIT = {
    r"epoch": r"epochs?",
    r"step|iter|update": r"(?:global_|total_)?(?:time)?steps?|iter(?:ation)?s?|it|update",
    r"episode": r"(?:n_)?episodes?",
}
"""For each unit in the name of a length option, the names under which a script prints its progress."""
_DATA_FRACTION_PATTERN = re.compile(r"(?:data(?:set)?|train|subset)_(?:fraction|frac)|limit_train_batches")
_DATA_SIZE_PATTERN = re.compile(r"max_train_samples|(?:n|num)_train(?:_samples)?|train_size|subset_size")
_MIN_FIDELITY_RANGE = 9


class Budget(NamedTuple):
    lines: list[str]
    """The manifest's closing lines."""
    description: str


def extrapolate_trial_seconds(
    draft: ManifestDraft, observation: Observation, report_seconds: float = math.inf
) -> float | None:
    """Estimate a trial's duration from how far the interrupted try got towards a length option, if it says.

    The try paid for imports that a forked trial inherits, so the probes' `report_seconds` bound its duration.
    """
    # The try may have ended just before its next report.
    try_seconds = min(observation.seconds, report_seconds * (draft.objective.metric.count + 1))
    if observation.exit_code == 0:
        return try_seconds
    fractions = []
    # Of the options with one name, the first overrides the others, as an argument overrides a config's key.
    for option in {option.normalized_name: option for option in reversed(draft.options)}.values():
        if not (option.is_length and is_number(option.default) and option.default > 0):
            continue
        for unit, pattern in _COUNTER_PATTERN_BY_UNIT.items():
            counts = [
                max(metric.values)
                for metric in observation.metrics
                if metric.values and re.fullmatch(pattern, re.split(r"[/ ]", metric.name)[-1].lower())
            ]
            if unit == "epoch" and not counts:
                counts = [draft.objective.metric.count]
            if re.search(unit, option.normalized_name):
                fractions += [min(1, count / option.default) for count in counts if 0 < count <= option.default + 1]
    return try_seconds / min(fractions) if fractions else None


def suggest_fidelity(draft: ManifestDraft) -> tuple[ScriptOption, Declaration] | None:
    """Return a length or a data size among the options of `draft`, and its declaration as the fidelity."""
    main_option = next(iter(draft.search_space))
    for option in draft.options:
        is_fraction = isinstance(option.default, float) and _DATA_FRACTION_PATTERN.fullmatch(option.normalized_name)
        is_size = option.is_length or _DATA_SIZE_PATTERN.fullmatch(option.normalized_name)
        is_count = is_size and isinstance(option.default, int) and option.default >= _MIN_FIDELITY_RANGE
        if option.source == main_option.source and (is_count or (is_fraction and option.default > 0)):
            low = max(1, option.default // 10) if is_count else float(f"{option.default / 10:.2g}")
            declaration: Declaration = {"type": "int"} if is_count else {}
            return option, declaration | {"min": low, "max": option.default, "fidelity": True}
    return None


def plan_budget(draft: ManifestDraft, trial_seconds: float | None) -> Budget:
    """Return the budget for `draft`, one of whose trials takes `trial_seconds`, or an unknown time if that is None."""
    trial_count = max(_MIN_TRIAL_COUNT, _TRIALS_PER_PARAMETER * len(draft.search_space))
    can_prune = draft.objective.metric.count > 1 and draft.objective.aggregate != "mean"
    if can_prune:
        trial_count *= 2  # Most trials will be pruned, so twice as many still cost less.
    pruning_lines = ["early_stopping: auto"] if can_prune else []
    draft.closing_lines = [f"training: {{max_trials: {trial_count}}}", *pruning_lines]
    manifest = draft.load().manifest
    slots = plan_workers(manifest)
    # How far trials will be packed is not known yet, so the duration is estimated for one on each GPU.
    worker_count = len(set(slots.gpus)) if slots.is_adaptive and slots.gpus else slots.worker_count
    time_limit = f", max_time: {_NIGHT_HOURS}h"
    if trial_seconds is None:
        description = f"The try was ended before it showed a trial's length, so the run stops after {_NIGHT_HOURS} h."
        return Budget([f"training: {{max_trials: {trial_count}{time_limit}}}", *pruning_lines], description)

    trials_per_second = worker_count / max(trial_seconds, 1e-3)
    trial_count = max(trial_count, min(_MAX_TRIAL_COUNT, int(_SHORT_RUN_SECONDS * trials_per_second) // 10 * 10))
    afforded_count = max(_MIN_AFFORDED_TRIAL_COUNT, int(_NIGHT_HOURS * 3600 * trials_per_second))
    trial_count = int(min(trial_count, afforded_count, manifest.space.count_configs() or math.inf))
    run_seconds = math.ceil(trial_count / worker_count) * trial_seconds
    description = (
        f"A trial takes about {format_duration(trial_seconds)}, so {format_count(trial_count, 'trial')} on "
        f"{format_count(worker_count, 'worker')} will take {'up to ' * can_prune}about {format_duration(run_seconds)}."
    )
    return Budget([f"training: {{max_trials: {trial_count}}}", *pruning_lines], description)
