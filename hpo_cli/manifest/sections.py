"""The pydantic models of a manifest's sections, apart from the search space. `schema.py` combines them."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator

from hpo_cli.manifest.size_limits import MAX_OBJECTIVES, MAX_POPULATION, MAX_WORKERS
from hpo_cli.manifest.value_types import (
    AsInteger,
    AsKeyword,
    AsNumber,
    AsString,
    DurationSeconds,
    Float,
    JsonValue,
    NonEmptyString,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from hpo_cli.runtime.target_import import PICKLED_REFERENCE

SHORT_FORMS = {"engine": "name", "early_stopping": "method", "selection_strategy": "strategy", "mutation": "method"}
"""For each section that may be a string, the key that the string sets: `engine: tpe` is `engine: {name: tpe}`."""
EXTERNAL_REFERENCE = "<external>"
"""The `trial.function` of a `Study`, whose caller runs the trials."""


def accept_short_form(section: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {SHORT_FORMS[section]: value} if isinstance(value, str) else value)


def ensure_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _format_environment_value(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, int | float) else value


CommandLine = NonEmptyString | list[Annotated[str, AsString]]
EnvironmentValue = Annotated[str, BeforeValidator(_format_environment_value)]


class Section(BaseModel):
    """Base of the manifest's models: immutable, with unknown keys rejected and null treated as omitted."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_null_values(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        # Null is a valid `default` of a parameter, and an unknown key is an error whatever its value.
        return {
            key: value
            for key, value in data.items()
            if value is not None or key == "default" or key not in cls.model_fields
        }

    def is_set(self, key: str) -> bool:
        """Return whether `key` was given explicitly."""
        return key in self.model_fields_set


class EngineConfig(Section):
    """The search algorithm and its options."""

    name: Annotated[Literal["auto", "tpe", "gp_bo", "pbt", "random", "sobol", "grid"], AsKeyword] = "auto"
    n_initial: PositiveInt | None = Field(default=None, description="Trials in the initial design.")
    gamma: Annotated[float, Field(gt=0, lt=1), AsNumber] | None = Field(
        default=None, description="The quantile of trials that TPE treats as good."
    )
    n_candidates: Annotated[int, Field(ge=1, le=100_000), AsInteger] | None = None
    acquisition: Annotated[Literal["log_ei", "pi", "ucb"], AsKeyword] | None = None

    @property
    def is_adaptive(self) -> bool:
        """Whether the engine's suggestions depend on earlier results."""
        return self.name in ("auto", "tpe", "gp_bo")


class TrialConfig(Section):
    """What one trial runs: a function, a trainer or a command."""

    function: NonEmptyString | None = Field(default=None, description="file.py:name or module:name")
    trainer: NonEmptyString | None = Field(default=None, description="file.py:Class, module:Class or mnist")
    command: CommandLine | None = None
    args: dict[str, JsonValue] = Field(default={}, description="Constants, passed with the searched parameters.")
    config: NonEmptyString | None = Field(
        default=None, description="A config file, of which each trial gets a copy with its parameters."
    )
    globals: bool = Field(default=False, description="Parameters replace the script's constants of the same name.")
    baseline_seed: Annotated[int, Field(ge=0, lt=2**31), AsInteger] | None = Field(
        default=None, description="The {seed} of the baseline, such as the script's own default."
    )
    patterns: dict[str, NonEmptyString] = Field(
        default={}, description="For each metric, a regular expression with one group."
    )
    metrics_from: NonEmptyString | None = Field(
        default=None, description="CSV, JSON lines or TensorBoard files, or wandb."
    )
    env: dict[str, EnvironmentValue] = Field(
        default={}, description="Environment variables; they may hold placeholders."
    )
    first_args: CommandLine | None = Field(default=None, description="Appended when there is no checkpoint.")
    resume_args: CommandLine | None = Field(default=None, description="Appended when there is a checkpoint.")
    checkpoint_paths: list[Annotated[str, Field(min_length=1)]] = Field(
        default=[], description="Under PBT, fixed paths that the script saves to. Each interval has its own."
    )
    outputs: list[Annotated[str, Field(min_length=1)]] = Field(
        default=[], description="Fixed paths that untracked processes write. Each trial starts without them."
    )
    timeout: DurationSeconds | None = None
    retries: NonNegativeInt = 0
    repeats: Annotated[int, Field(ge=1, le=1000), AsInteger] = Field(
        default=1, description="Seeds for each configuration."
    )
    resumable: bool = Field(default=False, description="An interrupted trial keeps its {trial_dir}.")
    cwd: NonEmptyString = "."
    fresh_process: bool = Field(default=False, description="Start each trial in a new interpreter, not a forked one.")
    python: NonEmptyString | None = Field(
        default=None, description="The interpreter of a function or trainer; by default, hpo's own."
    )

    @property
    def kind(self) -> Literal["function", "trainer", "command"]:
        if self.function:
            return "function"
        return "command" if self.command else "trainer"

    @property
    def is_pickled(self) -> bool:
        """Whether the function or trainer is an object from Python, which is saved in the run directory."""
        return PICKLED_REFERENCE in (self.function, self.trainer)

    @property
    def is_external(self) -> bool:
        return self.function == EXTERNAL_REFERENCE


