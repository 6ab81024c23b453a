"""Selects the options to search, as an expert would: the most important role first, and each from one source."""

import re
from collections.abc import Collection, Iterable

from hpo_cli.scaffolding.default_ranges import (
    LEARNING_RATE_RANK,
    Declaration,
    RangeSuggestion,
    is_model_group,
    suggest_range,
)
from hpo_cli.scaffolding.objective_selection import ObjectiveCandidate
from hpo_cli.scaffolding.options import Channel, ScriptOption

type SearchSpace = dict[ScriptOption, Declaration]

_MAX_SEARCHED_OPTIONS = 6
_MAX_OPTIONS_PER_ROLE = 2
_LOSS_DEFINITION_PATTERN = re.compile(r"smoothing|loss|criterion|focal|temperature|distill|\Aalpha\Z|\Alam(?:bda)?\Z")
"""These options may define the loss, so that two trials' losses would measure different things."""


def changes_objective(option: ScriptOption, objective: ObjectiveCandidate) -> bool:
    """Return whether a different value of `option` may make `objective` a different quantity."""
    if re.search(r"(?i)discount", objective.name):
        return bool(re.search(r"gamma|discount", option.normalized_name))
    if not objective.is_training_criterion:
        return False
    if is_model_group(option):  # A model's class often computes its own loss.
        return True
    names = [*option.name_components[:-1], option.normalized_name]
    is_penalty = option.normalized_name in ("alpha", "lambda") and "logloss" in objective.name  # As in XGBoost.
    return not is_penalty and any(map(_LOSS_DEFINITION_PATTERN.search, names))


def select_search_space(
    options: Iterable[ScriptOption], objective: ObjectiveCandidate, rejected: Collection[ScriptOption]
) -> SearchSpace:
    """Return the most important of `options`, which are in order of precedence, apart from the `rejected` ones."""
    suggestions = {
        option: suggestion
        for option in options
        if option not in rejected
        and option.is_passable
        and (option.is_requested or not changes_objective(option, objective))
        and (suggestion := suggest_range(option))
    }
    suggestions = _drop_ambiguous_options(suggestions)
    # An option without a value defers to another that has one. A given one is known to be in use.
    candidates = sorted(suggestions, key=lambda option: (option.default is None, option.source == "literals"))
    learning_rates = [option for option in candidates if suggestions[option].rank == LEARNING_RATE_RANK]
    main_option = next(iter(learning_rates or candidates), None)
    config_source = next(
        (option.source for option in (*learning_rates, *candidates) if option.channel is Channel.CONFIG), None
    )

    options_by_rank: dict[float, list[ScriptOption]] = {}
    for option in sorted(candidates, key=lambda option: not option.is_given):
        peers = options_by_rank.setdefault(suggestions[option].rank, [])
        is_other_config = option.channel is Channel.CONFIG and option.source != config_source
        if main_option and not is_other_config and _is_compatible(option, main_option) and _is_distinct(option, peers):
            peers.append(option)
    # Each role is searched once before any is searched twice, except for the learning rates of an actor and a critic.
    ranked = [
        (index > 0 and rank != LEARNING_RATE_RANK, rank, option)
        for rank, peers in options_by_rank.items()
        for index, option in enumerate(peers[:_MAX_OPTIONS_PER_ROLE])
    ]
    ranked.sort(key=lambda entry: entry[:2])
    selected = [option for _, _, option in ranked[:_MAX_SEARCHED_OPTIONS]]
    selected += [option for option in candidates if option.is_requested]
    space: SearchSpace = {}
    for option in selected:
        if all(other.manifest_key != option.manifest_key for other in space):
            space[option] = suggestions[option].declaration
    return space


def _drop_ambiguous_options(suggestions: dict[ScriptOption, RangeSuggestion]) -> dict[ScriptOption, RangeSuggestion]:
    """Drop the ambiguous `suggestions` whose role another option of their source has, and those among literals.

    A call's keyword such as `alpha` or `width` may belong to any function, for example one that draws a plot.
    """
    filled_roles = {
        (option.source, suggestion.rank)
        for option, suggestion in suggestions.items()
        if not suggestion.is_ambiguous and option.default is not None
    }
    return {
        option: suggestion
        for option, suggestion in suggestions.items()
        if option.is_requested
        or not suggestion.is_ambiguous
        or not (option.source == "literals" or (option.source, suggestion.rank) in filled_roles)
    }


def _is_compatible(option: ScriptOption, main_option: ScriptOption) -> bool:
    """Return whether to search `option` beside `main_option`. Values in the code are the last resort."""
    if main_option.default is None:  # Only `{args}` can leave it out, and that passes every parameter.
        return option.source == main_option.source
    if option.source == "literals":
        return main_option.channel is Channel.GLOBALS
    return option.channel is not Channel.GLOBALS or main_option.channel in (Channel.GLOBALS, Channel.ENVIRONMENT)


def _is_distinct(option: ScriptOption, peers: list[ScriptOption]) -> bool:
    """Return whether `option` is another quantity than the `peers` of its role, and not another way to set them."""
    if not peers:
        return True
    names = [peer.normalized_name for peer in peers]
    is_scaled_rate = any(re.search(r"base|blr", name) for name in (*names, option.normalized_name))
    is_same_source = all(peer.source == option.source for peer in peers)
    return is_same_source and option.default is not None and not is_scaled_rate
