"""Aggregating a trial's reports into its value, over batches and moving windows."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpo_cli.core.aggregation import MetricAggregator, Objective, ReportBatch


def aggregate_values(values, batch_size=1, **objective_options):
    """Return an aggregator that has received `values`, one for each step, in batches of `batch_size`."""
    aggregator = MetricAggregator(Objective("loss", **objective_options))
    rows = [(step, 0.0, value) for step, value in enumerate(values, 1)]
    for start in range(0, len(rows), batch_size):
        aggregator.add_reports(ReportBatch(["loss"], rows[start : start + batch_size]))
    return aggregator


@given(st.integers(1, 900), st.integers(2, 400), st.sampled_from([1, 5]), st.sampled_from(["last", "best"]))
def test_aggregation_is_independent_of_batch_size(report_count, batch_size, window, aggregate):
    values = [math.sin(index) for index in range(report_count)]
    unbatched = aggregate_values(values, 1, window=window, aggregate=aggregate)
    batched = aggregate_values(values, batch_size, window=window, aggregate=aggregate)
    assert batched.value == unbatched.value
    assert batched.metrics == unbatched.metrics
    assert batched.curve == unbatched.curve


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        pytest.param([3, 1, 2], {}, 2, id="last by default"),
        pytest.param([math.nan, 3, 1, math.nan, -math.inf, 2], {"aggregate": "best"}, 1, id="best is finite"),
        pytest.param([1, 3, 2], {"aggregate": "best", "goal": "maximize"}, 3, id="best when maximizing"),
        pytest.param([1e30, math.nan, 1, 2, 3], {"window": 3}, 2, id="outliers outside window"),
        pytest.param([0, 8, 4, 2, 9], {"window": 2, "aggregate": "best"}, 3, id="best needs full window"),
        pytest.param([1, 2], {"window": 50}, 1.5, id="partial window"),
    ],
)
def test_value_follows_aggregate_and_window(values, options, expected):
    assert aggregate_values(values, **options).value == expected
