"""Default search ranges for commonly tuned options, derived from each option's name and value."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from hpo_cli.core.parameter import is_number
from hpo_cli.scaffolding.options import ScriptOption

Declaration = dict[str, Any]
"""An entry of `search_space`."""

LEARNING_RATE_RANK = 0


class RangeSuggestion(NamedTuple):
    rank: float
    """The option's typical importance, with 0 the most important. Options of one rank have the same role."""
    declaration: Declaration
    is_ambiguous: bool = False
    """Whether the option's name often means something else, as `eta` and `alpha` do."""


def _round_bound(value: float) -> float:
    return float(f"{value:.2g}")


def _build_log_range(default: float, factor: float, nonzero_values: tuple[float, ...] = ()) -> Declaration | None:
    """Span `factor` on both sides of `default`, capped near 1. For a zero `default`, list `nonzero_values`."""
    if default <= 0:
        return {"values": [0.0, *nonzero_values]} if nonzero_values else None
    high = min(default * factor, 1.0 if default < 1 else 3 * default)
    return {"min": _round_bound(default / factor), "max": _round_bound(high), "log": True}


def _build_regularization_range(default: float) -> Declaration:
    if default <= 0:
        return {"values": [0.0, 0.01, 0.1, 1.0, 10.0]}
    return {"min": _round_bound(default / 30), "max": _round_bound(default * 30), "log": True}


def _build_fraction_range(default: float, low: float, high: float) -> Declaration | None:
    """Span `low` to `high`, extended to include `default`."""
    return {"min": float(min(low, default)), "max": float(max(high, default))} if default <= 1 else None


def _build_dropout_range(default: float) -> Declaration | None:
    return _build_fraction_range(default, 0.0, round(min(max(0.5, default + 0.2), 0.9), 2))


def _build_reverse_log_range(default: float) -> Declaration | None:
    """Search `1 - value` on a log scale, for a decay rate such as momentum."""
    if not 0 <= default < 1:
        return None
    low = max(min(0.5, default), 1 - 5 * (1 - default))
    high = 1 - (1 - max(default, 0.9)) / 10
    return {"min": round(float(low), 8), "max": round(high, 10), "log": "reverse"}


def _build_gamma_range(default: float) -> Declaration | None:
    """Treat a large `default` as a discount or decay factor, and a small one as a kernel or penalty coefficient."""
    if default >= 0.5:
        return _build_reverse_log_range(default)
    return _build_log_range(default, 30, (0.01, 0.1, 1.0, 10.0))


def _build_tau_range(default: float) -> Declaration | None:
    """Treat a large `default` as the decay rate of an average, and a small one as its step size."""
    if default == 1:  # The target network is replaced, and a larger step would overshoot.
        return {"min": 0.01, "max": 1.0, "log": True}
    return _build_reverse_log_range(default) if 0.5 < default < 1 else _build_log_range(default, 5)


