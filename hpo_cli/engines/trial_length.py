"""Predicts a trial's number of steps, which may depend on a parameter such as the epoch count."""

import re
from collections.abc import Callable, Sequence
from itertools import islice, product

import numpy as np

from hpo_cli.core.parameter import Array, Params, is_number, to_hashable
from hpo_cli.core.space import SearchSpace
from hpo_cli.core.trial import Trial

type LengthModel = Callable[[Params], float]
"""Maps a configuration to its predicted number of steps."""

# Lengths count as equal if their logarithms span less than this. Trials that stop at the end of an
# episode differ by a few percent.
_LOG_LENGTH_TOLERANCE = 0.12
_MIN_CONCLUSIVE_TRIALS = 6
_MAX_PARAMETER_PAIRS = 200
_LENGTH_NAME_PATTERN = re.compile(
    r"(?i)(?:^|[._-])(?:(?:n|num|max|total|train)[_-]?)*(?:epochs?|steps|iter(?:ation)?s?|rounds)$"
)
_EXCLUDED_NAME_PATTERN = re.compile(r"(?i)warm|accum|eval|log|save|decay|update|patience")


def fit_length_model(space: SearchSpace, completed_trials: Sequence[Trial]) -> tuple[LengthModel | None, bool]:
    """Fit a model of the steps of `completed_trials`.

    In order of preference, it is a power law in one or two parameters, a lookup table for one
    discrete parameter, or proportional to a parameter with a name like `epochs`.

    Returns:
        The model, and whether more trials are needed for a conclusive fit. The model is None if the
        lengths are nearly constant, or random, as with a script's own early stopping.
    """
    if not completed_trials:
        return None, True
    log_lengths = np.log([max(1, trial.steps) for trial in completed_trials])
    log_params = _collect_log_params(space, completed_trials)
    if len(completed_trials) == 1:
        return _fit_by_parameter_name(log_params, log_lengths), True

    if np.ptp(log_lengths) > 0 and (model := _find_power_law(log_params, log_lengths)):
        return model, False
    if np.ptp(log_lengths) < _LOG_LENGTH_TOLERANCE:
        return None, False
    needs_more_trials = len(completed_trials) < _MIN_CONCLUSIVE_TRIALS
    if model := _fit_lookup_table(space, completed_trials, log_lengths):
        return model, needs_more_trials
    if model := _fit_by_parameter_name(log_params, log_lengths):
        return model, False
    return None, needs_more_trials


def _collect_log_params(space: SearchSpace, trials: Sequence[Trial]) -> dict[str, Array]:
    """Return the log values of each parameter that is a positive number in all `trials`."""
    log_params = {}
    for parameter in space.parameters:
        values = [trial.params.get(parameter.name, 0) for trial in trials]
        if all(is_number(value) and value > 0 for value in values):
            log_params[parameter.name] = np.log(np.array(values, dtype=float))
    return log_params


def _fit_by_parameter_name(log_params: dict[str, Array], log_lengths: Array) -> LengthModel | None:
    """Assume that length is proportional to a parameter named like `epochs`, with random variation.

    The parameter is rejected once enough trials show that it increases the residual variance.
    """
    for name, log_values in log_params.items():
        if not _LENGTH_NAME_PATTERN.search(name) or _EXCLUDED_NAME_PATTERN.search(name):
            continue
        residuals = log_lengths - log_values
        is_testable = len(log_lengths) >= _MIN_CONCLUSIVE_TRIALS and np.ptp(log_values) > 0
        if not is_testable or residuals.std() < 1.5 * log_lengths.std():
            return _build_power_law([name], np.ones(1), float(residuals.mean()))
    return None


def _find_power_law(log_params: dict[str, Array], log_lengths: Array) -> LengthModel | None:
    """Return the first power law that fits `log_lengths`, trying single parameters and then pairs."""
    single_names = [[name] for name in log_params]
    name_pairs = ([first, second] for first, second in product(log_params, repeat=2) if first < second)
    for names in [*single_names, *islice(name_pairs, _MAX_PARAMETER_PAIRS)]:
        log_values = np.column_stack([log_params[name] for name in names])
        if model := _fit_power_law(names, log_values, log_lengths):
            return model
    return None


def _fit_power_law(names: list[str], log_values: Array, log_lengths: Array) -> LengthModel | None:
    """Regress `log_lengths` on `log_values`, which has a column for each of `names`.

    Returns None unless the residuals are small and each exponent rounds to 1, as for an epoch
    count, or to −1, as for a batch size.
    """
    if len(log_lengths) <= len(names) or not np.ptp(log_values, axis=0).all():
        return None
    coefficients = np.linalg.lstsq(log_values - log_values.mean(axis=0), log_lengths - log_lengths.mean())[0]
    exponents = np.rint(coefficients)
    residuals = log_lengths - log_values @ exponents
    tolerance = min(_LOG_LENGTH_TOLERANCE, np.ptp(log_lengths) / 4)
    if not (np.abs(exponents) == 1).all() or np.ptp(residuals) > tolerance:
        return None
    return _build_power_law(names, exponents, float(residuals.mean()))


def _build_power_law(names: list[str], exponents: Array, intercept: float) -> LengthModel:
    def predict_length(params: Params) -> float:
        log_values = np.log([max(params.get(name, 1), 1e-300) for name in names])
        return float(np.exp(intercept + log_values @ exponents))

    return predict_length


def _fit_lookup_table(space: SearchSpace, trials: Sequence[Trial], log_lengths: Array) -> LengthModel | None:
    """Fit one length per value of the first parameter with listed values that explains `log_lengths`."""
    for parameter in space.parameters:
        if not parameter.values:
            continue
        groups: dict[object, list[float]] = {}
        for trial, log_length in zip(trials, log_lengths.tolist(), strict=True):
            groups.setdefault(to_hashable(trial.params.get(parameter.name)), []).append(log_length)
        has_replicates = len(groups) < len(log_lengths) - 1
        if has_replicates and all(np.ptp(group) < _LOG_LENGTH_TOLERANCE for group in groups.values()):
            return _build_lookup_table(parameter.name, groups, log_lengths.max())
    return None


def _build_lookup_table(name: str, groups: dict[object, list[float]], default_log_length: float) -> LengthModel:
    """Predict the geometric mean length for a value of `name`, from its log lengths in `groups`."""

    def predict_length(params: Params) -> float:
        log_lengths = groups.get(to_hashable(params.get(name)), [default_log_length])
        return float(np.exp(np.mean(log_lengths)))

    return predict_length
