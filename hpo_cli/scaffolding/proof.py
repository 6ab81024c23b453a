"""Proves a draft by running it as `hpo run` would, and removes from its search space what does not work."""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from hpo_cli.core.errors import HpoError
from hpo_cli.core.formatting import format_short_value
from hpo_cli.core.parameter import is_number
from hpo_cli.scaffolding.config_groups import find_active_choices
from hpo_cli.scaffolding.default_ranges import Declaration, is_learning_rate
from hpo_cli.scaffolding.draft import ManifestDraft
from hpo_cli.scaffolding.draft_probes import DraftProber, ProbeResult
from hpo_cli.scaffolding.options import ScriptOption, are_values_equal
from hpo_cli.scaffolding.parameter_selection import select_search_space

type Changes = Mapping[ScriptOption, Any]

_MAX_ROUNDS = 6
_MAX_BOUND_RETRIES = 2
_MAX_LISTED_PROBES = 3
"""Of a longer list of numbers, only the two extremes are probed."""
_LATE_EFFECT_PATTERN = re.compile(r"gamma|schedul|decay|wd|l2|warm|tau")
"""These options may have no visible effect on the first reports."""


@dataclass
class SpaceProver:
    """Finds a search space for `draft` whose baseline equals the typed command, and whose every value starts.

    Args:
        layouts: Functions that each give the draft one way to pass its outputs and config, in order of preference.
        effect_seconds: How long to spend on probes that change one parameter, to see whether it has any effect.
    """

    draft: ManifestDraft
    prober: DraftProber
    layouts: list[Callable[[ManifestDraft], None]]
    effect_seconds: float

    def __post_init__(self) -> None:
        self.reasons: dict[ScriptOption, str] = {}
        """Why each rejected option is not searched."""
        self.notes: list[str] = []
        self._proven: dict[ScriptOption, Declaration] = {}
        self._effect_deadline = math.inf

    def prove_search_space(self) -> ProbeResult | None:
        """Set the draft's search space, and return its baseline's probe. Return None if no option can be searched."""
        draft = self.draft
        baseline = None
        for _ in range(_MAX_ROUNDS):
            space = select_search_space(draft.options, draft.objective, self.reasons)
            draft.search_space = {option: self._proven.get(option, space[option]) for option in space}
            if not space:
                return None
            baseline = self._prove_baseline()
            if not baseline:
                continue
            new_options = [option for option in space if option not in self._proven]
            for group in [option for option in space if option.is_config_group]:
                self._prove_group(group)
            self._prove_values([option for option in new_options if not option.is_config_group])
            self._prove_effects([option for option in new_options if option not in self.reasons], baseline)
            self._proven |= draft.search_space
            if draft.search_space.keys() == space.keys():
                return baseline
        draft.search_space = {option: self._proven[option] for option in self._proven if option in draft.search_space}
        return self._prove_baseline() if draft.search_space else None

    def _reject_option(self, option: ScriptOption, reason: str) -> None:
        self.reasons[option] = reason
        self.draft.search_space.pop(option, None)

    def _prove_baseline(self) -> ProbeResult | None:
        """Apply the first layout under which the baseline is right. If none is, reject the options that cause that."""
        draft = self.draft
        for index, apply_layout in enumerate(self.layouts):
            apply_layout(draft)
            result = self.prober.run_baseline(draft)
            if result.unreached_options:
                for option in result.unreached_options:
                    self._reject_option(option, "a value that is passed for it does not reach the script")
                return None
            if not result.error:
                del self.layouts[:index]
                return result

        if self.prober.run_typed_command(draft).error:
            raise HpoError(f"The command works by itself, but not as a trial: {result.describe_failure()}")
        accepted: dict[ScriptOption, Declaration] = {}
        for option, declaration in list(draft.search_space.items()):
            result = self.prober.run_baseline(replace(draft, search_space={**accepted, option: declaration}))
            if result.error:
                self._reject_option(option, f"with its own value passed, {result.error}")
            else:
                accepted[option] = declaration
        return None

    def _prove_group(self, group: ScriptOption) -> None:
        """Probe each choice of the config `group` with no other parameter, and restrict those to the suitable ones."""
        draft = self.draft
        declaration = draft.search_space[group]
        group_draft = replace(draft, search_space={group: declaration})
        values_by_choice = {}
        for choice in declaration["values"]:
            result = self.prober.run_changes(group_draft, {group: choice})
            if choice == group.default or not result.error:
                values_by_choice[choice] = result.option_values
            else:
                self.notes.append(f"{group.manifest_key} is narrowed: with {choice}, the script {result.error}")
        if len(values_by_choice) < 2:
            self._reject_option(group, "no other choice works")
            return
        draft.search_space[group] = declaration | {"values": list(values_by_choice)}
        for option, other_declaration in draft.search_space.items():
            if option is not group and option.source == group.source:
                choices = find_active_choices(option, other_declaration, values_by_choice)
                draft.conditions.setdefault(option, {})[group] = choices

    def _prove_values(self, options: list[ScriptOption]) -> None:
        """Probe each choice and each bound of `options`, as many together as work together."""
        space = self.draft.search_space
        probed_values: dict[ScriptOption, list[Any]] = {option: [] for option in options}
        while True:
            # Removing a value may expose another extreme, so the next values are chosen anew each time.
            changes = {}
            for option in filter(space.__contains__, options):
                values = [value for value in _list_probe_values(space[option]) if value not in probed_values[option]]
                if values:
                    changes[option] = values[0]
                    probed_values[option].append(values[0])
            if not changes:
                return
            if not self._is_working(changes):
                self._remove_failing_values(changes)

    def _remove_failing_values(self, changes: Changes) -> None:
        """Add `changes` one by one, and remove from the search space each value with which the trial then fails."""
        space = self.draft.search_space
        working: dict[ScriptOption, Any] = {}
        for option, value in changes.items():
            if option in space and self._is_working({**working, option: value}):
                working[option] = value
            elif option in space:
                self._remove_value(option, value, working)
            working = {other: working[other] for other in working if other in space}

    def _is_working(self, changes: Changes) -> bool:
        """Return whether a trial with `changes` starts. Reject the options whose value does not reach the script."""
        result = self.prober.run_changes(self.draft, changes)
        for option in result.unreached_options:
            self._reject_option(option, "a value that is passed for it does not reach the script")
        return not (result.error or result.unreached_options)

    def _remove_value(self, option: ScriptOption, value: Any, context: Changes) -> None:
        """Shrink the declaration of `option`, whose `value` fails together with the changes in `context`."""
        declaration = dict(self.draft.search_space[option])
        error = self.prober.run_changes(self.draft, {**context, option: value}).error
        default = declaration["default"]
        if "values" in declaration:
            declaration["values"] = [other for other in declaration["values"] if other != value]
            is_constant = len(declaration["values"]) < 2
        else:
            bounds = _iter_closer_bounds(declaration, value)
            results = ((bound, self.prober.run_changes(self.draft, {**context, option: bound})) for bound in bounds)
            bound = next((bound for bound, result in results if not result.error), default)
            declaration["min" if value < default else "max"] = bound
            is_constant = declaration["min"] == declaration["max"]
        failure = f"with {format_short_value(value)}, the script {error}"
        if is_constant:
            self._reject_option(option, failure)
        else:
            self.draft.search_space[option] = declaration
            self.notes.append(f"{option.manifest_key} is narrowed: {failure}")

    def _prove_effects(self, options: list[ScriptOption], baseline: ProbeResult) -> None:
        """Reject those of `options` under whose every probed value the script reports exactly the `baseline`."""
        self._effect_deadline = min(self._effect_deadline, time.monotonic() + self.effect_seconds)
        for option in options:
            may_act_late = option.is_requested or _LATE_EFFECT_PATTERN.search(option.normalized_name)
            # An agent's reward varies before it has begun to learn.
            has_trained = baseline.has_progressed and not self.draft.objective.is_reward
            acts_early = has_trained and not may_act_late
            has_time = is_learning_rate(option) or time.monotonic() < self._effect_deadline
            if not has_time or not (self.prober.runs_to_completion or acts_early):
                continue
            values = _list_probe_values(self.draft.search_space[option])
            results = (self.prober.run_changes(self.draft, {option: value}) for value in values)
            if all(result.has_same_reports(baseline) for result in results):
                self._reject_option(option, "changing it changes nothing that the script reports")


def _list_probe_values(declaration: Declaration) -> list[Any]:
    """Return the values that show whether all of `declaration` works, apart from its default. The largest is first."""
    values = declaration.get("values") or [declaration["min"], declaration["max"]]
    values = [value for value in values if not are_values_equal(value, declaration["default"])]
    if all(map(is_number, values)):
        values.sort(reverse=True)
        return [values[0], values[-1]] if len(values) > _MAX_LISTED_PROBES else values
    return values


def _iter_closer_bounds(declaration: Declaration, bound: float) -> Iterator[float]:
    """Yield bounds that each halve the distance from `bound` to the default, on the scale of `declaration`."""
    default = declaration["default"]
    for _ in range(_MAX_BOUND_RETRIES):
        bound = math.sqrt(bound * default) if declaration.get("log") is True else (bound + default) / 2
        bound = round(bound) if declaration.get("type") == "int" else float(f"{bound:.3g}")
        if declaration["min"] < bound < declaration["max"] and bound != default:
            yield bound
