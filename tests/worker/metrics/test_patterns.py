"""Compiling and running the regular expressions in `trial.patterns`."""

import signal
import time

import pytest

from hpo_cli.worker.metrics import patterns
from hpo_cli.worker.metrics.patterns import compile_pattern, search_with_timeout


@pytest.mark.parametrize("text", ["(", "(?a)(?u)(x)", "(a{1000}){1000}", "(x)a{200000}"])
def test_invalid_pattern_raises_value_error(text):
    with pytest.raises(ValueError):
        compile_pattern(text)


def test_sequential_repeat_counts_do_not_multiply():
    assert compile_pattern(r".{80}.{80}.{80}.{80}(\d+)").groups == 1


def test_suspension_during_search_is_not_a_timeout(monkeypatch):
    monkeypatch.setattr(patterns, "_TIMEOUT_SECONDS", 1.0)
    pattern = compile_pattern(r"^(?:a|aa)+(\d)")
    previous_handler = signal.signal(signal.SIGVTALRM, lambda *_: time.sleep(1.1))
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
        assert search_with_timeout("loss", pattern, "a" * 23 + "!") is None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)
