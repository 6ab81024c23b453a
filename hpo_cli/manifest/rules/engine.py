"""Rules for the engine: its budget, PBT's options, and keys that the engine would ignore."""

import math
from collections.abc import Collection, Iterator
from itertools import pairwise

from hpo_cli.manifest.diagnostics import Diagnostic, KeyPath
from hpo_cli.manifest.resolve import (
    DEFAULT_GENERATION_COUNT,
    DEFAULT_POPULATION_SIZE,
    MULTI_FREQUENCY_BRACKET_KEYS,
    MUTATION_METHOD_KEYS,
    SELECTION_STRATEGY_KEYS,
    resolve_evo_steps,
    resolve_selection_options,
)
from hpo_cli.manifest.schema import BUDGET_KEYS, Manifest, MutationConfig

_ENGINES_BY_OPTION = {
    "n_initial": ("auto", "tpe", "gp_bo"),
    "gamma": ("tpe",),
    "n_candidates": ("tpe",),
    "acquisition": ("gp_bo",),
}
_MIN_SUBPOPULATION_SIZE = 3

# Values for `Diagnostic.depends_on`.
_TRAINING_PATHS: tuple[KeyPath, ...] = ((), ("training",))
_POP_SIZE_PATHS: tuple[KeyPath, ...] = ((), ("training", "pop_size"))


def check_engine(manifest: Manifest) -> Iterator[Diagnostic]:
    """Check the options and the budget of the engine that `manifest` selects."""
    engine_name = "pbt" if manifest.is_pbt else manifest.engine.name
    for key, engine_names in _ENGINES_BY_OPTION.items():
        if manifest.engine.is_set(key) and engine_name not in engine_names:
            message = f"is an option of {engine_names[-1]}, and {engine_name} would ignore it; remove it"
            yield Diagnostic(("engine", key), message)
    if manifest.is_pbt:
        yield from _check_search_only_keys(manifest)
        yield from _check_pbt_budget(manifest)
        yield from _check_selection(manifest)
        yield from _check_mutation(manifest)
    else:
        yield from _check_pbt_only_keys(manifest)
        yield from _check_search_budget(manifest)
        yield from _check_warm_start(manifest)
        yield from _check_early_stopping(manifest)


def _check_pbt_only_keys(manifest: Manifest) -> Iterator[Diagnostic]:
    """Reject the keys that a search would ignore."""
    paths: list[KeyPath] = [(key,) for key in ("selection_strategy", "mutation") if manifest.is_set(key)]
    paths += [("training", key) for key in ("pop_size", "evo_steps") if manifest.training.is_set(key)]
    for name, config in manifest.search_space.items():
        paths += [("search_space", name, key) for key in ("mutable", "initial", "mutation") if config.is_set(key)]
    trial_keys = ("first_args", "resume_args", "checkpoint_paths")
    paths += [("trial", key) for key in trial_keys if manifest.trial.is_set(key)]
    for path in paths:
        yield Diagnostic(path, "only PBT reads this; remove it, or use `engine: pbt`", depends_on=_POP_SIZE_PATHS)


def _check_search_budget(manifest: Manifest) -> Iterator[Diagnostic]:
    """Check that a search terminates: by exhausting a finite grid, or by a budget."""
    training = manifest.training
    if manifest.engine.name == "grid":
        for name, config in manifest.searched_parameters.items():
            if config.values is None and config.type != "int" and not config.step and config.min != config.max:
                path = ("search_space", name)
                yield Diagnostic(path, "a grid needs a finite list; add a `step`, or give `values`", depends_on=(path,))
    elif not any(getattr(training, key) for key in BUDGET_KEYS):
        message = "needs a budget: `max_trials`, `max_time`, `max_total_steps`, `max_cost` or `patience`"
        yield Diagnostic(("training",), message, depends_on=_TRAINING_PATHS)
    if manifest.trial.kind == "trainer" and not training.max_steps:
        message = "a trainer needs `max_steps`, the length of one trial"
        yield Diagnostic(("training",), message, depends_on=_TRAINING_PATHS)
    if bool(training.max_cost) != bool(training.cost_metric):
        message = "`max_cost` and `cost_metric` go together; add the other one, or use `max_time` for seconds"
        yield Diagnostic(("training",), message, depends_on=_TRAINING_PATHS)


