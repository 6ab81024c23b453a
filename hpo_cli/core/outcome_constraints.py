"""Outcome constraints: those that refer to a metric, and so need a trial's result to be evaluated."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hpo_cli.core.expressions import Bindings, Expression, ExpressionError, InactiveParameterError

# A constraint that is not an inequality is encoded as `violation indicator <= 0.5`.
_SATISFIED_OPERANDS = (0.0, 0.5)
_VIOLATED_OPERANDS = (1.0, 0.5)
_MIN_VIOLATION = 1e-12  # Equal operands violate a strict inequality with a difference of 0.


@dataclass(frozen=True)
class OutcomeConstraint:
    """A constraint `expression` and the `metrics` to which it refers."""

    expression: Expression
    metrics: tuple[str, ...]

    @classmethod
    def from_manifest(cls, manifest: Mapping[str, Any]) -> tuple[OutcomeConstraint, ...]:
        """Return the outcome constraints of `manifest`, given as plain data.

        Any name that is neither a parameter nor a constant is a metric.
        """
        input_names = {*manifest.get("search_space", {}), *manifest.get("trial", {}).get("args", {})}
        constraints = []
        for text in manifest.get("constraints", ()):
            expression = Expression(text)
            metrics = expression.names - input_names
            if metrics:
                constraints.append(cls(expression, tuple(sorted(metrics))))
        return tuple(constraints)

    @property
    def text(self) -> str:
        return self.expression.text

    @property
    def comparison_count(self) -> int:
        """The length of the list that `evaluate_comparisons` returns."""
        return len(self.expression.comparisons) or 1

    def compute_violation(self, bindings: Bindings) -> float:
        """Return the summed relative violation: 0 if satisfied, and infinity if `bindings` lacks a metric."""
        if any(math.isnan(bindings.get(metric, math.nan)) for metric in self.metrics):
            return math.inf
        if self.expression.is_satisfied(bindings):
            return 0.0
        violations = []
        for lesser, greater in self.evaluate_comparisons(bindings):
            relative_excess = (lesser - greater) / (max(abs(lesser), abs(greater)) or 1.0)
            violations.append(1.0 if math.isnan(relative_excess) else max(0.0, relative_excess))
        return max(_MIN_VIOLATION, sum(violations))

    def evaluate_comparisons(self, bindings: Bindings) -> list[tuple[float, float]]:
        """Return the (lesser, greater) operands of each inequality, or NaNs if they are undefined.

        Their difference gives a sampler a continuous margin to model. A constraint of any other
        form gives only a binary indicator.
        """
        if not self.expression.comparisons:
            return [_SATISFIED_OPERANDS if self.expression.is_satisfied(bindings) else _VIOLATED_OPERANDS]
        try:
            operands = self.expression.evaluate_comparisons(bindings)
            return [(float(lesser), float(greater)) for lesser, greater in operands]
        except InactiveParameterError, ExpressionError, TypeError, ValueError:
            return [(math.nan, math.nan)] * self.comparison_count
