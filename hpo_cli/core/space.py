"""The search space: parameters, their conditions and constraints, and the mapping to the unit cube.

A *point* is an array with a coordinate in [0, 1] for each searched parameter, and NaN for an
inactive one. A *configuration* (`params`) maps the names of the active parameters to their values.
"""

import contextlib
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import TopologicalSorter
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpo_cli.core.expressions import Expression, ExpressionError, InactiveParameterError
from hpo_cli.core.feasible_region import FeasibleRegion
from hpo_cli.core.linear_equalities import LinearForm, project_values
from hpo_cli.core.parameter import Array, Parameter, Params

_RANDOM_SAMPLE_COUNT = 200


@dataclass(frozen=True)
class Violation:
    """One reason why a configuration is infeasible."""

    source: DerivedParameter | Expression
    """The derived parameter that has no value, or the violated constraint."""
    message: str


@dataclass(frozen=True)
class DerivedParameter:
    """A parameter that is computed from others."""

    name: str
    expression: Expression
    when: Mapping[str, Sequence[Any]] = field(default_factory=dict)


class SearchSpace:
    """A conditional, constrained search space. Raises `graphlib.CycleError` for cyclic dependencies.

    Args:
        parameters: The searched parameters in the manifest's order, one for each axis.
        derived: The parameters that are computed from others.
        constraints: The parameter constraints.
        constants: Further names to which expressions may refer.
    """

    def __init__(
        self,
        parameters: Sequence[Parameter],
        derived: Sequence[DerivedParameter] = (),
        constraints: Sequence[Expression] = (),
        constants: Mapping[str, Any] | None = None,
    ) -> None:
        self.parameters = tuple(parameters)
        self.constraints = constraints
        self._constants = constants or {}
        self.derived = _sort_derived_parameters(derived)
        """The derived parameters, each after those that it refers to."""
        self.axis_by_name = {parameter.name: axis for axis, parameter in enumerate(parameters)}
        sorter = TopologicalSorter({parameter.name: parameter.when for parameter in parameters})
        self.topological_order = tuple(self[name] for name in sorter.static_order())
        """The searched parameters, each after those that it is conditional on."""
        all_parameters: list[Parameter | DerivedParameter] = [*parameters, *derived]
        self._conditions = {parameter.name: self._encode_condition(parameter) for parameter in all_parameters}
        self._discrete_or_conditional = [
            parameter for parameter in self.topological_order if parameter.level_count is not None or parameter.when
        ]

    def __len__(self) -> int:
        return len(self.parameters)

    def __getitem__(self, name: str) -> Parameter:
        return self.parameters[self.axis_by_name[name]]

    def extend_with_parameters(self, parameters: Sequence[Parameter]) -> SearchSpace:
        """Return a copy of this space with `parameters` appended."""
        return SearchSpace([*self.parameters, *parameters], self.derived, self.constraints, self._constants)

    @property
    def is_finite(self) -> bool:
        return all(parameter.level_count is not None for parameter in self.parameters)

    @cached_property
    def categorical_mask(self) -> NDArray[np.bool_]:
        """Whether each axis is unordered."""
        return np.array([parameter.kind == "category" for parameter in self.parameters], dtype=bool)

    @cached_property
    def log_scale_mask(self) -> NDArray[np.bool_]:
        """Whether each axis is a log-scaled float. Such ranges tend to be wide, with an interior optimum."""
        mask = [parameter.kind == "float" and (parameter.log or parameter.reverse) for parameter in self.parameters]
        return np.array(mask, dtype=bool)

    @cached_property
    def cell_widths(self) -> Array:
        """The mean width of a level's cell on each axis, or 0 on a continuous axis."""
        return np.array([1 / parameter.level_count if parameter.level_count else 0.0 for parameter in self.parameters])

    @cached_property
    def feasible_regions(self) -> list[FeasibleRegion]:
        """One region for each group of parameters that constraints and derived parameters couple."""
        if not self.constraints:
            return []
        name_sets = [{derived.name} for derived in self.derived]
        name_sets += [constraint.names for constraint in self.constraints]
        groups: list[set[str]] = []
        for names in name_sets:
            dependencies = self._find_dependencies(names)
            overlapping_groups = [group for group in groups if group & dependencies]
            groups = [group for group in groups if not group & dependencies]
            groups.append(dependencies.union(*overlapping_groups))
        return [self._build_region(group) for group in groups]

    @cached_property
    def continuous_names(self) -> set[str]:
        """The continuous parameters, and the derived ones that vary continuously with them."""
        names = {parameter.name for parameter in self.parameters if parameter.level_count is None}
        for derived in self.derived:
            if derived.expression.continuous_inputs & names:
                names.add(derived.name)
        return names

    @cached_property
    def equality_constraints(self) -> list[Expression]:
        """The constraints that require an equality on continuous parameters."""
        return [item for item in self.constraints if item.has_required_equality(self.continuous_names)]

    @cached_property
    def _equality_parameters(self) -> list[Parameter]:
        """The continuous parameters on which `equality_constraints` depend."""
        names = self._find_dependencies({name for item in self.equality_constraints for name in item.names})
        return [parameter for parameter in self.parameters if parameter.name in names & self.continuous_names]

    def is_active(self, parameter: Parameter | DerivedParameter, params: Params) -> bool:
        """Return whether `params`, which holds only active parameters, meets the condition of `parameter`."""
        return not parameter.when or all(
            parent in params and self[parent].get_level(params[parent]) in activating_levels
            for parent, activating_levels in self._conditions[parameter.name].items()
        )

    def encode(self, params: Params) -> Array:
        """Map the configuration `params` to a point."""
        coordinates = [
            parameter.encode(params[parameter.name]) if parameter.name in params else math.nan
            for parameter in self.parameters
        ]
        return np.array(coordinates)

    def decode_point(self, point: Array, fixed_params: Mapping[str, Any] | None = None) -> Params:
        """Map `point` to a trial's final configuration, including derived parameters.

        An active parameter that is in `fixed_params` takes its value from there instead. The others are moved
        onto the plane of the equality constraints.
        """
        coordinates = point.tolist()
        params: Params = {}
        for parameter in self.topological_order:
            if not self.is_active(parameter, params):
                continue
            name = parameter.name
            if fixed_params and name in fixed_params:
                params[name] = fixed_params[name]
            else:
                params[name] = parameter.decode(coordinates[self.axis_by_name[name]])
        return self.project_config(self._add_derived_params(params), fixed_params or ())

    def project_config(self, params: Params, fixed_names: Container[str]) -> Params:
        """Return `params` moved onto the plane of the equality constraints, without changing `fixed_names`.

        The result is infeasible if the other parameters cannot satisfy them.
        """
        parameters = [
            item for item in self._equality_parameters if item.name in params and item.name not in fixed_names
        ]
        if not parameters:
            return params
        if all(constraint.is_satisfied({**self._constants, **params}) for constraint in self.equality_constraints):
            return params
        names = [parameter.name for parameter in parameters]
        bindings = self.bind_variables(params, names)
        differences = []
        for constraint in self.equality_constraints:
            with contextlib.suppress(InactiveParameterError, ExpressionError):
                differences += constraint.evaluate_equalities(bindings, self.continuous_names)
        equations = [difference.terms for difference in differences if isinstance(difference, LinearForm)]
        if not equations:
            return params
        lows, highs = np.array([(parameter.low, parameter.high) for parameter in parameters], dtype=float).T
        values = project_values(np.array(equations), [params[name] for name in names], lows, highs)
        return self._add_derived_params(params | dict(zip(names, values.tolist(), strict=True)))

    def bind_variables(self, params: Params, names: Sequence[str]) -> dict[str, Any]:
        """Return the bindings of `params`, with a `LinearForm` for each of `names` and for what is linear in them."""
        variables = map(LinearForm, np.eye(len(names), len(names) + 1))
        return {**self._constants, **self._add_derived_params(params | dict(zip(names, variables, strict=True)))}

    def iter_violations(self, params: Params) -> Iterator[Violation]:
        """Yield each undefined derived parameter and violated constraint of `params`."""
        bindings = {**self._constants, **params}
        for derived in self.derived:
            if derived.name not in params and self.is_active(derived, params):
                try:
                    derived.expression(bindings)
                except InactiveParameterError:
                    continue
                except ExpressionError as error:
                    yield Violation(derived, f"{derived.name} has no value: {error}")
        for constraint in self.constraints:
            if not constraint.is_satisfied(bindings):
                yield Violation(constraint, f"it violates `{constraint.text}`")

    def is_feasible(self, params: Params) -> bool:
        if not (self.derived or self.constraints):
            return True
        return next(self.iter_violations(params), None) is None

    def sample_feasible_configs(
        self, rng: np.random.Generator, fixed_params: Mapping[str, Any] | None = None
    ) -> Iterator[Params]:
        """Yield up to a few hundred feasible configurations that agree with `fixed_params`.

        They come first from rejection sampling, and then from repairing random points.
        """
        for _ in range(_RANDOM_SAMPLE_COUNT):
            params = self.decode_point(rng.random(len(self)), fixed_params)
            if self.is_feasible(params):
                yield params
        if not self.feasible_regions:
            return
        points = rng.random((_RANDOM_SAMPLE_COUNT, len(self)))
        for name, value in (fixed_params or {}).items():
            points[:, self.axis_by_name[name]] = self[name].encode(value)
        for point in self.repair_points(points):
            params = self.decode_point(point, fixed_params)
            if self.is_feasible(params):
                yield params

    def sample_latin_hypercube(self, count: int, rng: np.random.Generator) -> Array:
        """Sample `count` rows of the unit cube, with one in each of `count` strata of every axis."""
        strata = rng.permuted(np.tile(np.arange(count), (len(self), 1)), axis=1).T
        return np.asarray((strata + rng.random(strata.shape)) / count)

    def snap_points(self, points: Array) -> Array:
        """Clip `points` to the unit cube, round discrete coordinates, and set inactive ones to NaN.

        `points` must contain no NaN, and is not modified.
        """
        points = np.minimum(np.maximum(points, 0.0), 1.0)
        levels_by_name: dict[str, Array] = {}
        for parameter in self._discrete_or_conditional:
            column = points[:, self.axis_by_name[parameter.name]]
            for parent, activating_levels in self._conditions[parameter.name].items():
                column[~np.isin(levels_by_name[parent], list(activating_levels))] = np.nan
            if parameter.level_count is not None:
                levels = parameter.decode_levels(column)
                levels_by_name[parameter.name] = levels
                column[:] = parameter.encode_levels(levels)
        return points

    def repair_points(self, points: Array) -> Array:
        """Move each infeasible row of `points` to a nearby feasible one, and then apply `snap_points`."""
        points = np.minimum(np.maximum(points, 0.0), 1.0)
        self._project_points(points)
        for region in self.feasible_regions:
            region.repair_points(points)
        return self.snap_points(points)

    def _project_points(self, points: Array) -> None:
        """Move each row of `points`, in place, onto the plane of the equality constraints."""
        if not self.equality_constraints:
            return
        for point, coordinates in zip(points, np.nan_to_num(points, nan=0.5), strict=True):
            params = self.decode_point(coordinates)
            for parameter in self._equality_parameters:
                if parameter.name in params:
                    point[self.axis_by_name[parameter.name]] = parameter.encode(params[parameter.name])

    def iter_grid(self) -> Iterator[Params]:
        """Yield each configuration of a finite space once, feasible or not.

        The levels form a mixed-radix counter that skips the digits of inactive parameters.
        """
        levels = [0] * len(self)
        while True:
            params: Params = {}
            for parameter, level in zip(self.topological_order, levels, strict=True):
                if self.is_active(parameter, params):
                    params[parameter.name] = parameter.get_value(level)
            yield self._add_derived_params(params)
            for index in reversed(range(len(levels))):
                parameter = self.topological_order[index]
                if parameter.name in params and levels[index] + 1 < (parameter.level_count or 1):
                    levels[index] += 1
                    break
                levels[index] = 0
            else:
                return

    def count_configs(self, limit: int = 5_000) -> int | None:
        """Count the feasible configurations.

        Return None if the space is infinite, or if counting would enumerate over `limit` of them.
        """
        if not self.is_finite:
            return None
        if self.constraints:
            configs = list(islice(self.iter_grid(), limit + 1))
            return sum(map(self.is_feasible, configs)) if len(configs) <= limit else None

        # Only conditional parameters and their parents need enumerating; the others are factors.
        coupled_names: set[str] = set()
        for parameter in self.parameters:
            if parameter.when:
                coupled_names.update([parameter.name, *parameter.when])
        coupled_space = SearchSpace([parameter for parameter in self.parameters if parameter.name in coupled_names])
        coupled_count = sum(1 for _ in islice(coupled_space.iter_grid(), limit + 1))
        if coupled_count > limit:
            return None
        independent_count = math.prod(
            parameter.level_count or 1 for parameter in self.parameters if parameter.name not in coupled_names
        )
        return coupled_count * independent_count

    def _encode_condition(self, parameter: Parameter | DerivedParameter) -> dict[str, set[int]]:
        """Return the levels of each parent that activate `parameter`."""
        return {
            parent: {self[parent].get_level(value) for value in values} for parent, values in parameter.when.items()
        }

    def _add_derived_params(self, params: Params) -> Params:
        """Return `params` in the manifest's order, followed by each derived parameter that is defined."""
        params = {name: params[name] for name in self.axis_by_name if name in params}
        for derived in self.derived:
            with contextlib.suppress(InactiveParameterError, ExpressionError):
                if self.is_active(derived, params):
                    params[derived.name] = derived.expression({**self._constants, **params})
        return params

    def _find_dependencies(self, names: set[str]) -> set[str]:
        """Return the parameters in `names`, and all that they are transitively derived from or conditional on."""
        direct_dependencies = {parameter.name: set(parameter.when) for parameter in self.parameters}
        direct_dependencies |= {derived.name: {*derived.when, *derived.expression.names} for derived in self.derived}
        visited: set[str] = set()
        stack = list(names)
        while stack:
            name = stack.pop()
            if name in direct_dependencies and name not in visited:
                visited.add(name)
                stack.extend(direct_dependencies[name])
        return visited

    def _build_region(self, names: set[str]) -> FeasibleRegion:
        """Build the feasible region of the subspace with the parameters in `names`."""
        constraints = [
            constraint
            for constraint in self.constraints
            if constraint.names & names or not self._find_dependencies(constraint.names)
        ]
        parameters = [parameter for parameter in self.parameters if parameter.name in names]
        derived_parameters = [derived for derived in self.derived if derived.name in names]
        subspace = SearchSpace(parameters, derived_parameters, constraints, self._constants)
        axes = [self.axis_by_name[parameter.name] for parameter in parameters]
        return FeasibleRegion(axes, parameters, subspace._count_violations, subspace._project_points)

    def _count_violations(self, coordinates: Sequence[float]) -> int:
        params = self.decode_point(np.array(coordinates))
        return len(list(self.iter_violations(params)))


def _sort_derived_parameters(derived_parameters: Sequence[DerivedParameter]) -> list[DerivedParameter]:
    """Sort `derived_parameters` topologically by the names in their expressions."""
    by_name = {derived.name: derived for derived in derived_parameters}
    dependencies = {derived.name: sorted(derived.expression.names & by_name.keys()) for derived in derived_parameters}
    return [by_name[name] for name in TopologicalSorter(dependencies).static_order()]
