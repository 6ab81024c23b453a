"""A trial's start-up time and seconds per step, from the times of its reports."""

import pytest

from hpo_cli.core.aggregation import ReportBatch
from hpo_cli.core.report_timing import ReportTiming

pytestmark = pytest.mark.quick


def build_batch(*steps_and_seconds, reset_mode="kept"):
    return ReportBatch(["loss"], [(step, seconds, 0.5) for step, seconds in steps_and_seconds], reset_mode)


def measure_timing(*batches):
    timing = ReportTiming()
    for batch in batches:
        timing.add_reports(batch)
    return timing.startup_seconds, timing.step_seconds


@pytest.mark.parametrize("batch_size", [1, 3, 10])
def test_startup_excludes_first_steps_for_any_batching(batch_size):
    reports = [(step, 7 + 0.02 * step) for step in range(100, 1001, 100)]
    batches = [build_batch(*reports[index : index + batch_size]) for index in range(0, len(reports), batch_size)]
    assert measure_timing(*batches) == pytest.approx((7, 0.02))


def test_buffered_reports_are_not_startup():
    first_flush = build_batch(*((step, 103 + step / 1000) for step in range(1, 51)))
    second_flush = build_batch(*((step, 203 + step / 1000) for step in range(51, 101)))
    assert measure_timing(first_flush, second_flush) == pytest.approx((3, 2), rel=0.01)


@pytest.mark.parametrize(
    "reports",
    [[(1, 5.0)], [(1, 5.0), (2, 5.001), (3, 5.002)], [(4, 5.0), (4, 9.0)], [(1, None), (2, None)]],
    ids=["one report", "one burst", "one step", "format 1"],
)
def test_timing_is_unknown_without_two_timed_steps(reports):
    assert measure_timing(build_batch(*reports)) == (None, None)


def test_discarded_reports_count_as_startup():
    discarded = build_batch((1, 1.0), (2, 1.5), (3, 2.0))
    assert measure_timing(discarded, build_batch((1, 6.0), (2, 8.0), reset_mode="void")) == (4, 2)


def test_startup_is_not_negative_when_steps_slow_down():
    assert measure_timing(build_batch((1, 1.0), (2, 5.0))) == (0, 4)
