"""The common description of a script's setting, whichever way the script reads it."""

import math
import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from hpo_cli.core.parameter import is_number

_SEED_NAMES = ("seed", "random_seed", "random_state", "manual_seed")
_LENGTH_PATTERN = re.compile(
    r"(?:(?:n|num|nb|max|total|train|training)_)*(?:epochs?|steps|iters?|iterations|timesteps|episodes|updates)"
    r"|n_estimators|num_(?:boost_)?rounds?|n_?rounds|n_?epochs?|n_?iter"
)
_GENERIC_LEAVES = ("p", "r", "rate", "prob", "rank", "alpha", "size", "value", "initial", "init", "base", "max")
"""Keys that have a meaning only together with their section, as in `dropout.p` and `lora.r`."""
_NUMBER_PATTERN = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")


class Channel(Enum):
    """How a trial passes a value to the script."""

    ARGUMENT = auto()
    CONFIG = auto()
    GLOBALS = auto()
    ENVIRONMENT = auto()
    WANDB = auto()


class Syntax(Enum):
    """How an option and its value are written on a command line."""

    JOINED = auto()
    """`--lr=0.1`, or `model.lr=0.1`."""
    SEPARATE = auto()
    """`-l 0.1`, or `SOLVER.BASE_LR 0.1`."""
    POSITIONAL = auto()


@dataclass(frozen=True, eq=False)
class ScriptOption:
    """One setting that a script reads."""

    name: str
    """Its spelling, such as `--learning-rate`, Hydra's `model.lr`, a config's dotted key or a constant's name."""
    default: Any = None
    """Its value under the command as it was typed."""
    source: str = "command"
    """The library that reads it, the path of its config file, or "command" if only the command line shows it."""
    channel: Channel = Channel.ARGUMENT
    choices: tuple[Any, ...] = ()
    true_flag: str | None = None
    false_flag: str | None = None
    takes_multiple_values: bool = False
    syntax: Syntax = Syntax.JOINED
    given_indices: tuple[int, ...] = ()
    """The indices of the command's arguments that set it."""
    insertion_index: int | None = None
    """The index of the command's argument before which it must be passed, or None for the end."""
    preceding_flag: str | None = None
    """An argument that must come before it, such as the `--opts` of `KEY VALUE` overrides."""
    role: str | None = None
    """The name of the library parameter that receives its value, such as an optimizer's `lr`."""
    is_requested: bool = False
    """Whether the user has asked to search it."""

    @property
    def manifest_key(self) -> str:
        return self.name.lstrip("-+")

    @property
    def record_key(self) -> tuple[str, str]:
        """Its key among the option values that a probe records."""
        return self.source, self.name.lstrip("+")

    @property
    def is_config_group(self) -> bool:
        """Whether it selects one of a Hydra config group's files."""
        return self.source == "hydra" and bool(self.choices)

    @property
    def is_given(self) -> bool:
        return bool(self.given_indices)

    @property
    def is_passable(self) -> bool:
        """Whether a manifest can pass it. A positional option has a known position only if the command gives it."""
        return self.is_given or self.syntax is not Syntax.POSITIONAL

    @property
    def name_components(self) -> list[str]:
        """The dotted components of `name`, in snake case."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", self.manifest_key).lower().replace("/", ".").split(".")

    @property
    def normalized_name(self) -> str:
        """The last component of `name`, joined to the one before if it means nothing alone."""
        *sections, leaf = (component for component in self.name_components if component != "init_args")
        if sections and leaf in _GENERIC_LEAVES and re.search(r"lora|peft|drop|batch|lr|learning_rate", sections[-1]):
            return f"{sections[-1].replace('peft', 'lora').removesuffix('_config')}_{leaf}"
        return leaf

    @property
    def is_seed(self) -> bool:
        return self.normalized_name in _SEED_NAMES and not isinstance(self.default, bool)

    @property
    def is_length(self) -> bool:
        """Whether it sets how long the script trains, as a number of epochs, steps or boosting rounds."""
        return bool(_LENGTH_PATTERN.fullmatch(self.normalized_name))


def parse_scalar(value: Any) -> Any:
    """Return the number or boolean that the string `value` spells, and any other `value` unchanged."""
    if not isinstance(value, str):
        return value
    if _NUMBER_PATTERN.fullmatch(value):
        return int(value) if value.lstrip("+-").isdecimal() else float(value)
    return {"true": True, "false": False}.get(value.lower(), value)


def are_values_equal(first: Any, second: Any) -> bool:
    if is_number(first) and is_number(second):
        return math.isclose(first, second, rel_tol=1e-9) or repr(first) == repr(second)
    return bool(first == second)
