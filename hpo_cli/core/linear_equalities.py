"""Linear equality constraints on continuous parameters, which no random point would satisfy.

An equality is evaluated with a `LinearForm` bound to each continuous parameter, which yields its coefficients.
"""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from hpo_cli.core.parameter import Array

_RELATIVE_TOLERANCE = 1e-14


class LinearForm:
    """An affine function of n variables. `terms` holds their n coefficients, and then the constant.

    Any operation whose result would not be affine raises TypeError.
    """

    def __init__(self, terms: Array) -> None:
        self.terms = terms

    def __add__(self, other: LinearForm | float) -> LinearForm:
        if isinstance(other, LinearForm):
            return LinearForm(self.terms + other.terms)
        return LinearForm(np.append(self.terms[:-1], self.terms[-1] + _require_number(other)))

    def __mul__(self, other: float) -> LinearForm:
        return LinearForm(self.terms * _require_number(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: float) -> LinearForm:
        return self * (1 / _require_number(other))

    def __pos__(self) -> LinearForm:
        return self

    def __neg__(self) -> LinearForm:
        return self * -1

    def __sub__(self, other: LinearForm | float) -> LinearForm:
        return self + -other

    def __rsub__(self, other: float) -> LinearForm:
        return -self + other

    def __bool__(self) -> NoReturn:
        raise TypeError("the truth value of a variable is not linear")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("a comparison of a variable is not linear")


def _require_number(value: object) -> float:
    if not isinstance(value, int | float):
        raise TypeError("the operand is not a constant")
    return value


def project_values(equations: Array, values: Sequence[float], lows: Array, highs: Array) -> Array:
    """Move `values`, between `lows` and `highs`, to where each row of `equations` is 0.

    A row is the `terms` of a `LinearForm`. Values that satisfy the equations are unchanged. If no solution is
    found within the bounds, the result violates an equation.
    """
    coefficients, constants = equations[:, :-1], equations[:, -1]
    point = np.array(values, dtype=float)

    def is_solved() -> bool:
        tolerances = _RELATIVE_TOLERANCE * (np.abs(coefficients) @ np.abs(point))
        return bool((np.abs(coefficients @ point + constants) <= tolerances).all())

    # Each variable moves in proportion to its distance from the bound ahead. This rescales weights that sum to
    # too much, whereas an orthogonal projection would set most of them to 0.
    for row, constant in zip(coefficients, constants, strict=True):
        if is_solved():
            return point
        residual = row @ point + constant
        direction = np.where(row == 0, 0.0, np.where(row * residual > 0, lows, highs) - point)
        if slope := row @ direction:
            point = np.clip(point - residual / slope * direction, lows, highs)

    # Equations that share variables are solved jointly. A variable that crosses a bound is held there.
    scales = highs - lows
    for _ in range(len(point) + 1):
        if is_solved():
            break
        step = np.linalg.lstsq(coefficients * scales, coefficients @ point + constants)[0]
        target = point - scales * step
        point = np.clip(target, lows, highs)
        scales = np.where(point == target, scales, 0.0)
    return point
