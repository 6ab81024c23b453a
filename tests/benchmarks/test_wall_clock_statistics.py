"""The wall-clock benchmark's statistics, in which a run that misses the target is censored and never dropped."""

import pytest
from wall_clock_statistics import (
    Estimate,
    TrialRecord,
    TuningRun,
    compute_censored_median,
    compute_geometric_mean,
    compute_target_loss,
)

pytestmark = pytest.mark.quick

RUN = TuningRun(
    seconds=60,
    trials=[TrialRecord(30, "completed", 0.1), TrialRecord(5, "stopped", None), TrialRecord(20, "completed", 0.2)],
)


def censor(value):
    return Estimate(value, is_censored=True)


@pytest.mark.parametrize(("target_loss", "expected"), [(0.2, Estimate(20)), (0.15, Estimate(30)), (0.05, censor(60))])
def test_time_to_target_is_earliest_completion_or_censored(target_loss, expected):
    assert RUN.find_time_to_target(target_loss) == expected


def test_target_ignores_one_lucky_run():
    runs = [TuningRun(1, [TrialRecord(1, "completed", loss)]) for loss in (-100, 0.3, 0.4)]
    assert compute_target_loss(runs) == 0.3


@pytest.mark.parametrize(
    ("estimates", "expected"),
    [
        ([Estimate(10), Estimate(20), censor(60)], Estimate(20)),
        ([Estimate(10), censor(60), censor(60)], censor(60)),
        ([Estimate(10), censor(60)], censor(35)),
        ([censor(5), Estimate(10), Estimate(20)], censor(10)),
    ],
)
def test_median_is_censored_only_if_censored_values_could_change_it(estimates, expected):
    assert compute_censored_median(estimates) == expected


def test_geometric_mean_of_censored_ratio_is_lower_bound():
    assert f"{compute_geometric_mean([Estimate(0.5), censor(8) / 4]):.2f}" == "> 1.00"
