"""Detects a reverted mutation of a parameter that no optimizer was observed to hold.

The evidence is that results are exactly equal. If the trial does not repeat from its seed, it is
that the next checkpoint still holds the old value.
"""

import math
from collections.abc import Collection, Generator, Iterable, Sequence
from enum import Enum, auto
from itertools import combinations

import numpy as np

from hpo_cli.core.parameter import Parameter, Params, is_number
from hpo_cli.core.seeds import RandomStream, create_rng, derive_trial_seed
from hpo_cli.core.trial import ParameterEvidence, Trial, TrialState, TrialSuggestion
from hpo_cli.manifest.schema import Manifest


class MutationEffect(Enum):
    """What happens to a mutated parameter when a trial loads its checkpoint."""

    APPLIED = auto()
    REVERTED = auto()
    STALE = auto()
    """It is still saved with its old value, and the results are too noisy to show that the new one is used."""
    UNVERIFIED = auto()
    """Nothing shows that it is reverted, but the results are too noisy to show that it is applied."""
    LOAD_FAILED = auto()
    UNKNOWN = auto()


type ProbeGenerator = Generator[list[TrialSuggestion], list[Trial], dict[str, MutationEffect]]
"""Yields batches of probe trials, is sent their results, and returns each parameter's effect."""

_REVERTED_MUTATION_ADVICE = (
    "apply it after loading, as a restored optimizer has its old values; or give it `mutable: false` in a new run"
)
_MAX_PROBED_PARAMETERS = 12
_LOW_PRECISION_DIGITS = 4  # Values with no more significant digits than this may tie by chance.
_METRIC_RELATIVE_TOLERANCE = 1e-3


def describe_reverted_mutation(name: str, effect: MutationEffect = MutationEffect.REVERTED) -> str | None:
    """Return why PBT cannot mutate the parameter `name`, which has `effect`, or None if it can."""
    if effect not in (MutationEffect.REVERTED, MutationEffect.STALE):
        return None
    evidence = ": the next checkpoint still holds its old value" if effect is MutationEffect.STALE else ""
    return (
        f"a mutation of {name} has no effect after load{evidence}, so the schedule would not be the one trained; "
        f"{_REVERTED_MUTATION_ADVICE}"
    )


def probe_mutations(manifest: Manifest, parent: Trial, steps: int) -> ProbeGenerator:
    """Test whether a mutation of each parameter affects training from the checkpoint of `parent`.

    A control trial continues `parent` unchanged for `steps`. For each parameter, a mutant does the
    same with a distant value, on the same seed. If the two tie, further probes determine the cause.
    The control runs twice, since a difference means nothing unless it repeats.
    """
    rng = create_rng(manifest.seed, RandomStream.ANALYSIS, 1)
    configs_by_name = {}
    for parameter in _select_probed_parameters(manifest, parent, is_observed=False):
        if configs := _build_distant_configs(manifest, parent, parameter, rng):
            configs_by_name[parameter.name] = configs
    if not configs_by_name:
        return {}

    continuation = _suggest_continuation(parent)
    batch_configs = [parent.params, *(configs[0] for configs in configs_by_name.values()), parent.params]
    control, *mutants = yield [continuation.copy_suggestion(max_steps=steps, params=params) for params in batch_configs]
    is_noisy = not _has_equal_value(mutants.pop(), control)

    effects: dict[str, MutationEffect] = {}
    for (name, configs), mutant in zip(configs_by_name.items(), mutants, strict=True):
        if mutant.phase == "load":
            effects[name] = MutationEffect.LOAD_FAILED
        elif has_evidence(mutant, name, ParameterEvidence.APPLIED):
            effects[name] = MutationEffect.APPLIED
        elif is_noisy:
            is_stale = has_evidence(mutant, name, ParameterEvidence.STALE)
            effects[name] = MutationEffect.STALE if is_stale else MutationEffect.UNVERIFIED
        elif not _has_equal_value(mutant, control):
            effects[name] = MutationEffect.APPLIED
        elif MutationEffect.REVERTED in effects.values():
            effects[name] = MutationEffect.UNKNOWN  # One reverted parameter suffices to abort.
        else:
            effects[name] = yield from _probe_tied_mutation(parent, continuation, control, configs, steps)
    return effects


def probe_observed_parameters(manifest: Manifest, parent: Trial, steps: int) -> ProbeGenerator:
    """Mutate the parameters that an optimizer held in `parent`, for `steps`. The worker verifies their effect.

    A run needs no such probe, since each of its intervals is verified.
    """
    rng = create_rng(manifest.seed, RandomStream.ANALYSIS, 2)
    continuation = _suggest_continuation(parent).copy_suggestion(max_steps=steps)
    config_by_name = {
        parameter.name: configs[-1]
        for parameter in _select_probed_parameters(manifest, parent, is_observed=True)
        if (configs := _build_distant_configs(manifest, parent, parameter, rng))
    }
    if not config_by_name:
        return {}
    all_mutated = parent.params | {name: config[name] for name, config in config_by_name.items()}
    if len(config_by_name) > 1 and manifest.space.is_feasible(all_mutated):
        (mutant,) = yield [continuation.copy_suggestion(params=all_mutated)]
        if mutant.phase != "load":
            return dict.fromkeys(config_by_name, MutationEffect.APPLIED)
    mutants = yield [continuation.copy_suggestion(params=config) for config in config_by_name.values()]
    return {
        name: MutationEffect.LOAD_FAILED if mutant.phase == "load" else MutationEffect.APPLIED
        for name, mutant in zip(config_by_name, mutants, strict=True)
    }


