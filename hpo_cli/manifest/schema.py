"""The pydantic model of a manifest. Field names are manifest keys, and class docstrings appear in the JSON Schema.

Its parts are defined in `sections.py` and `parameter_config.py`, and exported from here. Validation across keys is in
`rules/`, and defaults that depend on other keys are in `resolve.py`.
"""

from functools import cached_property
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from hpo_cli.core.budget import Budget
from hpo_cli.core.expressions import Expression
from hpo_cli.core.objectives import Objectives
from hpo_cli.core.secrets import find_manifest_secrets
from hpo_cli.core.seeds import derive_search_seed
from hpo_cli.core.space import DerivedParameter, SearchSpace
from hpo_cli.manifest.parameter_config import (
    FlagConfig,
    MutationConfig,
    ParameterConfig,
    RangeConfig,
    coerce_quoted_number,
)
from hpo_cli.manifest.sections import (
    EXTERNAL_REFERENCE,
    SHORT_FORMS,
    ConfirmConfig,
    EarlyStoppingConfig,
    EngineConfig,
    ObjectiveConfig,
    ObjectiveOrList,
    ResourcesConfig,
    Section,
    SelectionConfig,
    TrainingConfig,
    TrialConfig,
    accept_short_form,
    ensure_list,
)
from hpo_cli.manifest.size_limits import MAX_PARAMETERS
from hpo_cli.manifest.value_types import (
    JsonValue,
    NonEmptyString,
    NonNegativeInt,
)

__all__ = [
    "BUDGET_KEYS",
    "EXTERNAL_REFERENCE",
    "MAX_NAME_LENGTH",
    "SHORT_FORMS",
    "ConfirmConfig",
    "EarlyStoppingConfig",
    "EngineConfig",
    "FlagConfig",
    "Manifest",
    "MutationConfig",
    "ObjectiveConfig",
    "ParameterConfig",
    "RangeConfig",
    "ResourcesConfig",
    "Section",
    "SelectionConfig",
    "TrainingConfig",
    "TrialConfig",
    "coerce_quoted_number",
]

BUDGET_KEYS = ("max_trials", "max_time", "max_total_steps", "max_cost", "patience")
"""The keys of `training` that end a search."""
MAX_NAME_LENGTH = 200


