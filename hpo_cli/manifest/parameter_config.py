"""The pydantic models that declare one parameter of the search space, and how PBT mutates it."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from hpo_cli.core.parameter import Parameter, is_number
from hpo_cli.manifest.sections import Section, accept_short_form, ensure_list
from hpo_cli.manifest.value_types import (
    AsKeyword,
    JsonValue,
    NonEmptyString,
    Number,
    PositiveFloat,
    Probability,
    is_numeric_string,
    parse_number,
)


def _normalize_flag_keys(value: Any) -> Any:
    """Convert the keys of a `flag` mapping, which may be booleans, to "true" and "false"."""
    return {str(key).lower(): option for key, option in value.items()} if isinstance(value, dict) else value


class MutationConfig(Section):
    """PBT's explore step: how a clone's parameters are mutated."""

    method: Annotated[Literal["auto", "perturb", "noise", "bandit"], AsKeyword] = "auto"
    factors: Annotated[list[PositiveFloat], Field(min_length=1)] = Field(default=[0.8, 1.2])
    scale: PositiveFloat = 0.1
    probability: Probability = 1.0
    resample_probability: Probability = 0.0

    @model_validator(mode="before")
    @classmethod
    def _infer_method(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("factors") and not data.get("method"):
            return data | {"method": "perturb"}
        return data


class RangeConfig(Section):
    """Bounds, or a list of values."""

    min: Number | None = None
    max: Number | None = None
    values: Annotated[list[JsonValue], Field(min_length=1)] | None = None


class FlagConfig(Section):
    """The command-line flags for true and false. Omit one to pass nothing for that value."""

    true: str = ""
    false: str = ""


class ParameterConfig(RangeConfig):
    """A searched or derived parameter."""

    type: Annotated[Literal["float", "int"], AsKeyword] | None = None
    log: bool | Annotated[Literal["reverse"], AsKeyword] = False
    expr: NonEmptyString | None = Field(default=None, description="Derives the value from other parameters.")
    words: bool = Field(default=False, description="Pass a list's items as separate arguments.")
    step: Number | None = None
    default: JsonValue = None
    when: dict[str, Annotated[list[JsonValue], Field(min_length=1), BeforeValidator(ensure_list)]] = Field(default={})
    flag: Annotated[FlagConfig, BeforeValidator(_normalize_flag_keys)] | None = None
    fidelity: bool = Field(default=False, description="A lower value gives a cheaper, rougher result; `max` wins.")
    mutable: bool = True
    initial: RangeConfig | None = Field(default=None, description="A narrower range for PBT's initial population.")
    mutation: Annotated[MutationConfig, accept_short_form("mutation")] | None = None

    @model_validator(mode="before")
    @classmethod
    def _parse_quoted_default(cls, data: Any) -> Any:
        default = data.get("default") if isinstance(data, dict) else None
        if is_numeric_string(default) and default not in ensure_list(data.get("values")):
            return data | {"default": parse_number(default)}
        return data

    def build_parameter(self, name: str) -> Parameter:
        """Build the search dimension `name`: a range, an ordered list of numbers, or a categorical."""
        if self.values is None:
            assert self.min is not None and self.max is not None
            return Parameter(
                name,
                self.type or "float",
                self.min,
                self.max,
                log=self.log is True,
                step=self.step,
                when=self.when,
                reverse=self.log == "reverse",
            )
        if not all(map(is_number, self.values)):
            return Parameter(name, "category", values=tuple(self.values), when=self.when)
        number_type = float if any(isinstance(value, float) for value in self.values) else int
        values = tuple(sorted(map(number_type, self.values)))
        return Parameter(name, "ordered", values[0], values[-1], values=values, when=self.when)


def coerce_quoted_number(parameter: Parameter, value: Any) -> Any:
    """Parse a numeric string `value` as a number, unless `parameter` lists that string as a value."""
    if is_numeric_string(value) and not parameter.contains_value(value):
        return parse_number(value)
    return value