def _build_size_choices(default: float) -> Declaration | None:
    """List `default` times powers of two, since a size often has a divisibility requirement."""
    if not isinstance(default, int) or default < 1:
        return None
    sizes = [default // 2] if default % 2 == 0 else []
    sizes += [default, 2 * default, 4 * default]
    return {"values": sizes if default < 512 else sizes[:3]}


def _build_integer_range(default: float) -> Declaration | None:
    if not isinstance(default, int) or default < 1:
        return None
    if default > 12:
        return {"type": "int", "min": default // 4, "max": default * 4, "log": True}
    return {"type": "int", "min": max(1, default // 2), "max": max(2 * default, default + 2)}


_PREFIX = r"(?:\w+_)?"
_COMPONENT_PATTERN = (
    r"model|net(?:work)?|backbone|head|classifier|enc(?:oder)?|dec(?:oder)?|gen(?:erator)?|disc(?:riminator)?"
    r"|policy|value|actor|critic|pi|[gdqv]"
)
"""The parts of a model that may have a learning rate of their own, as in `lr_backbone`."""
_LEARNING_RATE_PATTERN = (
    rf"{_PREFIX}(?:[bv]?lr0?|l_?rate|learn(?:ing)?_?rate)(?:_(?:base|init|initial|max|start|{_COMPONENT_PATTERN}))?"
    r"|eta0?|step_?size|shrinkage(?:_rate)?"
)
_BATCH_SIZE_PATTERN = (
    r"(?:(?:per_device_|per_gpu_)?train(?:ing)?_)?(?:mini_?|micro_)?batch(?:_?size(?:_train\w*)?)?|bsz?|ims_per_batch"
)
_WIDTH_PATTERN = (
    r"(?:n_?|num_)?hid(?:den)?(?:_(?:size|dim|units|channels|features))?(?:_?\d)?"
    r"|(?:lstm|rnn|mlp)_hidden_(?:size|dim)|width|units|d_model|n_embd|embed(?:ding)?_dim"
)
# In order of importance: an option's rank is the index of its pattern.
_RANGE_BUILDER_BY_PATTERN: dict[str, Callable[[float], Declaration | None]] = {
    _LEARNING_RATE_PATTERN: partial(_build_log_range, factor=20),
    r"lora_(?:r|rank|dim)": _build_size_choices,
    r"lora_alpha": _build_size_choices,
    rf"{_PREFIX}weight_?decay(?:_rate)?|wd|wdecay|l2(?:_(?:reg\w*|penalty|coef|lambda|weight))?": partial(
        _build_log_range, factor=30, nonzero_values=(1e-5, 1e-4, 1e-3, 0.01, 0.1)
    ),
    r"(?:num|max)_leaves|max_leaf_nodes": _build_integer_range,
    r"max_depth|n_neighbors": _build_integer_range,
    r"min_child_samples|min_data_in_leaf|min_samples_(?:leaf|split)": _build_integer_range,
    rf"{_PREFIX}(?:p?drop(?:_?out)?(?:_(?:rate|ratio|prob|probability|p))?|drop_path(?:_rate)?)": _build_dropout_range,
    r"(?:sgd_)?momentum": _build_reverse_log_range,
    r"gamma|discount(?:_factor|ing)?": _build_gamma_range,
    r"gae_lambda|lambda_gae|lmbda|lam": _build_reverse_log_range,
    r"ent(?:ropy)?_(?:coeff?|coefficient|cost|beta|weight)": partial(
        _build_log_range, factor=10, nonzero_values=(1e-4, 1e-3, 0.01)
    ),
    r"clip_(?:coef|range|ratio|param|eps|epsilon)|eps_clip": partial(_build_fraction_range, low=0.1, high=0.4),
    _BATCH_SIZE_PATTERN: _build_size_choices,
    _WIDTH_PATTERN: _build_size_choices,
    r"subsample|bagging_fraction": partial(_build_fraction_range, low=0.5, high=1.0),
    r"colsample_by(?:tree|level|node)|feature_fraction|rsm": partial(_build_fraction_range, low=0.5, high=1.0),
    r"l1_ratio": partial(_build_fraction_range, low=0.0, high=1.0),
    r"min_child_weight": _build_regularization_range,
    r"c|alpha|reg_lambda|reg_alpha|lambda(?:_l[12])?|l2_leaf_reg|random_strength": _build_regularization_range,
    r"update_epochs|ppo_epochs?|k_epochs?": _build_integer_range,
    r"tau": _build_tau_range,
    r"exploration_fraction": partial(_build_fraction_range, low=0.05, high=0.5),
    r"target_(?:network_frequency|update(?:_interval|_freq)?)": _build_integer_range,
    r"(?:n_?|num_)?(?:hidden_)?layers?|depth": _build_integer_range,
    r"warmup_(?:ratio|proportion)": partial(_build_fraction_range, low=0.0, high=0.2),
    r"(?:label_)?smoothing(?:_factor)?": partial(_build_fraction_range, low=0.0, high=0.2),
}
_BATCH_SIZE_RANK = list(_RANGE_BUILDER_BY_PATTERN).index(_BATCH_SIZE_PATTERN)
_UNTUNED_PREFIX_PATTERN = re.compile(
    r"(?:eval|evaluation|test|val|valid|validation|infer|inference|predict|sample|generation|ema|swa|bn|batch_?norm"
    r"|teacher)(?:data)?(?:set|loader)?(?:_|\Z)"
)
"""An option whose name or section starts with one of these does not configure the training, or is best left alone."""
_AMBIGUOUS_NAMES = ("eta", "step_size", "stepsize", "alpha", "c", "width", "depth")
_AUXILIARY_RATE_PATTERN = re.compile(r"(?:\A|_)(?:min|minimum|end|final|warmup|warm|decay|scale|auto|use|log)_")
_UNSET_LEARNING_RATE_PATTERN = re.compile(r"lr|learning_rate")
_LEARNING_RATE_GRID = (1e-5, 3e-5, 1e-4, 3e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3)

_CATEGORICAL_PATTERN = re.compile(r"optimi[sz]er|optim|opt|activation|act|kernel|(?:lr_)?schedule(?:r|r_type)?|norm")
_ESTIMATOR_CHOICE_ROLES = ("criterion", "max_features", "weights", "splitter", "penalty", "solver")
_MODEL_GROUP_PATTERN = re.compile(r"models?|net|network|arch|architecture|backbone|encoder|classifier|estimator")
_CATEGORICAL_RANK = _BATCH_SIZE_RANK + 0.5
_REQUESTED_RANK = LEARNING_RATE_RANK + 0.25
_MODEL_GROUP_RANK = LEARNING_RATE_RANK + 0.5
_MAX_CHOICE_COUNT = 6
_COMMON_CHOICES = ("sgd", "adam", "adamw", "rmsprop", "relu", "gelu", "silu", "tanh", "linear", "cosine", "constant")
"""A long list of choices is reduced to these, since most others need special hardware, packages or options."""
_BOOLEAN_PATTERN = re.compile(
    r"(?:no_|use_)?(?:nesterov|augment\w*|batch_?norm|bn|amsgrad|residual|mixup|anneal_lr|norm_adv)"
)
_BOOLEAN_RANK = len(_RANGE_BUILDER_BY_PATTERN)


def suggest_range(option: ScriptOption) -> RangeSuggestion | None:
    """Return a range if `option` is commonly tuned or is requested. Seeds, paths and lengths are not commonly tuned."""
    suggestion = _suggest_usual_range(option)
    if suggestion or not option.is_requested:
        return suggestion
    declaration = _build_generic_declaration(option)
    return RangeSuggestion(_REQUESTED_RANK, declaration | {"default": option.default}) if declaration else None


def is_learning_rate(option: ScriptOption) -> bool:
    suggestion = suggest_range(option)
    return suggestion is not None and suggestion.rank == LEARNING_RATE_RANK


def _suggest_usual_range(option: ScriptOption) -> RangeSuggestion | None:
    name = option.normalized_name
    default = option.default
    if isinstance(default, bool):
        is_tuned = _BOOLEAN_PATTERN.fullmatch(name)
        return RangeSuggestion(_BOOLEAN_RANK, build_boolean_declaration(option)) if is_tuned else None
    sections = option.name_components[:-1]
    if any(map(_UNTUNED_PREFIX_PATTERN.match, (*sections, name))) or option.takes_multiple_values:
        return None
    if option.choices and not is_number(default):
        return _suggest_choices(option)
    if default is None and _UNSET_LEARNING_RATE_PATTERN.fullmatch(name):
        # The baseline must leave it unset, which only a list of values can express.
        return RangeSuggestion(LEARNING_RATE_RANK, {"values": [None, *_LEARNING_RATE_GRID], "default": None})
    if not is_number(default) or not 0 <= default < float("inf"):
        return None
    if suggestion := _suggest_numeric_range(option, option.role or name):
        return suggestion._replace(is_ambiguous=not option.role and name in _AMBIGUOUS_NAMES)
    # A name of several words keeps its meaning after a qualifier, as in `forest_max_depth`.
    qualifier, _, base_name = name.partition("_")
    if "_" in base_name and qualifier not in ("max", "min") and not _UNTUNED_PREFIX_PATTERN.match(base_name):
        suggestion = None if _AUXILIARY_RATE_PATTERN.search(name) else _suggest_numeric_range(option, base_name)
    return suggestion._replace(is_ambiguous=True) if suggestion else None


def _suggest_numeric_range(option: ScriptOption, name: str) -> RangeSuggestion | None:
    """Return the range of the usual parameter `name`, around the default of `option`."""
    default = option.default
    for rank, (pattern, build_range) in enumerate(_RANGE_BUILDER_BY_PATTERN.items()):
        if not re.fullmatch(pattern, name):
            continue
        is_interval = name in _AMBIGUOUS_NAMES and isinstance(default, int)  # As a scheduler's `step_size` is.
        if rank == LEARNING_RATE_RANK and (is_interval or _AUXILIARY_RATE_PATTERN.search(name)):
            continue
        declaration = {"values": list(option.choices)} if default in option.choices else build_range(default)
        if declaration and rank == _BATCH_SIZE_RANK and option.is_given:  # It was probably chosen to fit in memory.
            declaration["values"] = [size for size in declaration["values"] if size <= 2 * default]
        return RangeSuggestion(rank, declaration | {"default": default}) if declaration else None
    return None


def _build_generic_declaration(option: ScriptOption) -> Declaration | None:
    """Declare values around the default of `option`, whose name does not tell its scale."""
    default = option.default
    if option.takes_multiple_values:
        return None
    if isinstance(default, bool):
        return build_boolean_declaration(option)
    if default in option.choices:
        return {"values": list(option.choices)} if len(option.choices) > 1 else None
    if not is_number(default) or not 0 <= default < float("inf"):
        return None
    if isinstance(default, int):
        return _build_integer_range(default)
    return _build_log_range(default, 10, (0.001, 0.01, 0.1))


def _suggest_choices(option: ScriptOption) -> RangeSuggestion | None:
    choices = list(option.choices)
    if len(choices) > _MAX_CHOICE_COUNT:
        choices = [choice for choice in choices if str(choice).lower() in _COMMON_CHOICES][:_MAX_CHOICE_COUNT]
    if option.default not in choices or len(choices) < 2:
        return None
    declaration = {"values": choices, "default": option.default}
    if is_model_group(option):  # A model that the command names is the one that the user is tuning.
        return None if option.is_given else RangeSuggestion(_MODEL_GROUP_RANK, declaration)
    is_tuned = option.role in _ESTIMATOR_CHOICE_ROLES or _CATEGORICAL_PATTERN.fullmatch(
        option.role or option.normalized_name
    )
    return RangeSuggestion(_CATEGORICAL_RANK, declaration) if is_tuned else None


def is_model_group(option: ScriptOption) -> bool:
    """Return whether `option` is a config group whose choices are models."""
    return option.is_config_group and bool(_MODEL_GROUP_PATTERN.fullmatch(option.normalized_name))


def build_boolean_declaration(option: ScriptOption) -> Declaration:
    """Declare both values of the boolean `option`, with its flags if it has any."""
    declaration: Declaration = {"values": [False, True], "default": bool(option.default)}
    flags = {key: flag for key, flag in (("true", option.true_flag), ("false", option.false_flag)) if flag}
    if flags:
        declaration["flag"] = flags
    return declaration