def _check_warm_start(manifest: Manifest) -> Iterator[Diagnostic]:
    if manifest.warm_start and not manifest.engine.is_adaptive:
        message = f"{manifest.engine.name} learns from no results; remove it, or use `engine: auto`"
        yield Diagnostic(("warm_start",), message)


def _check_early_stopping(manifest: Manifest) -> Iterator[Diagnostic]:
    early_stopping = manifest.early_stopping
    if early_stopping is None:
        return
    if early_stopping.method == "auto" and early_stopping.is_set("reduction_factor"):
        yield Diagnostic(("early_stopping", "reduction_factor"), "only `method: asha` reads this; remove it")
    max_steps = manifest.training.max_steps
    if max_steps and (early_stopping.min_steps or 1) >= max_steps:
        message = f"must be below max_steps ({max_steps}), or nothing is stopped"
        yield Diagnostic(("early_stopping", "min_steps"), message)


def _check_search_only_keys(manifest: Manifest) -> Iterator[Diagnostic]:
    """Reject the keys and values that PBT does not support."""
    training = manifest.training
    if manifest.trial.function:
        yield Diagnostic(("trial", "function"), "PBT copies checkpoints, so use a `trainer` or a `command`")
    if manifest.first_objective.aggregate == "best":
        yield Diagnostic(("objective", "aggregate"), "PBT ranks the latest weights; remove it")
    if manifest.confirm:
        yield Diagnostic(("confirm",), "PBT has no finalists; remove it, and use `hpo replay --seed N`")
    if manifest.early_stopping:
        yield Diagnostic(("early_stopping",), "PBT replaces weak members itself; remove it")
    if training.max_trials:
        yield Diagnostic(("training", "max_trials"), "PBT would ignore it; use `pop_size` and `max_steps`")
    if training.max_cost or training.cost_metric:
        yield Diagnostic(("training", "max_cost"), "is for a search; use `max_total_steps`")
    if training.patience:
        yield Diagnostic(("training", "patience"), "is for a search; use `max_steps`, or objective.target")
    if manifest.trial.repeats > 1:
        yield Diagnostic(("trial", "repeats"), "PBT trains each member once; use objective.window for noise")
    if manifest.reproducible and manifest.selection_strategy.asynchronous:
        yield Diagnostic(("reproducible",), "cannot go with `asynchronous: true`")


def _check_pbt_budget(manifest: Manifest) -> Iterator[Diagnostic]:
    """Check that PBT has a budget, and that it is consistent with the population size and the interval."""
    training = manifest.training
    if not (training.max_steps or training.max_time or training.max_total_steps):
        message = "needs a budget: `max_steps`, the steps of one member, or `max_time` or `max_total_steps`"
        yield Diagnostic(("training",), message, depends_on=_TRAINING_PATHS)
    pop_size = training.pop_size or DEFAULT_POPULATION_SIZE
    config_count = len(manifest.first_trials)
    if any(config.is_set("default") for config in manifest.searched_parameters.values()):
        config_count += 1
    if config_count > pop_size:
        message = (
            f"with any defaults there are {config_count} configurations for {pop_size} members; "
            "raise pop_size, or remove some"
        )
        yield Diagnostic(("first_trials",), message, depends_on=_POP_SIZE_PATHS)
    if training.max_total_steps and training.max_total_steps < pop_size:
        message = f"does not cover one step of each of the {pop_size} members; raise it"
        yield Diagnostic(("training", "max_total_steps"), message, depends_on=_POP_SIZE_PATHS)
    if training.max_steps and training.evo_steps and training.evo_steps >= training.max_steps:
        message = "is not below max_steps, so nothing will be selected"
        yield Diagnostic(("training", "evo_steps"), message, is_warning=True)


def _check_selection(manifest: Manifest) -> Iterator[Diagnostic]:
    selection = manifest.selection_strategy
    for strategy, keys in SELECTION_STRATEGY_KEYS.items():
        if strategy == selection.strategy:
            continue
        for key in filter(selection.is_set, keys):
            message = f"belongs to `strategy: {strategy}`, and {selection.strategy} would ignore it"
            yield Diagnostic(("selection_strategy", key), message, depends_on=(("selection_strategy",),))
    if selection.strategy == "multi_frequency":
        yield from _check_multi_frequency(manifest)