def _suggest_continuation(parent: Trial) -> TrialSuggestion:
    return parent.copy_suggestion(
        role="probe",
        seed=derive_trial_seed(parent.seed, 1),
        start_step=parent.end_step,
        parent_id=parent.id,
        sampler_state=None,
    )


def _probe_tied_mutation(
    parent: Trial, continuation: TrialSuggestion, control: Trial, distant_configs: Sequence[Params], steps: int
) -> Generator[list[TrialSuggestion], list[Trial], MutationEffect]:
    """Determine why `distant_configs[0]` tied with `control` after `steps` from the `parent` checkpoint.

    The mutation is reverted if the tie persists in full-length `continuation` trials, although
    training makes progress and the parameter affects a trial that starts without a checkpoint.
    """
    configs = []
    was_shortened = steps != parent.max_steps
    if was_shortened:  # A short probe may end before the parameter has an effect.
        configs += [parent.params, distant_configs[0]]
    if float(f"{control.value:.{_LOW_PRECISION_DIGITS}g}") == control.value:
        configs += distant_configs[1:]
    from_scratch, *continued_trials = yield [
        parent.copy_suggestion(role="probe", params=distant_configs[0], sampler_state=None),
        *(continuation.copy_suggestion(params=params) for params in configs),
    ]

    if was_shortened:
        control = continued_trials[0]
    if not all(_has_equal_value(trial, control) for trial in continued_trials):
        return MutationEffect.APPLIED
    if control.value != parent.value and not _has_equal_value(from_scratch, parent):
        return MutationEffect.REVERTED
    return MutationEffect.UNKNOWN


def find_reverted_parameter(
    names: Collection[str], initial_trials: Sequence[Trial], clone: Trial, parent: Trial
) -> str | None:
    """Return one of `names` that was mutated in `clone`, but that it reports with the value of `parent`.

    A metric is taken to report a parameter if the two are equal in `parent` and in all of
    `initial_trials`, which must have at least two distinct values of it.
    """
    for name, value in clone.params.items():
        parent_value = parent.params.get(name)
        if name not in names or not (is_number(value) and is_number(parent_value)):
            continue
        if math.isclose(value, parent_value or 0, rel_tol=10 * _METRIC_RELATIVE_TOLERANCE):
            continue
        active_trials = [trial for trial in initial_trials if name in trial.params]
        for metric, reported_value in clone.metrics.items():
            reports_parameter = all(
                _is_close(trial.metrics.get(metric), trial.params[name]) for trial in (*active_trials, parent)
            )
            if (
                reports_parameter
                and len({trial.params[name] for trial in active_trials}) > 1
                and _is_close(reported_value, parent_value)
            ):
                return name
    return None


def has_repeated_probe(trials: Iterable[Trial]) -> bool:
    """Return whether two probes among `trials` had the same inputs, and also the same result."""
    probes = [trial for trial in trials if trial.role == "probe" and trial.parent_id is not None]
    return any(
        (first.params, first.seed, first.max_steps) == (second.params, second.seed, second.max_steps)
        and _has_equal_value(first, second)
        for first, second in combinations(probes, 2)
    )


def has_evidence(trial: Trial, name: str, evidence: ParameterEvidence) -> bool:
    return (trial.parameter_evidence or {}).get(name) == evidence


def _select_probed_parameters(manifest: Manifest, parent: Trial, is_observed: bool) -> list[Parameter]:
    """Return the first parameters that a mutation of `parent` can change, and that an optimizer held or did not."""
    parameters = []
    for parameter in manifest.space.parameters:
        config = manifest.get_mutation_config(parameter.name)
        can_change = parameter.kind != "category" or config.method == "bandit" or config.resample_probability
        is_mutable = can_change and manifest.search_space[parameter.name].mutable and parameter.name in parent.params
        if is_mutable and has_evidence(parent, parameter.name, ParameterEvidence.APPLIED) == is_observed:
            parameters.append(parameter)
    return parameters[:_MAX_PROBED_PARAMETERS]


def _build_distant_configs(
    manifest: Manifest, parent: Trial, parameter: Parameter, rng: np.random.Generator
) -> list[Params]:
    """Return up to two feasible variants of `parent` with `parameter` at a bound or at its center.

    They are in descending order of distance from `parent`.
    """
    space = manifest.space
    parent_coordinate = parameter.encode(parent.params[parameter.name])
    configs = []
    for coordinate in sorted((0.0, 0.5, 1.0), key=lambda u: -abs(u - parent_coordinate)):
        fixed_params = parent.params | {parameter.name: parameter.decode(coordinate)}
        params = space.decode_point(rng.random(len(space)), fixed_params)
        if params != parent.params and space.is_feasible(params):
            configs.append(params)
    return configs[:2]


def _has_equal_value(trial: Trial, other: Trial) -> bool:
    return trial.state is other.state is TrialState.COMPLETED and trial.value == other.value


def _is_close(reported_value: float | None, expected_value: float | None) -> bool:
    if reported_value is None or expected_value is None:
        return False
    return math.isclose(reported_value, expected_value, rel_tol=_METRIC_RELATIVE_TOLERANCE)
