"""Describe the regions of the search space in which trials fail, and recommend excluding them."""

import math
import os
from collections.abc import Iterator
from itertools import compress, permutations
from typing import Any

import numpy as np

from hpo_cli.core.errors import UsageError
from hpo_cli.core.expressions import Expression
from hpo_cli.core.formatting import format_short_value, format_yaml_value
from hpo_cli.core.parameter import Parameter
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.manifest.loading import load_manifest_file
from hpo_cli.manifest.resume_compatibility import iter_differences
from hpo_cli.manifest.schema import Manifest
from hpo_cli.report.advice.base import Advice, format_run_command
from hpo_cli.report.advice.failure_rules import (
    INVERSE_SIGNIFICANCE_LEVEL,
    MIN_FAILURE_COUNT,
    Condition,
    Mask,
    find_failure_rule,
    get_region,
)
from hpo_cli.running.sources import find_base
from hpo_cli.store.run_dir import Run

_CONSTRAINT_TEMPLATES = ("{} % {} == 0", "{} <= {}", "{} < {}")
_MAX_PAIRED_PARAMETERS = 20
_MAX_REGIONS = 3
_EXCLUSION_MARGIN = 0.002  # In encoded coordinates, where a parameter's range is [0, 1].


def detect_failure_regions(run: Run) -> Iterator[Advice]:
    """Yield a description of each region in which the current trials of `run` fail significantly often.

    A constraint between two parameters that separates the failures exactly takes precedence. Otherwise the
    regions are found by sequential covering: each is the best rule for the trials outside the earlier ones.
    """
    space = run.manifest.space
    trials = [trial for trial in run.history.trials if trial.is_current and trial.state is not TrialState.CANCELLED]
    is_failed = np.array([trial.state is TrialState.FAILED for trial in trials])
    if is_failed.sum() < MIN_FAILURE_COUNT or is_failed.all():
        return
    if advice := _infer_parameter_constraint(run, trials):
        yield advice
        return

    points = np.array([space.encode(trial.params) for trial in trials])
    is_included = np.ones(len(trials), dtype=bool)
    for _ in range(_MAX_REGIONS):
        rule = find_failure_rule(space, points, is_failed, is_included)
        if not rule:
            return
        yield _describe_region(run, trials, is_failed, rule)
        is_included &= ~get_region(rule)


def _describe_region(run: Run, trials: list[Trial], is_failed: Mask, rule: list[Condition]) -> Advice:
    """Return the advice about those of `trials` that satisfy `rule`."""
    is_inside = get_region(rule)
    failed_inside = is_failed[is_inside]
    failed_outside = is_failed[~is_inside]
    clauses = [
        (condition.parameter, condition.relation, trials[condition.threshold_index].params[condition.parameter.name])
        for condition in rule
    ]
    description = " and ".join(
        f"{parameter.name} {relation} {format_short_value(threshold)}" for parameter, relation, threshold in clauses
    )
    text = (
        f"Failures cluster where {description}: {failed_inside.sum()} of {len(failed_inside)} trials failed there, "
        f"and {failed_outside.sum()} of {len(failed_outside)} elsewhere."
    )
    # A region in which any trial succeeded contains valid values, so it is not excluded.
    command = None
    if failed_inside.all() and len(clauses) == 1:
        command = _build_new_run_command(run, _build_exclusion_override(*clauses[0]))
    elif failed_inside.all():
        constraint = " or ".join(_format_negation(*clause) for clause in clauses)
        command = _build_new_run_command(run, _build_constraint_override(run, constraint))
    if command:
        text += " A new run can leave that out:"
    incumbent = run.history.incumbent
    contains_best = incumbent is not None and incumbent in compress(trials, is_inside)
    return Advice(text, command, tuple(parameter.name for parameter, _, _ in clauses), forbids_widening=contains_best)


def _format_negation(parameter: Parameter, relation: str, threshold: Any) -> str:
    """Return an expression that is false wherever `parameter` has `relation` to `threshold`."""
    name = _quote_name(parameter.name)
    if relation == "is" or parameter.level_count:
        operator = {"is": "!=", ">=": "<", "<=": ">"}[relation]
        return f"{name} {operator} {format_yaml_value(threshold)}"
    operator, direction = ("<", -1) if relation == ">=" else (">", 1)
    return f"{name} {operator} {_move_threshold(parameter, threshold, direction)!r}"