def _check_multi_frequency(manifest: Manifest) -> Iterator[Diagnostic]:
    """Check that the subpopulations partition the population, and the brackets each subpopulation."""

    def create_diagnostic(key: str, message: str, is_warning: bool = False) -> Diagnostic:
        depends_on = (("selection_strategy",), ("training", "pop_size"))
        return Diagnostic(("selection_strategy", key), message, is_warning=is_warning, depends_on=depends_on)

    pop_size = manifest.training.pop_size
    max_steps = manifest.training.max_steps
    subpopulation_count = manifest.selection_strategy.n_subpopulations
    options = resolve_selection_options(manifest.selection_strategy, pop_size or 0)

    ratios = options["evolution_frequency_ratios"]
    if len(ratios) != subpopulation_count:
        message = f"needs one ratio for each of the {subpopulation_count} subpopulations"
        yield create_diagnostic("evolution_frequency_ratios", message)
    elif any(ratio >= next_ratio for ratio, next_ratio in pairwise(ratios)):
        yield create_diagnostic("evolution_frequency_ratios", "must increase strictly, as in [1, 5]")
    elif max_steps:
        selection_count = _estimate_selection_count(manifest, max_steps)
        if ratios[-1] > selection_count:
            message = (
                f"{ratios[-1]} exceeds the run's {selection_count} selections, so that subpopulation never evolves"
            )
            yield create_diagnostic("evolution_frequency_ratios", message, is_warning=True)

    min_pop_size = _MIN_SUBPOPULATION_SIZE * subpopulation_count
    if pop_size is None:
        yield Diagnostic(("training", "pop_size"), "multi_frequency needs it; 16 is usual", depends_on=_TRAINING_PATHS)
    elif pop_size < min_pop_size:
        message = f"must be at least {min_pop_size}: three members for each of {subpopulation_count} subpopulations"
        yield Diagnostic(("training", "pop_size"), message)
    elif pop_size % subpopulation_count:
        message = f"{subpopulation_count} must divide pop_size ({pop_size}); change one"
        yield create_diagnostic("n_subpopulations", message)
    else:
        subpopulation_size = pop_size // subpopulation_count
        bracket_sizes = [options[key] for key in MULTI_FREQUENCY_BRACKET_KEYS]
        if sum(bracket_sizes) != subpopulation_size or options["n_losers"] < 1:
            message = (
                f"{' + '.join(MULTI_FREQUENCY_BRACKET_KEYS)} must be {subpopulation_size}, the size of "
                f"a subpopulation, with at least one loser; they are {' + '.join(map(str, bracket_sizes))}"
            )
            yield create_diagnostic("n_losers", message)


def _estimate_selection_count(manifest: Manifest, max_steps: int) -> int:
    """Count the selections within `max_steps`. The count is approximate if the engine chooses the intervals."""
    if evo_steps := resolve_evo_steps(manifest):
        return math.ceil(max_steps / evo_steps) - 1
    return min(max_steps, DEFAULT_GENERATION_COUNT) - 1


def _check_mutation(manifest: Manifest) -> Iterator[Diagnostic]:
    method_by_name = {name: manifest.get_mutation_config(name).method for name in manifest.search_space}
    all_methods = {manifest.mutation.method, *method_by_name.values()}
    yield from _check_unused_mutation_options(("mutation",), manifest.mutation, all_methods)
    for name, config in manifest.search_space.items():
        path = ("search_space", name, "mutation")
        if config.mutation and not config.mutable:
            yield Diagnostic(path, "has no effect with `mutable: false`; remove one")
        elif config.mutation:
            yield from _check_unused_mutation_options(path, config.mutation, {method_by_name[name]})


def _check_unused_mutation_options(
    path: KeyPath, mutation: MutationConfig, active_methods: Collection[str]
) -> Iterator[Diagnostic]:
    """Reject the options in `mutation`, the section at `path`, that none of `active_methods` reads."""
    for method, keys in MUTATION_METHOD_KEYS.items():
        if method in active_methods:
            continue
        for key in filter(mutation.is_set, keys):
            message = f"only `method: {method}` reads this; remove it, or change the method"
            yield Diagnostic((*path, key), message, depends_on=(path, ("mutation",)))
