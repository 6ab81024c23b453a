"""Abbreviating long parameter names."""

from hypothesis import given
from hypothesis import strategies as st

from hpo_cli.report.abbreviation import abbreviate_names

NAMES = st.text("ab._", max_size=60).map(lambda infix: f"model.encoder.{infix}.dropout")


@given(st.lists(NAMES, unique=True), st.integers(8, 40))
def test_abbreviations_are_unique(names, width):
    labels = abbreviate_names(names, width)
    assert len(set(labels)) == len(names)
    if len(names) == 1:
        assert len(labels[0]) <= width
