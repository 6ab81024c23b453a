"""`mutation: bandit`: Population Based Bandits (PB2; Parker-Holder et al. 2020).

A time-varying GP predicts an interval's *regret* from its parameters, its time and its initial
loss. Improvements shrink by orders of magnitude during training, so regret is measured relative to
the best improvement in the same generation. Clones are chosen by batch GP-UCB.
"""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from hpo_cli.core.history import History
from hpo_cli.core.parameter import Array, Parameter, Params
from hpo_cli.core.space import SearchSpace
from hpo_cli.core.trial import Trial
from hpo_cli.models.acquisition import maximize_acquisition
from hpo_cli.models.gp import GaussianProcess, GpPrior, limit_blas_threads, standardize_values

# The GP uses only the most recent results and pending points, which bounds the cost of a choice.
_MAX_RESULTS = 96
_MAX_PENDING_POINTS = 32

# The optimum is narrow, non-stationary and noisy: short length scales, and almost no trend.
_GP_PRIOR = GpPrior(length_scale=0.12, log_trend=-3.5, log_signal=0.0, log_noise=-2.5)
_MIN_TIME_RANGE_GENERATIONS = 10
_UCB_STD_MULTIPLIER = 1.7
_DISTANCE_PENALTY_WEIGHT = 6.0  # A large change tends to undo what the donor has learned.
# Improvement is easier from a high initial loss, so only this fraction of the gap is credited.
_INITIAL_GAP_CREDIT = 0.5

# The context inputs: time, and the initial gap to the best member. The NUL prefix prevents a
# collision with a user's parameter. A clone starts at the current time, from the best member.
_CONTEXT_PARAMETERS = (Parameter("\0time", "float", 0.0, 1.0), Parameter("\0start", "float", 0.0, 1.0))
_CLONE_CONTEXT = (1.0, 0.0)


class Pb2Mutation:
    """Mutates the clones of one selection, in sequence.

    Args:
        finished_trials: The trials to fit the GP to, oldest first. There must be at least one.
        pending_configs: The configurations of the members that train concurrently with the clones.
            The GP is conditioned on these and on each earlier choice (Kriging believer).
    """

    def __init__(
        self,
        space: SearchSpace,
        history: History,
        finished_trials: Sequence[Trial],
        pending_configs: Sequence[Params],
    ) -> None:
        self._space = space
        self._input_space = space.extend_with_parameters(_CONTEXT_PARAMETERS)
        pending_points = map(self._encode_clone, pending_configs[-_MAX_PENDING_POINTS:])
        self._pending_points = deque(pending_points, maxlen=_MAX_PENDING_POINTS)
        points, regrets = _build_training_data(space, history, finished_trials[-_MAX_RESULTS:])
        with limit_blas_threads():
            self._gp = GaussianProcess(self._input_space, points, standardize_values(regrets), _GP_PRIOR)

    def choose_params(self, params: Params, names: Sequence[str], rng: np.random.Generator) -> Params:
        """Return a copy of a clone's `params` with new values for `names`.

        They maximize the UCB, less a penalty on the squared distance from `params`.
        """
        donor_point = self._encode_clone(params)
        free_axes = np.array([parameter.name in names for parameter in self._input_space.parameters])
        is_numeric = ~self._input_space.categorical_mask

        def score_candidates(candidates: Array) -> Array:
            mean, std = self._gp.predict(candidates)
            squared_distances = np.nansum((candidates - donor_point) ** 2 * is_numeric, axis=1)
            return np.asarray(_UCB_STD_MULTIPLIER * std - mean - _DISTANCE_PENALTY_WEIGHT * squared_distances)

        with limit_blas_threads():
            if self._pending_points:
                self._gp.condition_on_pending(np.array(self._pending_points))
            best_point = maximize_acquisition(
                score_candidates, self._input_space, donor_point[None], rng, free_axes=free_axes, round_count=1
            )[0]
        self._pending_points.append(best_point)
        fixed_params = {name: value for name, value in params.items() if name not in names}
        return self._space.decode_point(best_point, fixed_params)

    def _encode_clone(self, params: Params) -> Array:
        return np.append(self._space.encode(params), _CLONE_CONTEXT)


def _build_training_data(space: SearchSpace, history: History, trials: Sequence[Trial]) -> tuple[Array, Array]:
    """Return the GP's inputs for `trials`, including the context, and their regrets."""
    generations = np.array([trial.generation for trial in trials])
    initial_losses = np.array([parent.loss if parent else math.nan for parent in map(history.get_parent, trials)])
    final_losses = np.array([math.inf if trial.violation else trial.loss for trial in trials])
    regrets, initial_gaps = np.empty((2, len(trials)))
    has_peers = np.zeros(len(trials), dtype=bool)
    for generation in set(generations.tolist()):
        rows = generations == generation
        regrets[rows], initial_gaps[rows] = _compute_regrets(initial_losses[rows], final_losses[rows])
        has_peers[rows] = np.count_nonzero(rows) > 1

    ages = generations.max() + 1 - generations
    times = 1 - ages / max(ages.max(), _MIN_TIME_RANGE_GENERATIONS)
    config_points = np.array([space.encode(trial.params) for trial in trials])
    points = np.column_stack([config_points, times, initial_gaps])
    # The only trial of a generation always has a regret of 0, so it is omitted unless all are.
    rows = has_peers if has_peers.any() else ~has_peers
    return points[rows], regrets[rows]


def _compute_regrets(initial_losses: Array, final_losses: Array) -> tuple[Array, Array]:
    """Return the regret of each interval in a generation, and its initial gap to the best member.

    Both are mapped to [0, 1], with ½ at a typical improvement. A failure has a regret of 1.
    """
    has_succeeded = np.isfinite(final_losses)
    if not has_succeeded.any():
        return np.ones(len(final_losses)), np.zeros(len(final_losses))
    if np.isnan(initial_losses).any():
        # The loss of untrained weights is unknown, but the worse members are still close to it.
        untrained_loss = np.quantile(final_losses[has_succeeded], 0.75, method="higher")
        initial_losses = np.full(len(final_losses), untrained_loss)
    with np.errstate(all="ignore"):
        initial_gaps = initial_losses - initial_losses.min()
        improvements = initial_losses.min() + _INITIAL_GAP_CREDIT * initial_gaps - final_losses
        scale = max(improvements.max(), np.median(np.abs(improvements[has_succeeded]))) or 1.0
        ratios = np.array([improvements.max() - improvements, initial_gaps]) / scale
        regrets, initial_gaps = np.nan_to_num(1 - 1 / (1 + ratios), nan=1.0)
    return regrets, initial_gaps
