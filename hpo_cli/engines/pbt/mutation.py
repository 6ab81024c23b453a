"""The initial population, and PBT's explore step: the mutation of a clone's parameters."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, repeat
from typing import Any, Protocol

from numpy.random import Generator

from hpo_cli.core.parameter import Array, Parameter, Params
from hpo_cli.manifest.schema import Manifest, MutationConfig, RangeConfig

_MAX_REJECTION_ATTEMPTS = 50
# Multiplication cannot change 0, so it changes as much as this fraction of the range would.
_ZERO_PERTURBATION_FRACTION = 0.25


class ExploreStrategy(Protocol):
    """A mutation method that chooses multiple parameters jointly, based on the run's results."""

    def choose_params(self, params: Params, names: Sequence[str], rng: Generator) -> Params:
        """Return a copy of a clone's `params` with new values for `names`."""


type ExploreStrategyFactory = Callable[[str], ExploreStrategy]
"""Returns the strategy for a mutation method: `auto` or `bandit`."""


def sample_initial_population(
    manifest: Manifest, count: int, rng: Generator, warm_start_configs: Sequence[Params] = ()
) -> list[Params]:
    """Sample `count` feasible configurations from a Latin hypercube over the `initial` ranges.

    The first members take the defaults, then `first_trials`, and then `warm_start_configs`.
    """
    space = manifest.space
    initial_parameters = [
        _restrict_parameter(parameter, manifest.search_space[parameter.name].initial) for parameter in space.parameters
    ]

    def decode_initial_point(point: Array, fixed_params: Params) -> Params:
        params = {
            parameter.name: space[parameter.name].normalize_value(parameter.decode(coordinate))
            for parameter, coordinate in zip(initial_parameters, point.tolist(), strict=True)
        }
        return space.project_config(space.decode_point(point, params | fixed_params), fixed_params)

    partial_configs = chain(manifest.initial_configs, warm_start_configs, repeat({}))
    population = []
    for point, fixed_params in zip(space.sample_latin_hypercube(count, rng), partial_configs, strict=False):
        # Rejection sampling, which gives up the initial ranges and then the fixed values if it must.
        configs = chain(
            [decode_initial_point(point, fixed_params)],
            (decode_initial_point(rng.random(len(space)), fixed_params) for _ in range(_MAX_REJECTION_ATTEMPTS)),
            space.sample_feasible_configs(rng, fixed_params),
            space.sample_feasible_configs(rng),
        )
        population.append(next(filter(space.is_feasible, configs)))
    return population


def _restrict_parameter(parameter: Parameter, initial_range: RangeConfig | None) -> Parameter:
    """Return `parameter` with its domain restricted to `initial_range`."""
    if initial_range is None:
        return parameter
    if initial_range.values:
        return replace(parameter, values=tuple(initial_range.values), log=False)
    low = parameter.low if initial_range.min is None else initial_range.min
    high = parameter.high if initial_range.max is None else initial_range.max
    values = tuple(value for value in parameter.values if low <= value <= high)
    return replace(parameter, low=low, high=high, values=values)