class ObjectiveConfig(Section):
    """The metric to optimize, and how a trial's reports are aggregated into its value."""

    metric: NonEmptyString | None = None
    expr: NonEmptyString | None = Field(default=None, description="An expression of metrics, instead of `metric`.")
    goal: Annotated[Literal["minimize", "maximize"], AsKeyword] = "minimize"
    aggregate: Annotated[Literal["last", "best", "mean"], AsKeyword] | None = None
    window: PositiveInt | None = None
    step_metric: NonEmptyString | None = None
    target: Float | None = None

    @model_validator(mode="before")
    @classmethod
    def _name_metric_after_expression(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("expr"), str) and data["expr"] and not data.get("metric"):
            return data | {"metric": data["expr"]}
        return data


ObjectiveOrList = Annotated[
    Annotated[ObjectiveConfig, Tag("single")]
    | Annotated[list[ObjectiveConfig], Field(min_length=1, max_length=MAX_OBJECTIVES), Tag("list")],
    Discriminator(lambda value: "list" if isinstance(value, list) else "single"),
]


class TrainingConfig(Section):
    """Budgets and step counts."""

    max_trials: PositiveInt | None = None
    max_time: DurationSeconds | None = None
    max_total_steps: PositiveInt | None = Field(default=None, description="Steps summed over all trials.")
    max_cost: PositiveFloat | None = Field(default=None, description="The sum of cost_metric over all trials.")
    cost_metric: NonEmptyString | None = None
    patience: PositiveInt | None = Field(
        default=None, description="End after this many trials with no significant improvement."
    )
    max_steps: PositiveInt | None = Field(default=None, description="Steps of one trial, or of one PBT member.")
    report_steps: PositiveInt | None = Field(default=None, description="A trainer's steps between reports.")
    pop_size: Annotated[int, Field(ge=1, le=MAX_POPULATION), AsInteger] | None = None
    evo_steps: PositiveInt | None = Field(
        default=None, description="Steps between PBT's selections. Automatic by default."
    )


class EarlyStoppingConfig(Section):
    """Pruning of unpromising trials."""

    method: Annotated[Literal["auto", "asha"], AsKeyword] = "asha"
    min_steps: PositiveInt | None = None
    reduction_factor: Annotated[int, Field(ge=2, le=1000), AsInteger] = 3


class ConfirmConfig(Section):
    """Rerun the finalists and the baseline on fresh seeds."""

    top: Annotated[int, Field(ge=1, le=100), AsInteger] = 3
    repeats: Annotated[int, Field(ge=1, le=1000), AsInteger] = 5


class SelectionConfig(Section):
    """PBT's exploit step: which members are replaced, and by clones of which."""

    strategy: Annotated[Literal["tournament", "truncation", "multi_frequency"], AsKeyword] = "tournament"
    tournament_size: Annotated[int, Field(ge=1, le=MAX_POPULATION), AsInteger] = 2
    elitism: bool = True
    truncation_fraction: Annotated[float, Field(gt=0, le=0.5), AsNumber] = 0.25
    replace: Annotated[Literal["bottom", "rest"], AsKeyword] = "bottom"
    asynchronous: bool = False
    n_subpopulations: Annotated[int, Field(ge=2, le=MAX_POPULATION), AsInteger] = 2
    evolution_frequency_ratios: list[PositiveInt] = []
    n_winners: PositiveInt = 1
    n_survivors: NonNegativeInt = 0
    n_open_for_migration: PositiveInt = 1
    n_losers: PositiveInt = 1


class ResourcesConfig(Section):
    """The backend, the number of concurrent trials, and each trial's resources."""

    workers: Annotated[Literal["auto"], AsKeyword] | Annotated[int, Field(ge=1, le=MAX_WORKERS), AsInteger] = "auto"
    cpus_per_trial: PositiveFloat | None = None
    gpus_per_trial: Annotated[Literal["auto"], AsKeyword] | Annotated[float, Field(ge=0), AsNumber] | None = None
    backend: Annotated[Literal["local", "inline", "ray"], AsKeyword] = "local"
    address: NonEmptyString | None = Field(default=None, description="The Ray cluster to join.")

    @property
    def fixed_gpus_per_trial(self) -> float | None:
        """`gpus_per_trial` if it is a number, or None if it is `auto` or unset."""
        return None if self.gpus_per_trial == "auto" else self.gpus_per_trial
