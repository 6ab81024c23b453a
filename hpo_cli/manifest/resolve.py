"""Writes the applicable defaults into a manifest, so that a saved run never depends on a later version's."""

import math
from typing import Any

from hpo_cli.manifest.schema import EarlyStoppingConfig, Manifest, MutationConfig, SelectionConfig

MULTI_FREQUENCY_BRACKET_KEYS = ("n_winners", "n_survivors", "n_open_for_migration", "n_losers")
"""The sizes of the rank brackets that partition a subpopulation, from best to worst."""
SELECTION_STRATEGY_KEYS = {
    "tournament": ("tournament_size", "elitism"),
    "truncation": ("truncation_fraction", "replace", "asynchronous"),
    "multi_frequency": ("n_subpopulations", "evolution_frequency_ratios", *MULTI_FREQUENCY_BRACKET_KEYS),
}
MUTATION_METHOD_KEYS = {"auto": (), "perturb": ("factors",), "noise": ("scale",), "bandit": ()}
DEFAULT_POPULATION_SIZE = 8
DEFAULT_GENERATION_COUNT = 12

# The approximate ratio of a PBT run's length to the shortest interval that the engine chooses.
_SHORTEST_INTERVALS_PER_RUN = 32
_DEFAULT_REPORT_COUNT = 10
_CURVE_MODEL_REPORT_COUNT = 25  # `early_stopping: auto` extrapolates learning curves, which needs more points.
_DEFAULT_RUNG_COUNT = 3  # ASHA rungs below `max_steps`.


def resolve_defaults(manifest: Manifest) -> Manifest:
    """Return `manifest`, which must have passed the rules, with its defaults set explicitly. Idempotent."""
    data = manifest.to_dict()
    training = data.setdefault("training", {})
    data["seed"] = manifest.seed
    if manifest.is_pbt:
        data["engine"] = {"name": "pbt"}
        pop_size = training.setdefault("pop_size", DEFAULT_POPULATION_SIZE)
        if evo_steps := resolve_evo_steps(manifest):
            training["evo_steps"] = evo_steps
        data["selection_strategy"] = resolve_selection_options(manifest.selection_strategy, pop_size)
        data["mutation"] = _resolve_mutation_options(manifest.mutation)
    else:
        data["engine"] = {"name": manifest.engine.name, **data.get("engine", {})}
    if manifest.early_stopping:
        data["early_stopping"] = _resolve_early_stopping(manifest, manifest.early_stopping, training)
    if manifest.confirm:
        data["confirm"] = manifest.confirm.model_dump()
    if manifest.trial.kind == "trainer":
        _set_default_report_steps(manifest, data)
    for parameter in data["search_space"].values():
        if parameter.keys().isdisjoint(("values", "expr")):
            parameter.setdefault("type", "float")
    return Manifest.model_validate(data)


def resolve_evo_steps(manifest: Manifest) -> int | None:
    """Return the fixed length of a PBT interval, or None if the engine chooses each length.

    A command gets a fixed length, because a script may save checkpoints only at regular steps.
    """
    training = manifest.training
    if training.evo_steps:
        return training.evo_steps
    needs_fixed_length = manifest.mutation.method != "auto" or manifest.trial.kind == "command"
    if needs_fixed_length and training.max_steps:
        return math.ceil(training.max_steps / DEFAULT_GENERATION_COUNT)
    return None


def resolve_selection_options(selection: SelectionConfig, pop_size: int) -> dict[str, Any]:
    """Return every option of `selection`'s strategy, with the defaults that depend on `pop_size`."""
    options = {key: getattr(selection, key) for key in ("strategy", *SELECTION_STRATEGY_KEYS[selection.strategy])}
    if selection.strategy != "multi_frequency":
        return options
    subpopulation_size = pop_size // selection.n_subpopulations
    for key in ("n_winners", "n_open_for_migration"):
        if not selection.is_set(key):
            options[key] = round(0.25 * subpopulation_size)
    if not selection.is_set("n_losers"):
        options["n_losers"] = subpopulation_size - sum(options[key] for key in MULTI_FREQUENCY_BRACKET_KEYS[:-1])
    if not selection.evolution_frequency_ratios:
        options["evolution_frequency_ratios"] = [max(1, 5 * index) for index in range(selection.n_subpopulations)]
    return options


def _resolve_mutation_options(mutation: MutationConfig) -> dict[str, Any]:
    keys = {"method", *MUTATION_METHOD_KEYS[mutation.method], "probability", "resample_probability"}
    return mutation.model_dump(include=keys | mutation.model_fields_set)


def _resolve_early_stopping(
    manifest: Manifest, early_stopping: EarlyStoppingConfig, training: dict[str, Any]
) -> dict[str, Any]:
    """Return the options of `early_stopping`. For a trainer, also default `report_steps` in `training` to match."""
    options = early_stopping.model_dump(exclude_none=True)
    is_trainer = manifest.trial.kind == "trainer"
    if early_stopping.method == "auto":
        del options["reduction_factor"]
        if is_trainer:
            training.setdefault("report_steps", math.ceil(training["max_steps"] / _CURVE_MODEL_REPORT_COUNT))
    elif is_trainer and not early_stopping.min_steps:
        # A trainer's length is known and hpo chooses when it reports, so the rungs can be fixed in advance.
        max_steps = training["max_steps"]
        last_rung = max_steps - 1
        first_rung = max(
            max_steps // early_stopping.reduction_factor**_DEFAULT_RUNG_COUNT,
            training.get("report_steps", min(2, last_rung)),
        )
        report_steps = training.setdefault("report_steps", max(1, min(first_rung, last_rung)))
        window_steps = report_steps * (manifest.first_objective.window or 1)
        options["min_steps"] = max(1, min(max(first_rung, window_steps), last_rung))
    return options


def _set_default_report_steps(manifest: Manifest, data: dict[str, Any]) -> None:
    """Set a trainer's `training.report_steps` in `data`, unless it is already set."""
    training = data["training"]
    max_steps = training.get("max_steps")
    window = manifest.first_objective.window or 1
    if not manifest.is_pbt:
        first_rung = data.get("early_stopping", {}).get("min_steps")
        training.setdefault("report_steps", first_rung or math.ceil(max_steps / _DEFAULT_REPORT_COUNT))
    elif window > 1:
        # Each interval needs `window` reports to average.
        member_steps = max_steps or training.get("max_total_steps", 0) // training["pop_size"]
        interval_steps = training.get("evo_steps", member_steps // _SHORTEST_INTERVALS_PER_RUN)
        training.setdefault("report_steps", max(1, interval_steps // window))
