"""The manifest defaults and validation of the built-in MNIST trainer. This module is a `TrainerPlugin`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpo_cli.core.errors import HpoError
from hpo_cli.manifest.diagnostics import Diagnostic, KeyPath, suggest_choice
from hpo_cli.manifest.resolve import DEFAULT_GENERATION_COUNT
from hpo_cli.manifest.schema import Manifest
from hpo_cli.manifest.value_types import format_for_error, parse_number
from hpo_cli.mnist import data

TITLE = "the built-in MNIST trainer"
TRAINER = "hpo_cli.mnist.trainer:MnistTrainer"

_DEFAULT_SEARCH_SPACE = {"lr": {"min": 1e-4, "max": 1e-2, "log": True}, "momentum": {"min": 0.5, "max": 0.99}}
_DEFAULT_MAX_TRIALS = 20
_DEFAULT_MAX_STEPS = 360
_GOAL_BY_METRIC = {"val_accuracy": "maximize", "val_loss": "minimize"}
_CHOICES_BY_OPTION = {"data": ("sample", "full"), "precision": ("auto", "fp32", "bf16")}
_RANGE_BY_OPTION: dict[str, tuple[type, float, float]] = {
    "lr": (float, 0, 1e9),
    "momentum": (float, 0, 1),
    "dropout": (float, 0, 0.99),
    "weight_decay": (float, 0, 1e9),
    "batch_size": (int, 1, 60_000),
    "train_size": (int, 1, 60_000),
    "val_size": (int, 1, 60_000),
}
"""The type, minimum and maximum of each numeric option."""
_OPTION_NAMES = (*_CHOICES_BY_OPTION, "data_dir", *_RANGE_BY_OPTION)
_SEARCHABLE_OPTIONS = ("lr", "momentum", "dropout", "weight_decay", "batch_size")
_CUSTOM_TRIAL_HINT = "to tune your own code, add a `trial`"


def apply_defaults(manifest: Manifest) -> Manifest:
    """Return `manifest` with the trainer's default search space, objective, budget and resources."""
    sections = manifest.to_dict()
    args = {"data": "sample"} | _get_explicit_args(manifest)
    for name, value in args.items():
        with contextlib.suppress(ValueError):  # `check_manifest` reports it.
            args[name] = _parse_option(name, value)
    sections["trial"] = sections.get("trial", {}) | {"trainer": "mnist", "args": args}
    sections["search_space"] = sections.get("search_space") or _DEFAULT_SEARCH_SPACE

    training = sections.setdefault("training", {})
    population_steps = DEFAULT_GENERATION_COUNT * training.get("evo_steps", 0)
    training.setdefault("max_steps", max(_DEFAULT_MAX_STEPS, population_steps))
    has_budget = training.keys() & {"max_trials", "max_time", "max_total_steps", "max_cost", "patience"}
    if not (manifest.is_pbt or has_budget or manifest.engine.name == "grid"):
        training["max_trials"] = _DEFAULT_MAX_TRIALS

    objectives = sections.setdefault("objective", {})
    if not isinstance(objectives, list):
        objectives = [objectives]
    for objective in objectives:
        default_metric = "val_loss" if objective.get("goal") == "minimize" else "val_accuracy"
        metric = objective.setdefault("metric", default_metric)
        objective.setdefault("goal", _GOAL_BY_METRIC.get(metric, "maximize"))

    # Floating-point reductions depend on the thread count, so fixing it makes results independent of
    # the number of workers.
    sections.setdefault("resources", {}).setdefault("cpus_per_trial", 1)
    return Manifest.model_validate(sections)


def resolve_trainer_args(args: dict[str, Any], base_directory: Path) -> dict[str, Any]:
    """Return `args` with `data_dir` resolved against `base_directory`."""
    if "data_dir" not in args:
        return args
    return args | {"data_dir": str(base_directory / os.path.expanduser(args["data_dir"]))}


def prepare_data(args: dict[str, Any]) -> None:
    data.prepare_dataset(args["data"], args.get("data_dir"), args.get("train_size"), args.get("val_size"))


def check_manifest(manifest: Manifest) -> Iterator[Diagnostic]:
    """Yield a diagnostic for each metric, option and value in `manifest` that the trainer does not accept."""
    for key_path, section in manifest.objective_sections.items():
        if section.metric not in (None, *_GOAL_BY_METRIC):
            metrics = " and ".join(_GOAL_BY_METRIC)
            yield Diagnostic((*key_path, "metric"), f"the MNIST trainer reports {metrics}; {_CUSTOM_TRIAL_HINT}")

    option_values: list[tuple[KeyPath, str, Any]] = []
    args = _get_explicit_args(manifest)
    for name, value in args.items():
        key_path = ("trial", "args", name)
        if name not in _OPTION_NAMES:
            yield Diagnostic(key_path, f"the MNIST trainer has no such option; {suggest_choice(name, _OPTION_NAMES)}")
        elif not manifest.search_space and name in _DEFAULT_SEARCH_SPACE:
            yield Diagnostic(key_path, "is searched by default; give a `search_space` without it")
        option_values.append((key_path, name, value))
    if "data_dir" in args and str(args.get("data")).lower() != "full":
        yield Diagnostic(("trial", "args", "data_dir"), "is only read with `data: full`; add that, or remove this")

    for name, parameter in manifest.search_space.items():
        key_path = ("search_space", name)
        if name not in _SEARCHABLE_OPTIONS:
            hint = f"{_CUSTOM_TRIAL_HINT}, or {suggest_choice(name, _SEARCHABLE_OPTIONS)}"
            yield Diagnostic(key_path, f"the MNIST trainer has no such parameter; {hint}")
        elif name == "batch_size" and parameter.values is None and parameter.type != "int":
            yield Diagnostic(key_path, "must be integers; add `type: int`, or list `values`")
        else:
            values = parameter.values or (parameter.min, parameter.max)
            option_values += [(key_path, name, value) for value in values if value is not None]
    yield from _check_option_values(option_values)


def _check_option_values(option_values: list[tuple[KeyPath, str, Any]]) -> Iterator[Diagnostic]:
    """Validate each (key path, name, value) of `option_values`, and then the resulting split sizes."""
    options = {}
    for key_path, name, value in option_values:
        try:
            options[name] = _parse_option(name, value)
        except ValueError as error:
            yield Diagnostic(key_path, str(error))
    try:
        data.resolve_split_sizes(options.get("data", "sample"), options.get("train_size"), options.get("val_size"))
    except HpoError as error:
        yield Diagnostic(("trial", "args"), str(error))


def _get_explicit_args(manifest: Manifest) -> dict[str, Any]:
    """Return `trial.args` without null values, which select the default."""
    return {name: value for name, value in manifest.trial.args.items() if value is not None}


def _parse_option(name: str, value: Any) -> Any:
    """Convert `value` to the type that the option `name` takes. Raises ValueError if it is invalid."""
    if choices := _CHOICES_BY_OPTION.get(name):
        choice = str(value).lower()
        if choice not in choices:
            raise ValueError(f"{format_for_error(value)} is not known; {suggest_choice(value, choices)}")
        return choice
    if name not in _RANGE_BY_OPTION:
        return str(value)
    number_type, minimum, maximum = _RANGE_BY_OPTION[name]
    number = parse_number(value)
    if not minimum <= number <= maximum or number_type(number) != number:
        description = "an integer" if number_type is int else "a number"
        raise ValueError(f"must be {description} from {minimum:g} to {maximum:g} for MNIST")
    return number_type(number)
