"""How a trial's duration is estimated from probes."""

from hpo_cli.scaffolding.draft_probes import ProbeResult, estimate_duration, estimate_report_interval


def test_imports_of_only_complete_probe_are_excluded():
    first = ProbeResult(seconds=60.0, is_complete=True, reports={"": (3, 2, 1, 0)})
    assert estimate_duration([first, ProbeResult(seconds=2.0, reports={"": (3, 2)})]) == 4


def test_report_interval_excludes_first_probe():
    results = [ProbeResult(seconds=seconds, reports={"": (3, 2)}) for seconds in (60.0, 2.0)]
    assert estimate_report_interval(results) == 2
