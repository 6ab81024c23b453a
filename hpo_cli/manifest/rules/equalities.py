"""The rule that an equality constraint on continuous parameters must be linear."""

from collections.abc import Iterator

import numpy as np

from hpo_cli.core.expressions import Expression, ExpressionError, InactiveParameterError
from hpo_cli.core.parameter import Params
from hpo_cli.manifest.diagnostics import Diagnostic
from hpo_cli.manifest.schema import Manifest

_SAMPLE_COUNT = 50
_FIX = "compute one parameter from the others with `expr`, give them a `step`, or write a range with <="


def check_equalities(manifest: Manifest) -> Iterator[Diagnostic]:
    """Reject each parameter constraint with an equality on continuous parameters that cannot be searched."""
    space = manifest.space
    for constraint in space.constraints:
        path = ("constraints", manifest.constraints.index(constraint.text))
        if constraint.has_nested_equality(space.continuous_names):
            message = "an equality on floats must be a constraint of its own, without `or`, `if` or `in`"
            yield Diagnostic(path, f"{message}; make them conditional with `when`, {_FIX}")
        elif constraint in space.equality_constraints:
            points = np.random.default_rng(0).random((_SAMPLE_COUNT, len(space)))
            if any(_is_nonlinear(manifest, constraint, space.decode_point(point)) for point in points):
                yield Diagnostic(path, f"an equality on floats must be linear, as in a + 2 * b == 1; {_FIX}")


def _is_nonlinear(manifest: Manifest, constraint: Expression, params: Params) -> bool:
    """Return whether `constraint` has a value at `params`, but none with variables for its continuous parameters."""
    space = manifest.space
    try:
        constraint.evaluate_equalities(manifest.trial.args | params, space.continuous_names)
    except ExpressionError, InactiveParameterError:
        return False
    variables = [name for name in space.axis_by_name if name in space.continuous_names and name in params]
    try:
        constraint.evaluate_equalities(space.bind_variables(params, variables), space.continuous_names)
    except ExpressionError, InactiveParameterError:
        return True
    return False
