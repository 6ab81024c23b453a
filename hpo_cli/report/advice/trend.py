"""Detect whether a run was still improving, has plateaued, or has regressed from its peak."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hpo_cli.core.formatting import format_number
from hpo_cli.core.loss_range import MAX_EXACT_LOSS
from hpo_cli.core.noise import estimate_noise_std, estimate_std_from_differences
from hpo_cli.core.parameter import Array
from hpo_cli.core.trial import Trial
from hpo_cli.report.advice.base import Advice, build_budget_overrides, format_run_command
from hpo_cli.report.importance import Importance
from hpo_cli.store.run_dir import Run

_MIN_GENERATIONS = 8
_MIN_TRIALS = 20
_MIN_TRIALS_FOR_PLATEAU = 30
_MIN_TRIALS_MULTI_OBJECTIVE = 30
_MIN_RELATIVE_IMPROVEMENT = 0.1  # Over the last quarter of a run that is still improving.
_MAX_PLATEAU_IMPROVEMENT = 0.01  # Relative, over the last half of a run that has plateaued.
_REGRESSION_STDS = 5
_BUDGET_FACTOR = 2
_EARLY_TRIAL_COUNT = 12


@dataclass(frozen=True)
class _LossSeries:
    """The losses of a run in order, and how to judge their trend."""

    losses: Array
    unit: str
    """What each of `losses` belongs to, in the plural."""
    noise_std: float
    early_count: int
    """The number of early losses from which the reference loss is taken."""
    improves_frequently: bool = False
    """Whether new minima are too frequent to be noise, whatever their size."""


def detect_trend(run: Run, estimates: Sequence[Importance | None], report_plateau: bool) -> Iterator[Advice]:
    """Yield at most one piece of advice on whether more budget would help `run`.

    `estimates` has one entry for each objective, whose prediction error serves as the noise level.
    A plateau is reported only with `report_plateau`.
    """
    trials = [trial for trial in run.history.trials if trial.is_finished]
    if run.has_reached_target:
        return
    if run.manifest.is_pbt:
        yield from _detect_generation_trend(run, trials, report_plateau)
    elif run.manifest.space.count_configs() == len(trials):
        return
    elif len(estimates) > 1:
        yield from _detect_pareto_front_trend(run, trials, estimates, report_plateau)
    else:
        yield from _detect_trial_trend(run, trials, estimates[0], report_plateau)


def _detect_trial_trend(
    run: Run, trials: list[Trial], importance: Importance | None, report_plateau: bool
) -> Iterator[Advice]:
    """Judge the trend of a search from the loss of each of the finished `trials`."""
    losses = _get_eligible_losses(run, trials)
    if len(losses) < _MIN_TRIALS or losses.min() == np.inf:
        return
    noise_std = importance.rmse if importance else np.inf
    improves_frequently = _has_frequent_improvements(np.minimum.accumulate(losses).tolist())
    series = _LossSeries(losses, "trials", noise_std, _EARLY_TRIAL_COUNT, improves_frequently)
    yield from _detect_best_loss_trend(run, series, report_plateau and len(losses) >= _MIN_TRIALS_FOR_PLATEAU)


def _detect_generation_trend(run: Run, trials: list[Trial], report_plateau: bool) -> Iterator[Advice]:
    """Judge the trend of a population from the minimum loss of each generation of the finished `trials`."""
    generations = np.array([trial.generation or 0 for trial in trials], dtype=int)
    losses = np.full(generations.max(initial=0) + 1, np.inf)
    np.minimum.at(losses, generations, _get_eligible_losses(run, trials))
    if len(losses) < _MIN_GENERATIONS or losses.min() == np.inf:
        return
    if _has_regressed(losses):
        peak_trial = min(filter(run.history.objectives.is_eligible, trials), key=lambda trial: trial.loss)
        yield Advice(
            f"The score peaked at step {peak_trial.end_step:,} ({format_number(peak_trial.value)}) and has got worse "
            "since, as it does with overfitting. A new run with training.max_steps near that step may end better."
        )
        return
    series = _LossSeries(losses, "generations", estimate_noise_std(losses.tolist()), early_count=1)
    yield from _detect_best_loss_trend(run, series, report_plateau)


def _detect_best_loss_trend(run: Run, series: _LossSeries, report_plateau: bool) -> Iterator[Advice]:
    """Judge the trend from the running minimum of `series`, which must have a finite loss."""
    losses = series.losses
    # The total improvement is measured from a good early loss, since the first trials may be arbitrarily poor.
    best_losses = np.minimum.accumulate(losses).tolist()
    early_losses = losses[np.argmax(losses < np.inf) :][: series.early_count]
    reference_loss = float(np.quantile(early_losses[early_losses < np.inf], 0.25, method="higher"))
    total_improvement = reference_loss - best_losses[-1]
    if total_improvement == 0:
        return
    quarter_length = len(losses) // 4
    half_length = len(losses) // 2
    last_quarter_improvement = best_losses[-1 - quarter_length] - best_losses[-1]
    last_half_improvement = best_losses[-1 - half_length] - best_losses[-1]

    # On pure noise, the minimum falls in the last quarter with probability 1/4, so test against the noise.
    is_significant = last_quarter_improvement > 3 * series.noise_std or series.improves_frequently
    is_improving = is_significant and last_quarter_improvement > _MIN_RELATIVE_IMPROVEMENT * total_improvement
    has_plateaued = last_half_improvement < _MAX_PLATEAU_IMPROVEMENT * total_improvement

    unit = series.unit
    if is_improving and run.status == "finished":
        is_exact = max(abs(best_losses[-1 - quarter_length]), abs(best_losses[-1])) <= MAX_EXACT_LOSS
        amount = f" by {format_number(last_quarter_improvement, 3)}" if is_exact else ""
        text = f"The run was still improving: its last {quarter_length:,} {unit} improved the result{amount}."
        yield _suggest_larger_budget(run, text)
    elif report_plateau and has_plateaued:
        yield Advice(
            f"The run has plateaued: its last {half_length:,} {unit} gained almost nothing, and more may not help."
        )


def _get_eligible_losses(run: Run, trials: list[Trial]) -> Array:
    """Return the loss of each of `trials`, or infinity where it is not eligible."""
    return np.array([trial.loss if run.history.objectives.is_eligible(trial) else np.inf for trial in trials])


@np.errstate(over="ignore", invalid="ignore")
def _detect_pareto_front_trend(
    run: Run, trials: list[Trial], estimates: Sequence[Importance | None], report_plateau: bool
) -> Iterator[Advice]:
    """Judge the trend by the additive epsilon indicator of the earlier `trials` against the final Pareto front."""
    front_losses = np.array([trial.losses for trial in run.history.get_pareto_front()])
    if len(trials) < _MIN_TRIALS_MULTI_OBJECTIVE or not len(front_losses):
        return
    is_eligible = run.history.objectives.is_eligible
    losses = np.array([trial.losses if is_eligible(trial) else [np.inf] * len(estimates) for trial in trials])
    eligible_losses: Array = losses[losses[:, 0] < np.inf]
    upper_quartiles = np.quantile(eligible_losses, 0.75, axis=0, method="higher")
    scales = np.maximum(upper_quartiles, front_losses.max(axis=0)) - front_losses.min(axis=0)
    if not (np.isfinite(scales).all() and scales.all()):
        return

    def compute_epsilon(omitted_count: int) -> float:
        earlier_losses = losses[: len(losses) - omitted_count]
        return max(float(((earlier_losses - point) / scales).max(axis=1).min()) for point in front_losses)

    quarter_length = len(trials) // 4
    half_length = len(trials) // 2
    relative_noise = max(
        estimate.rmse / scale if estimate else np.inf for estimate, scale in zip(estimates, scales, strict=True)
    )
    is_improving = compute_epsilon(quarter_length) > max(_MIN_RELATIVE_IMPROVEMENT, 3 * relative_noise)
    if is_improving and run.status == "finished":
        text = f"The Pareto front was still moving: the last {quarter_length:,} trials found better trade-offs."
        yield _suggest_larger_budget(run, text)
    elif report_plateau and compute_epsilon(half_length) < _MAX_PLATEAU_IMPROVEMENT:
        yield Advice(
            f"The Pareto front has settled: the last {half_length:,} trials hardly moved it, and more may not help."
        )


def _suggest_larger_budget(run: Run, reason: str) -> Advice:
    command = format_run_command(run.directory.display_path, build_budget_overrides(run, _BUDGET_FACTOR))
    return Advice(f"{reason} Give it more:", command)


def _has_frequent_improvements(best_losses: list[float]) -> bool:
    """Return whether the running minimum `best_losses` decreases at least four times in its second half.

    For independent losses the expected count is below 1, and 4 or more has a probability of about 1/200.
    """
    return len(set(best_losses[len(best_losses) // 2 :])) > 4


def _has_regressed(generation_losses: Array) -> bool:
    """Return whether the last three `generation_losses` all exceed the minimum by far more than the noise."""
    losses = generation_losses[generation_losses < np.inf]
    if len(losses) < _MIN_GENERATIONS:
        return False
    noise_std = estimate_std_from_differences(np.diff(losses, 2).tolist(), order=2)
    threshold = max(_REGRESSION_STDS * noise_std, 0.1 * float(np.ptp(losses)))
    return bool(losses[-3:].min() - losses.min() > threshold)