def _build_constraint_override(run: Run, constraint: str) -> str:
    return f"constraints={format_yaml_value([*run.manifest.constraints, constraint])}"


def _infer_parameter_constraint(run: Run, trials: list[Trial]) -> Advice | None:
    """Find a constraint on two numeric parameters that exactly the failed `trials` violate."""
    failed_configs = [trial.params for trial in trials if trial.state is TrialState.FAILED]
    other_configs = [trial.params for trial in trials if trial.state is not TrialState.FAILED]
    numeric_names = [parameter.name for parameter in run.manifest.space.parameters if parameter.kind != "category"]
    name_pairs = list(permutations(numeric_names[:_MAX_PAIRED_PARAMETERS], 2))
    hypothesis_count = len(_CONSTRAINT_TEMPLATES) * len(name_pairs)
    # A given constraint separates the failures by chance with probability 1 / labeling_count.
    labeling_count = math.comb(len(trials), len(failed_configs))
    if labeling_count < INVERSE_SIGNIFICANCE_LEVEL * hypothesis_count:
        return None
    for template in _CONSTRAINT_TEMPLATES:
        for names in name_pairs:
            constraint = Expression(template.format(*map(_quote_name, names)))
            if any(map(constraint.is_satisfied, failed_configs)):
                continue
            if all(map(constraint.is_satisfied, other_configs)):
                text = f"All {len(failed_configs)} failed trials violate `{constraint.text}`, and no other does."
                command = _build_new_run_command(run, _build_constraint_override(run, constraint.text))
                if command:
                    text += " A new run can require it:"
                return Advice(text, command, names)
    return None


def _quote_name(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"


def _build_exclusion_override(parameter: Parameter, relation: str, threshold: Any) -> str:
    """Return the narrowest override that excludes the values of `parameter` with `relation` to `threshold`."""
    if parameter.values:
        level = parameter.get_level(threshold)
        values_below = parameter.values[:level] if relation != "<=" else ()
        values_above = parameter.values[level + 1 :] if relation != ">=" else ()
        return f"search_space.{parameter.name}.values={format_yaml_value([*values_below, *values_above])}"
    key, direction = ("max", -1) if relation == ">=" else ("min", 1)
    if parameter.level_count:
        bound = parameter.get_value(parameter.get_level(threshold) + direction)
    else:
        bound = _move_threshold(parameter, threshold, direction)
    return f"search_space.{parameter.name}.{key}={format_yaml_value(bound)}"


def _move_threshold(parameter: Parameter, threshold: float, direction: int) -> float:
    """Return a rounded value of the continuous `parameter` that is slightly past `threshold` in `direction`."""
    exact_value = parameter.decode(parameter.encode(threshold) + direction * _EXCLUSION_MARGIN)
    return float(f"{exact_value:.6g}")


def _build_new_run_command(run: Run, override: str) -> str | None:
    """Return the command that starts a new run from the manifest of `run` with `override` applied.

    A new run is needed because a run's search space cannot be narrowed. Return None if the manifest
    file cannot reproduce the run, or if the result is invalid, as when another key refers to an
    excluded value.
    """
    file_name = run.history.launches[-1].manifest_location["file"]
    if not file_name:
        return None
    path = find_base(run) / file_name
    try:
        overrides = _derive_overrides(load_manifest_file(path).manifest, run.manifest)
        if load_manifest_file(path, overrides).manifest.to_dict() != run.manifest.to_dict():
            return None
        overrides.append(override)
        load_manifest_file(path, overrides)
    except UsageError:
        return None
    return format_run_command(os.path.relpath(path), overrides)


def _derive_overrides(file_manifest: Manifest, run_manifest: Manifest) -> list[str]:
    """Return the `key=value` overrides that turn `file_manifest` into `run_manifest`."""
    overrides = []
    for key_path, _, value in iter_differences(file_manifest.to_dict(), run_manifest.to_dict(), absent=None):
        dotted_key = ".".join(map(str, key_path))
        is_verbatim = key_path == ("trial", "command") and isinstance(value, str)
        overrides.append(f"{dotted_key}={value if is_verbatim else format_yaml_value(value)}")
    return overrides
