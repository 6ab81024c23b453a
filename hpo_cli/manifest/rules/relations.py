"""Rules that relate parameters: derived parameters, constraints, and the feasibility of initial configurations."""

from collections.abc import Iterator
from difflib import get_close_matches
from graphlib import CycleError
from typing import Any

import numpy as np

from hpo_cli.core.expressions import Expression, ExpressionError, InactiveParameterError
from hpo_cli.core.space import DerivedParameter, SearchSpace
from hpo_cli.manifest.diagnostics import Diagnostic, KeyPath, suggest_choice
from hpo_cli.manifest.rules.equalities import check_equalities
from hpo_cli.manifest.rules.parameters import describe_out_of_domain
from hpo_cli.manifest.schema import Manifest, coerce_quoted_number

_MIN_TYPO_SIMILARITY = 0.8
_VIOLATION_SAMPLE_COUNT = 200


def check_relations(manifest: Manifest, is_space_valid: bool) -> Iterator[Diagnostic]:
    """Check every expression. If they pass and `is_space_valid`, also check feasibility by sampling."""
    expression_by_path: dict[KeyPath, str] = {
        ("search_space", name, "expr"): config.expr for name, config in manifest.search_space.items() if config.expr
    }
    expression_by_path |= {("constraints", index): text for index, text in enumerate(manifest.constraints)}
    diagnostics: list[Diagnostic] = []
    for path, text in expression_by_path.items():
        diagnostics += _check_expression(manifest, path, text)
    yield from diagnostics
    if not diagnostics and is_space_valid and (expression_by_path or manifest.first_trials):
        yield from _check_feasibility(manifest)


def check_partial_config(manifest: Manifest, path: KeyPath, params: dict[str, Any]) -> Iterator[Diagnostic]:
    """Yield errors, located under `path`, if no feasible configuration has the values in `params`."""
    space = manifest.space
    diagnostics = []
    for name, value in params.items():
        if name not in space.axis_by_name:
            hint = suggest_choice(name, space.axis_by_name)
            diagnostics.append(Diagnostic((*path, name), f"is not a searched parameter; {hint}"))
        elif not space[name].contains_value(coerce_quoted_number(space[name], value)):
            diagnostics.append(Diagnostic((*path, name), describe_out_of_domain(value, space[name])))
    if diagnostics:
        yield from diagnostics
        return
    fixed_params = manifest.normalize_partial_config(params)
    active_params = space.decode_point(_get_center_point(space), fixed_params)
    for name in params.keys() - active_params.keys():
        yield Diagnostic((*path, name), f"is made inactive by {' and '.join(space[name].when)}; remove one of them")
    if violation := _find_violation(space, fixed_params):
        yield Diagnostic(path, f"no trial can have these values: {violation}")


def _check_feasibility(manifest: Manifest) -> Iterator[Diagnostic]:
    """Check that the search space, the defaults and each of `first_trials` have a feasible configuration."""
    try:
        space = manifest.space
    except CycleError as error:
        cycle = error.args[1]
        message = f"is computed from itself ({' -> '.join(cycle)}); change one"
        yield Diagnostic(("search_space", cycle[0], "expr"), message)
        return
    if diagnostics := list(check_equalities(manifest)):
        yield from diagnostics
        return
    if diagnostic := _explain_infeasible_space(manifest):
        yield diagnostic
        return
    if manifest.defaults and (violation := _find_violation(space, manifest.defaults)):
        first_name = next(iter(manifest.defaults))
        yield Diagnostic(("search_space", first_name, "default"), f"no trial can have the defaults: {violation}")
    for index, params in enumerate(manifest.first_trials):
        yield from check_partial_config(manifest, ("first_trials", index), params)


def _check_expression(manifest: Manifest, path: KeyPath, text: str) -> Iterator[Diagnostic]:
    """Check the syntax and the names of the expression `text`. In a constraint, an unknown name may be a metric."""
    try:
        expression = Expression(text)
    except ExpressionError as error:
        yield Diagnostic(path, str(error))
        return
    known_names = [*manifest.search_space, *manifest.trial.args]
    depends_on = (("search_space",), ("trial", "args"), ("objective",))
    for name in sorted(expression.names.difference(known_names)):
        # Without backticks, `batch-size` parses as a subtraction.
        hyphenated_name = next((known for known in known_names if name in known.split("-") and known in text), None)
        if hyphenated_name:
            hint = f"write `{hyphenated_name}` in backticks"
        else:
            hint = f"{suggest_choice(name, known_names)} (text goes in quotes)"

        if path[0] != "constraints" or hyphenated_name:
            message = f"{name} is no parameter or constant; {hint}"
        elif _is_likely_typo(manifest, name, known_names) and f"`{name}`" not in text:
            message = f"{name} is no parameter or constant; {hint}. If it is a metric, put it in backticks"
        elif not manifest.first_objective.metric:
            message = (
                f"{name} is no parameter or constant. If it is a metric, also name objective.metric; if not, {hint}"
            )
        else:
            continue
        yield Diagnostic(path, message, depends_on=depends_on)


def _is_likely_typo(manifest: Manifest, name: str, known_names: list[str]) -> bool:
    """Return whether `name` is more likely a misspelled parameter or an unquoted category than a metric."""
    if any(name == section.metric for section in manifest.objective_sections.values()):
        return False
    if any(name in (config.values or ()) for config in manifest.search_space.values()):
        return True
    lowercase_names = [known.lower() for known in known_names]
    return bool(get_close_matches(name.lower(), lowercase_names, cutoff=_MIN_TYPO_SIMILARITY))


def _explain_infeasible_space(manifest: Manifest) -> Diagnostic | None:
    """Return an error if sampling finds no feasible configuration, located at an expression that always fails."""
    space = manifest.space
    rng = np.random.default_rng(0)
    if next(space.sample_feasible_configs(rng), None) is not None:
        return None
    points = rng.random((_VIOLATION_SAMPLE_COUNT, len(space)))
    first_violations, *other_violations = (list(space.iter_violations(space.decode_point(point))) for point in points)
    for violation in first_violations:
        if not all(violation in violations for violations in other_violations):
            continue
        source = violation.source
        if isinstance(source, DerivedParameter):
            message = f"{violation.message}; correct it, or the ranges that it uses"
            return Diagnostic(("search_space", source.name, "expr"), message)
        message = f"no configuration was found that satisfies it; {_suggest_constraint_fix(manifest, source)}"
        return Diagnostic(("constraints", manifest.constraints.index(source.text)), message)
    message = "no configuration was found that satisfies them all; loosen one, or widen the ranges"
    return Diagnostic(("constraints",), message)


def _suggest_constraint_fix(manifest: Manifest, constraint: Expression) -> str:
    """Return the fix for an unsatisfiable `constraint`, which either raises an error or is too strict."""
    space = manifest.space
    try:
        constraint(manifest.trial.args | space.decode_point(_get_center_point(space)))
    except (ExpressionError, InactiveParameterError) as error:
        return f"correct it ({error})"
    return "loosen it, widen the ranges, or compute one parameter from the others with `expr`"


def _find_violation(space: SearchSpace, fixed_params: dict[str, Any]) -> str | None:
    """Describe why no feasible configuration has `fixed_params`, or return None if sampling finds one."""
    if next(space.sample_feasible_configs(np.random.default_rng(0), fixed_params), None) is not None:
        return None
    params = space.decode_point(_get_center_point(space), fixed_params)
    return next((violation.message for violation in space.iter_violations(params)), "it violates the constraints")


def _get_center_point(space: SearchSpace) -> np.ndarray:
    return np.full(len(space), 0.5)
