"""Where a run's time went, and what early stopping saved."""

import json

import pytest

from helpers.project import SEARCH_MANIFEST, UNIT_RANGE, resolve_manifest
from helpers.simulation import format_run_summary
from hpo_cli.core import events
from hpo_cli.core.history import History
from hpo_cli.report.time_usage import TimeUsage, compute_time_usage
from hpo_cli.store.run_dir import Run, RunDirectory
from hpo_cli.testing.simulation import simulate

STARTUP_SECONDS = 5
STEP_COUNT = 10


def compute_curve(trial):
    return [trial.params["x"] + 1 / step for step in range(1, trial.params.get("epochs", STEP_COUNT) + 1)]


def run_search(objective=compute_curve, trial_count=20, workers=1, **sections):
    """Simulate a search whose steps take 2 s each."""
    defaults = {"engine": "random", "search_space": {"x": UNIT_RANGE}, "training": {"max_trials": trial_count}}
    manifest = resolve_manifest(SEARCH_MANIFEST | defaults | sections)
    return simulate(manifest, objective, workers, lambda trial: 2.0, startup_seconds=STARTUP_SECONDS)


def build_attempt_events(trial_id, start_time, end_time, dispatch_seconds=0.0):
    """Return the events of a trial on worker 0, whose own clock shows 1 s of start-up and two steps of 2 s."""
    return [
        events.TrialStarted(trial_id, 0, start_time, dispatch_seconds),
        events.MetricsReported(["loss"], [(1, 3.0, 0.5), (2, 5.0, 0.4)], trial_id=trial_id),
        events.TrialEnded(trial_id, end_time, "completed", [0.4], {}, steps=2, seconds=5.0),
    ]


def test_parts_match_simulated_durations():
    usage = compute_time_usage(run_search(trial_count=3, workers=2))
    assert usage == TimeUsage(startup=15, training=60, waiting=25, overhead=0, saved_by_early_stopping=0)


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"search_space": {"x": UNIT_RANGE, "epochs": {"type": "int", "min": 10, "max": 40}}},
        {"trial": SEARCH_MANIFEST["trial"] | {"repeats": 3}},
    ],
    ids=["fixed length", "searched length", "repeats"],
)
def test_savings_match_run_without_early_stopping(sections):
    pruned_run = run_search(early_stopping="auto", **sections)
    repeat_count = pruned_run.manifest.trial.repeats
    trial_seconds = [STARTUP_SECONDS + 2 * len(compute_curve(trial)) for trial in pruned_run.history.trials]
    expected = repeat_count * sum(trial_seconds) - pruned_run.history.time
    assert expected > 100
    assert compute_time_usage(pruned_run).saved_by_early_stopping == pytest.approx(expected)


def test_pruned_trials_pay_startup():
    assert compute_time_usage(run_search(early_stopping="auto")).startup == 20 * STARTUP_SECONDS


def test_single_report_leaves_startup_unknown():
    run = run_search(lambda trial: trial.params["x"], trial_count=3)
    assert compute_time_usage(run).startup is None
    assert "Worker time: 21 s start-up and training" in format_run_summary(run)


def test_imports_overhead_and_killed_attempts_span_launches():
    manifest = resolve_manifest(SEARCH_MANIFEST)
    history = History(manifest.objectives)
    for event in [
        events.RunLaunched(3, manifest.to_dict(), "random", workers=2),
        *(events.TrialSuggested(number, {"x": 0.5}, 0, trial_id=number) for number in range(3)),
        *build_attempt_events(0, start_time=0, end_time=8),  # The worker's imports take 3 s.
        *build_attempt_events(1, start_time=8.5, end_time=13.75, dispatch_seconds=0.5),
        events.TrialStarted(2, 0, 13.75),
        events.Heartbeat(16.75),
        events.RunLaunched(3, manifest.to_dict(), "random", workers=1),  # The first runner was killed.
        *build_attempt_events(2, start_time=16.75, end_time=24.75),
    ]:
        history.apply(event)
    usage = compute_time_usage(Run(RunDirectory("run"), manifest, history))
    assert usage == TimeUsage(startup=10, training=14, waiting=16.75, overhead=0.75, saved_by_early_stopping=0)


@pytest.mark.slow
def test_command_run_reports_time_in_summary_page_and_json(project):
    source = (
        "import sys, time\n"
        "for step in range(1, 7):\n"
        "    time.sleep(0.05)\n"
        "    print('loss', float(sys.argv[1]) + 1 / step)\n"
    )
    project.write_file("script.py", source)
    project.run_experiment(
        "",
        trial={"command": "python script.py {x}"},
        objective={"metric": "loss", "goal": "minimize"},
        search_space={"x": {"values": [0, 1, 2, 3]}},
        engine="grid",
        early_stopping={"method": "asha", "min_steps": 2},
        resources={"workers": 1},
    )
    summary = project.run_cli("report", "run").stdout
    report = json.loads(project.run_cli("report", "run", "--json").stdout)
    usage = report["time_usage"]
    assert sum(usage[part] for part in ("startup", "training", "waiting", "overhead")) == pytest.approx(
        report["seconds"], abs=0.01
    )
    assert usage["overhead"] > 0
    for text in (summary, (project.path / "run/report.html").read_text()):
        assert TimeUsage(**usage).format_savings() in text