class Manifest(Section):
    """An hpo manifest."""

    name: Annotated[NonEmptyString, Field(max_length=MAX_NAME_LENGTH)] = "run"
    seed: NonNegativeInt = 0
    engine: Annotated[EngineConfig, accept_short_form("engine")] = Field(default_factory=EngineConfig)
    trial: TrialConfig = Field(default_factory=TrialConfig)
    objective: ObjectiveOrList = Field(default_factory=ObjectiveConfig)
    search_space: Annotated[dict[str, ParameterConfig], Field(max_length=MAX_PARAMETERS)] = Field(default={})
    constraints: Annotated[list[NonEmptyString], Field(max_length=MAX_PARAMETERS), BeforeValidator(ensure_list)] = (
        Field(default=[])
    )
    first_trials: list[dict[str, JsonValue]] = Field(
        default=[], description="Full or partial configurations to try first."
    )
    warm_start: Annotated[list[NonEmptyString], BeforeValidator(ensure_list)] = Field(
        default=[], description="Runs and CSV files."
    )
    training: TrainingConfig = Field(default_factory=TrainingConfig)
    early_stopping: Annotated[EarlyStoppingConfig, accept_short_form("early_stopping")] | None = None
    confirm: ConfirmConfig | None = None
    selection_strategy: Annotated[SelectionConfig, accept_short_form("selection_strategy")] = Field(
        default_factory=SelectionConfig
    )
    mutation: Annotated[MutationConfig, accept_short_form("mutation")] = Field(default_factory=MutationConfig)
    reproducible: bool = False
    resources: ResourcesConfig = Field(default_factory=ResourcesConfig)

    @property
    def is_pbt(self) -> bool:
        """Whether the engine is PBT, by name or because `auto` is combined with PBT's keys."""
        has_pbt_keys = self.is_set("selection_strategy") or self.training.pop_size is not None
        return self.engine.name == "pbt" or (self.engine.name == "auto" and has_pbt_keys)

    @cached_property
    def space(self) -> SearchSpace:
        """The search space, with the derived parameters and the parameter constraints."""
        derived_parameters = [
            DerivedParameter(name, Expression(config.expr), config.when)
            for name, config in self.search_space.items()
            if config.expr
        ]
        parameters = [config.build_parameter(name) for name, config in self.searched_parameters.items()]
        outcome_texts = {constraint.text for constraint in self.objectives.outcome_constraints}
        parameter_constraints = [Expression(text) for text in self.constraints if text not in outcome_texts]
        return SearchSpace(parameters, derived_parameters, parameter_constraints, self.trial.args)

    @cached_property
    def searched_parameters(self) -> dict[str, ParameterConfig]:
        """`search_space` without the derived parameters."""
        return {name: config for name, config in self.search_space.items() if not config.expr}

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The normalized `default` of each parameter that has one. Beside others, a fidelity's is its `max`."""
        defaults = {
            name: self.space[name].normalize_value(config.default)
            for name, config in self.search_space.items()
            if config.is_set("default") and not config.fidelity
        }
        return defaults and defaults | self.full_size_params

    @cached_property
    def full_size_params(self) -> dict[str, Any]:
        """The fidelity parameter with its `max`, or nothing if no parameter is marked."""
        fidelity = self.objectives.fidelity
        return {fidelity.name: self.space[fidelity.name].normalize_value(fidelity.maximum)} if fidelity else {}

    @cached_property
    def initial_configs(self) -> list[dict[str, Any]]:
        """The partial configurations of the first trials: the defaults, then `first_trials`."""
        configs = [self.defaults] if self.defaults else []
        return configs + [self.normalize_partial_config(params) for params in self.first_trials]

    def choose_search_seed(self, trial_number: int) -> int:
        """Return the seed of the first repeat of search trial `trial_number`."""
        # With repeats, all configurations share their seeds, so the baseline's is everyone's first.
        if self.trial.baseline_seed is not None and (trial_number == 0 or self.trial.repeats > 1):
            return self.trial.baseline_seed
        return derive_search_seed(self.seed, trial_number, self.trial.repeats)

    @cached_property
    def has_baseline(self) -> bool:
        """Whether a search's first trial is fully determined by the defaults."""
        active_params: dict[str, Any] = {}
        for parameter in self.space.topological_order:
            if self.space.is_active(parameter, active_params):
                if parameter.name not in self.defaults:
                    return False
                active_params[parameter.name] = self.defaults[parameter.name]
        return not self.is_pbt

    @cached_property
    def objectives(self) -> Objectives:
        return Objectives.from_manifest(self.to_dict())

    @cached_property
    def objective_sections(self) -> dict[tuple[str | int, ...], ObjectiveConfig]:
        """Each objective as written, by its key path."""
        if isinstance(self.objective, list):
            return {("objective", index): section for index, section in enumerate(self.objective)}
        return {("objective",): self.objective}

    @cached_property
    def first_objective(self) -> ObjectiveConfig:
        return next(iter(self.objective_sections.values()))

    @cached_property
    def secrets(self) -> list[str]:
        """The credentials in this manifest, and the values of `trial.env` that are not plainly harmless."""
        return find_manifest_secrets(self.to_dict())

    @cached_property
    def budget(self) -> Budget:
        budget_options = self.training.model_dump(include=set(BUDGET_KEYS))
        return Budget(self.objectives.primary, self.first_objective.target, **budget_options)

    def normalize_partial_config(self, params: dict[str, Any]) -> dict[str, Any]:
        """Normalize the values in `params`, and add the parent values that activate its conditional parameters."""
        space = self.space
        fixed_params = {
            name: space[name].normalize_value(coerce_quoted_number(space[name], value))
            for name, value in params.items()
        }
        for parameter in reversed(space.topological_order):
            if parameter.name in fixed_params:
                parent_params = {
                    parent: space[parent].normalize_value(values[0]) for parent, values in parameter.when.items()
                }
                fixed_params = parent_params | fixed_params
        return fixed_params

    def pin_fidelity(self, value: float) -> Manifest:
        """Return a copy in which `value` is the only value of the fidelity parameter."""
        data = self.to_dict()
        for declaration in data["search_space"].values():
            if declaration.get("fidelity"):
                declaration.update(min=value, max=value)
        return Manifest.model_validate(data)

    def get_mutation_config(self, name: str) -> MutationConfig:
        """Return the top-level `mutation` section, overridden by the keys that parameter `name` sets."""
        override = self.search_space[name].mutation
        if override is None:
            return self.mutation
        return self.mutation.model_copy(update=override.model_dump(exclude_unset=True))

    def to_dict(self) -> dict[str, Any]:
        """Return the explicitly set keys, as plain data that validates to an equal manifest."""
        return self.model_dump(exclude_unset=True, warnings=False)
