"""Hints that translate the keys and values of other tuners (W&B, Ray Tune, Optuna, AgileRL) to hpo's."""

import shlex
from typing import Any

from hpo_cli.manifest.diagnostics import KeyPath

_RANGE_EXAMPLE = "{min: 0.0, max: 0.5}"
_LOG_RANGE_EXAMPLE = "{min: 1e-5, max: 1e-1, log: true}"
_INT_RANGE_EXAMPLE = "{type: int, min: 1, max: 8}"
_VALUES_EXAMPLE = "{values: [a, b]}"

# Each table maps space-separated foreign names to the hpo equivalent. A hint is printed between backticks,
# so a backtick within it switches between code and prose.
_SECTION_KEY_HINTS = {
    "parameters params param_space config space hp_config rl_hp_selection": "search_space: {lr: "
    + _LOG_RANGE_EXAMPLE
    + "}",
    "direction directions mode": "objective: {goal: minimize}` or `maximize",
    "metric monitor": "objective: {metric: val_loss, goal: minimize}",
    "target_score stop": "objective: {target: 0.99}",
    "method sampler search_alg algorithm algo": "engine: tpe` (or auto, gp_bo, pbt, random, sobol, grid) `",
    "program script entry_point trainable": "trial: {command: 'python train.py {args}'}",
    "n_trials num_samples run_cap count trials max_evals": "training: {max_trials: 100}",
    "time_budget_s": "training: {max_time: 8h}",
    "max_t max_iter epochs max_epochs": "training: {max_steps: 100}",
    "population_size population": "training: {pop_size: 16}",
    "perturbation_interval": "training: {evo_steps: 100}",
    "early_terminate pruner scheduler": "early_stopping: {method: asha}",
    "grace_period min_iter min_resource": "early_stopping: {min_steps: 2}",
    "eta": "early_stopping: {reduction_factor: 3}",
    "n_jobs max_concurrent_trials parallelism num_workers": "resources: {workers: 4}",
    "resources_per_trial cpu gpu": "resources: {cpus_per_trial: 2, gpus_per_trial: 1}",
    "n_startup_trials n_initial_points": "engine: {name: tpe, n_initial: 10}",
    "quantile_fraction": "selection_strategy: {strategy: truncation, truncation_fraction: 0.25}",
    "tourn_size": "selection_strategy: {tournament_size: 2}",
    "hyperparam_mutations mutation_params perturbation_factors": "mutation: {factors: [0.8, 1.2]}",
    "random_state rand_seed": "seed: 0",
}
_PARAMETER_KEY_HINTS = {
    "low lower min_value": "min",
    "high upper max_value": "max",
    "choices options categories choice grid_search": "values",
    "q": "step",
    "scale log_scale prior": "log: true",
    "dtype": "type: int",
    "bounds range": _RANGE_EXAMPLE,
    "value": "trial: {args: {name: value}}` for a constant `",
    "parameters": "model.lr: " + _LOG_RANGE_EXAMPLE + "`, one dotted name for each nested parameter `",
    "condition conditions depends_on": "when: {optimizer: [sgd]}",
    "grow_factor shrink_factor": "mutation: {factors: [0.8, 1.2]}",
}
_VALUE_HINTS_BY_SECTION = {
    "engine": {
        "bayes bayesian bayesopt bo gp gpsampler": "gp_bo",
        "tpesampler hyperopt optuna": "tpe",
        "pb2": "pbt",
    },
    "objective": {"min": "minimize", "max": "maximize"},
}


def get_document_hint(data: dict[Any, Any], file_path: str) -> str | None:
    """Return migration advice if the file at `file_path`, parsed as `data`, was written for another tuner."""
    if data.keys() & {"search_space", "trial", "objective"}:
        return None
    if "parameters" in data and data.keys() & {"method", "program", "metric"}:
        return f"this is a W&B sweep file; convert it with `hpo import {shlex.quote(file_path)} > hpo.yaml`"
    if data.keys() & {"INIT_HP", "MUTATION_PARAMS"} or data.keys() >= {"algorithm", "environment"}:
        return (
            "this is an AgileRL manifest, and hpo does not build its agents. Wrap your training in a trainer "
            "(`hpo init trainer` writes one), keep `tournament_selection` and pop_size, max_steps and evo_steps, "
            "and move the ranges in mutation.rl_hp_selection to `search_space`"
        )
    return None


def get_key_hint(path: KeyPath, value: Any) -> str | None:
    """Return a hint if the unknown key at `path`, which holds `value`, belongs to another tuner."""
    if path == ("objective", "name"):
        return _format_hint("metric")
    if path[0] != "search_space":
        return _find_hint(_SECTION_KEY_HINTS, path[-1])
    if path[-1] == "distribution":
        return _format_hint(get_distribution_example(value))
    return _find_hint(_PARAMETER_KEY_HINTS, path[-1])


def get_value_hint(path: KeyPath, value: Any) -> str | None:
    """Return a hint if the unknown `value` at `path` belongs to another tuner."""
    if path[-1] == "type":
        return _format_hint(get_distribution_example(value))
    return _find_hint(_VALUE_HINTS_BY_SECTION.get(str(path[0]), {}), value)


def get_distribution_example(distribution: object) -> str:
    """Return an example declaration for a `distribution` such as `log_uniform_values` or `tune.choice(...)`."""
    text = str(distribution).lower()
    if "log" in text:
        return _LOG_RANGE_EXAMPLE
    if "cat" in text or "choice" in text:
        return _VALUES_EXAMPLE
    return _INT_RANGE_EXAMPLE if "int" in text else _RANGE_EXAMPLE


def _find_hint(table: dict[str, str], name: object) -> str | None:
    for foreign_names, equivalent in table.items():
        if str(name).lower() in foreign_names.split():
            return _format_hint(equivalent)
    return None


def _format_hint(equivalent: str) -> str:
    return f"here that is written `{equivalent}`".removesuffix(" ``")
