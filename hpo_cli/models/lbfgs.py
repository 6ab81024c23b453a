"""L-BFGS (Liu and Nocedal 1989) with a backtracking line search and an evaluation budget.

scipy's L-BFGS-B reaches the same regret, but importing scipy.optimize takes 0.12 s, and a run of 20
short trials needs about 19% more CPU time with it. Its iterates also differ, so a saved run would
not continue with the decisions that it would have made.
"""

from collections.abc import Callable

import numpy as np

from hpo_cli.core.parameter import Array

type _CorrectionPair = tuple[Array, Array, float]
"""A step s, the resulting gradient change y, and the curvature s·y."""

_ARMIJO_COEFFICIENT = 1e-4
_BACKTRACKING_FACTOR = 0.3
_TOLERANCE_NATS = 0.01
_MAX_STEP_NORM = 1.0  # In the infinity norm.
_MIN_CURVATURE = 1e-10
_INITIAL_INVERSE_HESSIAN_SCALE = 0.2


def minimize_lbfgs(objective: Callable[[Array], tuple[float, Array]], x: Array, max_evaluations: int) -> Array:
    """Minimize `objective` from the initial point `x`, in at most `max_evaluations` calls.

    `objective` returns a value in nats and its gradient.
    """
    value, gradient = objective(x)
    corrections: list[_CorrectionPair] = []
    step = _compute_step(gradient, corrections)
    for _ in range(max_evaluations - 1):
        predicted_change = float(gradient @ step)
        if -predicted_change < _TOLERANCE_NATS:
            break
        new_value, new_gradient = objective(x + step)
        if not new_value <= value + _ARMIJO_COEFFICIENT * predicted_change:  # Also rejects NaN.
            step = _BACKTRACKING_FACTOR * step
            continue
        gradient_change = new_gradient - gradient
        curvature = float(step @ gradient_change)
        if curvature > _MIN_CURVATURE:
            corrections.append((step, gradient_change, curvature))
        x = x + step
        value, gradient = new_value, new_gradient
        step = _compute_step(gradient, corrections)
    return x


def _compute_step(gradient: Array, corrections: list[_CorrectionPair]) -> Array:
    """Return the quasi-Newton step for `gradient`, scaled down to at most `_MAX_STEP_NORM`.

    This is the two-loop recursion (Nocedal and Wright 2006, algorithm 7.4).
    """
    step = -gradient
    alphas = []
    for s, y, curvature in reversed(corrections):
        alphas.append(s @ step / curvature)
        step = step - alphas[-1] * y
    if corrections:
        _, y, curvature = corrections[-1]
        step = step * (curvature / (y @ y))
    else:
        step = step * _INITIAL_INVERSE_HESSIAN_SCALE
    for (s, y, curvature), alpha in zip(corrections, reversed(alphas), strict=True):
        step = step + (alpha - y @ step / curvature) * s
    return step * (_MAX_STEP_NORM / max(_MAX_STEP_NORM, float(np.abs(step).max())))
