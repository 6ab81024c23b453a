"""Detect parameters that have exactly no effect, which suggests that the script ignores them."""

from collections import defaultdict
from collections.abc import Container, Iterator
from decimal import Decimal

import numpy as np

from hpo_cli.core.parameter import Array
from hpo_cli.core.trial import TrialState
from hpo_cli.report.advice.base import Advice
from hpo_cli.report.summary_text import get_ranking_metric_names
from hpo_cli.store.run_dir import Run

_MIN_TIE_COUNT = 3
_MIN_PREDICTED_COUNT = 8
_MIN_PREDICTED_FRACTION = 0.6
_MAX_FITTED_TRIALS = 100
_MAX_FITTED_PARAMETERS = 12
_LENGTH_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0)
_KERNEL_JITTER = 1e-11
_MIN_RELATIVE_RESOLUTION = 1e-6
_MIN_RANGE_TO_TOLERANCE = 300
_MIN_COORDINATE_RESIDUAL = 0.05


def detect_ignored_parameters(run: Run, excluded_names: Container[str]) -> Iterator[Advice]:
    """Yield advice for each parameter, unless it is in `excluded_names`, on which no ranking metric depends at all."""
    if run.manifest.is_pbt:  # A value also depends on the checkpoint. PBT probes its mutations instead.
        return
    space = run.manifest.space
    trials = [
        trial
        for trial in run.history.trials
        if trial.state is TrialState.COMPLETED and trial.is_current and np.isfinite(trial.values).all()
    ]
    if len(trials) <= _MIN_TIE_COUNT:
        return
    from hpo_cli.models.gp import limit_blas_threads

    metric_names = get_ranking_metric_names(run)
    other_names = metric_names[len(trials[0].values) :]
    results = np.array([[*trial.values, *(trial.metrics.get(name, 0.0) for name in other_names)] for trial in trials])
    points = np.array([space.encode(trial.params) for trial in trials])
    for axis, parameter in enumerate(space.parameters):
        is_active = ~np.isnan(points[:, axis])
        if parameter.name in excluded_names or not is_active.any() or not np.isfinite(results).all():
            continue
        coordinates = points[is_active, axis]
        other_points = np.nan_to_num(np.delete(points[is_active], axis, axis=1), nan=-1.0)
        # Values near the float limit overflow to NaN, which counts as not predicted.
        with limit_blas_threads(), np.errstate(over="ignore", invalid="ignore"):
            has_no_effect = _has_no_effect(coordinates, other_points, results[is_active])
        if has_no_effect:
            yield Advice(
                f"{parameter.name} has exactly no effect on {' or '.join(metric_names)}, so it seems that it does not "
                "reach the training, and its best value is arbitrary. Check that the script uses it, and that no "
                "other setting overrides it.",
                parameters=(parameter.name,),
                forbids_widening=True,
            )


def _has_no_effect(coordinates: Array, other_points: Array, results: Array) -> bool:
    """Return whether `results`, a column for each metric, depend on `other_points` and not on `coordinates`."""
    rows_by_point = defaultdict(list)
    for row, point in enumerate(other_points.tolist()):
        rows_by_point[tuple(point)].append(row)
    groups = [rows for rows in rows_by_point.values() if np.ptp(coordinates[rows])]
    if any((results[rows] != results[rows[0]]).any() for rows in groups):
        return False
    # Ties at a single value may be a plateau, such as the accuracy of a model that has diverged.
    tie_count = sum(len(set(coordinates[rows])) - 1 for rows in groups)
    if tie_count >= _MIN_TIE_COUNT and len({tuple(results[rows[0]]) for rows in groups}) > 1:
        return True
    if len(coordinates) < _MIN_PREDICTED_COUNT or other_points.shape[1] > _MAX_FITTED_PARAMETERS:
        return False
    rows_to_fit = slice(_MAX_FITTED_TRIALS)
    return all(
        _is_predicted_exactly(coordinates[rows_to_fit], other_points[rows_to_fit], values[rows_to_fit])
        for values in results.T
    )


def _is_predicted_exactly(coordinates: Array, other_points: Array, values: Array) -> bool:
    """Return whether `other_points` predict held-out `values` to their last digit, but do not predict `coordinates`."""
    resolution = 10.0 ** min(int(Decimal(repr(value)).as_tuple().exponent) for value in values.tolist())
    median_deviation = float(np.median(np.abs(values - np.median(values))))
    tolerance = max(resolution, _MIN_RELATIVE_RESOLUTION * median_deviation)
    squared_distances = ((other_points[:, None] - other_points) ** 2).sum(axis=2)
    targets = np.column_stack([values - values.mean(), coordinates - coordinates.mean()])
    for length_scale in _LENGTH_SCALES:
        kernel = np.exp(-0.5 * squared_distances / length_scale**2) + _KERNEL_JITTER * np.eye(len(values))
        precision = np.linalg.inv(kernel)
        # The leave-one-out residuals of kernel regression, in closed form.
        value_residuals, coordinate_residuals = np.abs(precision @ targets).T / np.diag(precision)
        is_predicted = value_residuals <= tolerance
        if (
            is_predicted.sum() >= max(_MIN_PREDICTED_COUNT, _MIN_PREDICTED_FRACTION * len(values))
            and np.ptp(values[is_predicted]) >= _MIN_RANGE_TO_TOLERANCE * tolerance
            and np.median(coordinate_residuals[is_predicted]) >= _MIN_COORDINATE_RESIDUAL
        ):
            return True
    return False