class Mutator:
    """Applies the mutation methods in `manifest` to the mutable parameters."""

    def __init__(self, manifest: Manifest) -> None:
        self._space = manifest.space
        self._mutation_configs = {
            name: manifest.get_mutation_config(name)
            for name, config in manifest.searched_parameters.items()
            if config.mutable
        }

    def migrate_params(self, checkpoint_params: Params, donor_params: Params, rng: Generator) -> Params:
        """Combine the mutable `donor_params` with the immutable `checkpoint_params`.

        Returns `checkpoint_params` if the combination violates a parameter constraint.
        """
        mutable_names = self._mutation_configs.keys()
        mutable_params = {name: value for name, value in donor_params.items() if name in mutable_names}
        immutable_params = {name: value for name, value in checkpoint_params.items() if name not in mutable_names}
        params = self._resolve_conditions(mutable_params | immutable_params, rng)
        return params if self._space.is_feasible(params) else checkpoint_params

    def mutate_params(self, params: Params, rng: Generator, get_strategy: ExploreStrategyFactory) -> Params:
        """Return a mutation of `params` that satisfies the parameter constraints, by rejection sampling."""
        for _ in range(_MAX_REJECTION_ATTEMPTS):
            mutated_params = self._sample_mutation(params, rng, get_strategy)
            if self._space.is_feasible(mutated_params):
                return mutated_params

        # Every attempt was infeasible, so keep only the mutations of unconstrained parameters.
        constrained_names = {
            self._space.parameters[axis].name for region in self._space.feasible_regions for axis in region.axes
        }
        unconstrained_params = {name: value for name, value in mutated_params.items() if name not in constrained_names}
        mutated_params = self._resolve_conditions(params | unconstrained_params, rng)
        return mutated_params if self._space.is_feasible(mutated_params) else params

    def _sample_mutation(self, params: Params, rng: Generator, get_strategy: ExploreStrategyFactory) -> Params:
        """Mutate `params` once: first with the per-parameter methods, and then with the joint ones."""
        mutated_params = dict(params)
        names_by_joint_method: dict[str, list[str]] = {"auto": [], "bandit": []}
        for name, value in params.items():
            config = self._mutation_configs.get(name)
            if config is None or rng.random() >= config.probability:
                continue
            parameter = self._space[name]
            if rng.random() < config.resample_probability:
                mutated_params[name] = parameter.decode(rng.random())
            elif config.method != "bandit" and (parameter.kind == "category" or parameter.level_count == 1):
                continue
            elif config.method in names_by_joint_method:
                names_by_joint_method[config.method].append(name)
            elif config.method == "perturb":
                mutated_params[name] = _perturb_value(parameter, value, config, rng)
            else:
                mutated_params[name] = _add_noise(parameter, value, config, rng)
        mutated_params = self._resolve_conditions(mutated_params, rng)

        for method, names in names_by_joint_method.items():
            active_names = [name for name in names if name in mutated_params]
            if active_names:
                chosen_params = get_strategy(method).choose_params(mutated_params, active_names, rng)
                mutated_params = self._resolve_conditions(chosen_params, rng)
        return mutated_params

    def _resolve_conditions(self, params: Params, rng: Generator) -> Params:
        """Sample the conditional parameters that `params` activates, and drop the inactive ones.

        The mutable parameters are then moved onto the plane of the equality constraints.
        """
        mutable_names = {name for name, config in self._mutation_configs.items() if config.probability}
        resolved_params = self._space.decode_point(rng.random(len(self._space)), params)
        return self._space.project_config(resolved_params, params.keys() - mutable_names)


def _perturb_value(parameter: Parameter, value: Any, config: MutationConfig, rng: Generator) -> Any:
    """Multiply `value` by a random one of `config.factors`, and clamp it to the range."""
    factor = config.factors[rng.integers(len(config.factors))]
    if value:
        target = parameter.multiply_value(value, factor)
    else:
        target = (factor - 1) * _ZERO_PERTURBATION_FRACTION * (parameter.high - parameter.low)
    target = min(max(target, parameter.low), parameter.high)
    if parameter.level_count is None:
        return float(target)
    nearest_value = min(parameter.values, key=lambda listed: abs(listed - target), default=target)
    return _ensure_level_change(parameter, value, nearest_value, target - value)


def _add_noise(parameter: Parameter, value: Any, config: MutationConfig, rng: Generator) -> Any:
    """Add Gaussian noise with standard deviation `config.scale` to the unit coordinate of `value`."""
    noise = rng.normal(0.0, config.scale)
    new_value = parameter.decode(min(max(parameter.encode(value) + noise, 0.0), 1.0))
    if parameter.level_count is None:
        return new_value
    return _ensure_level_change(parameter, value, new_value, noise)


def _ensure_level_change(parameter: Parameter, old_value: Any, new_value: Any, direction: float) -> Any:
    """Round `new_value` to a level. If that is the level of `old_value`, move by one in `direction`."""
    assert parameter.level_count
    level = parameter.get_level(new_value)
    if level == parameter.get_level(old_value) and direction != 0:
        level += 1 if direction > 0 else -1
    return parameter.get_value(min(max(level, 0), parameter.level_count - 1))
