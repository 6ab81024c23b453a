"""The adapters for function and trainer trials. Each is a generator that yields after reports, and as a heartbeat."""

import os
import shutil
from bisect import bisect_right
from collections.abc import Generator
from typing import Any

from hpo_cli.core.aggregation import MetricAggregator
from hpo_cli.runtime.process_state import pending_warnings
from hpo_cli.worker.attempt import Attempt
from hpo_cli.worker.errors import ManifestMismatchError, TrialError
from hpo_cli.worker.launcher import Launcher
from hpo_cli.worker.reporter import DEFAULT_METRIC_NAME, extract_metrics
from hpo_cli.worker.sessions import InlineSession, ProcessSession, Session

MISSING_LOAD_MESSAGE = "the trainer has no `load` method"


def run_target(attempt: Attempt, launcher: Launcher | None) -> Generator[None]:
    """Run the function or trainer of `attempt` in a process from `launcher`, or in this one if that is None."""
    spec = attempt.spec
    session: Session
    if launcher:
        session = ProcessSession(attempt, launcher, (yield from launcher.start_target(spec, attempt.log_path)))
    else:
        session = InlineSession(attempt)
    is_failed = False
    try:
        yield from session.call("import_target")
        attempt.end_startup()
        yield
        yield from _run_function(attempt, session) if spec.kind == "function" else _run_trainer(attempt, session)
    except Exception:
        is_failed = True
        raise
    finally:
        session.close(is_failed)


def _run_function(attempt: Attempt, session: Session) -> Generator[None]:
    """Call the function with the parameters of `attempt`. It returns one report, or yields one for each step."""
    attempt.phase = "run"
    result = yield from session.call("call_function", attempt.copy_params(), attempt.job.seed)
    if result is not None:
        attempt.add_report(_decode_report(result), step=None if attempt.spec.step_metric else 1)
        return
    is_exhausted = False
    while not (is_exhausted or attempt.has_reached_max_steps):
        max_count = _count_reports_before_decision(attempt)
        report_count = 0
        for report in session.call("iter_reports", max_count):
            if report is not None:
                attempt.add_report(_decode_report(report))
                report_count += 1
            if report_count != max_count:  # The last one waits for the end of the call, which then is not interrupted.
                yield
        is_exhausted = report_count != max_count
        if not attempt.has_reached_max_steps:
            yield
    if not is_exhausted:
        yield from session.call("end_trial")
    attempt.restore_earlier_reports()
    if not attempt.reporter.report_count:
        metric = attempt.spec.objective.metric or DEFAULT_METRIC_NAME
        raise TrialError(f"the function yielded no {metric}; yield it once a step")


def _count_reports_before_decision(attempt: Attempt) -> int | None:
    """Return how many reports the function can make before it may reach a rung or `max_steps`. None is no limit."""
    job = attempt.job
    step = attempt.reporter.step
    next_rungs = job.rungs[bisect_right(job.rungs, step) :]
    limit = min(filter(None, [*next_rungs[:1], job.steps]), default=None)
    if limit is None:
        return None
    may_skip_steps = attempt.spec.step_metric or (attempt.spec.keeps_trial_directory and not step)
    return 1 if may_skip_steps else limit - step


def _run_trainer(attempt: Attempt, session: Session) -> Generator[None]:
    """Instantiate the trainer, which may come from any factory, load the job's checkpoint, and then train or test."""
    job = attempt.job
    spec = attempt.spec
    class_name, missing_methods = yield from session.call("list_missing_methods")
    for method_name in ("train", "save", "load") if spec.resumable else ("train",):
        if method_name in missing_methods:
            raise TrialError(f"{class_name} needs a `{method_name}` method")
    attempt.phase = "run"
    if job.is_test and "test" in missing_methods:
        return
    methods = yield from session.call("create_trainer", attempt.copy_params(), job.seed)
    has_loaded = job.load_dir and "load" in methods
    watched_paths = []
    if job.load_dir and not job.is_test:
        if not has_loaded:
            raise TrialError(MISSING_LOAD_MESSAGE)
        watched_paths = _list_nonempty_files(job.load_dir)
        attempt.tracker.watch_reads(watched_paths)
    if has_loaded:
        attempt.phase = "load"
        yield from session.call("load_checkpoint", job.load_dir, job.seed)
        attempt.phase = "run"
    if not job.is_test:
        yield from _train_steps(attempt, session, job.save_dir if "save" in methods else None)
    elif "test" in methods:
        if not has_loaded:
            raise TrialError("it scores the winner's checkpoint, so the trainer needs `save` and `load` too")
        report = _decode_report((yield from session.call("test_trainer")))
        attempt.final_metrics = extract_metrics(
            attempt.evaluate_expressions(report), spec.objective.metric or DEFAULT_METRIC_NAME
        )
    if watched_paths:  # Only now, since `load` may be lazy.
        _check_checkpoint_read(attempt, watched_paths, sees_native_reads=isinstance(session, ProcessSession))


def _check_checkpoint_read(attempt: Attempt, paths: list[str], sees_native_reads: bool) -> None:
    """Raise ManifestMismatchError if the trainer read none of `paths`, or warn if such a read may have gone unseen."""
    has_read = attempt.tracker.has_read_watched_file
    if not (has_read or sees_native_reads):
        pending_warnings.add(
            "The trainer's Python code did not read its checkpoint, so it may start from scratch in every interval. "
            "`backend: inline` cannot observe reads by native code; use `backend: local` to verify `load`."
        )
    elif has_read is False:
        raise ManifestMismatchError(
            "the trainer never read its checkpoint, so it started again from scratch; `load(directory)` must read "
            f"what `save` wrote there, such as {os.path.relpath(min(paths), attempt.job.load_dir)}"
        )


def _list_nonempty_files(directory: str) -> list[str]:
    """Return the files under `directory` that have content to read."""
    paths = (os.path.join(root, name) for root, _, names in os.walk(directory) for name in names)
    return [path for path in paths if os.path.isfile(path) and os.path.getsize(path)]


def _train_steps(attempt: Attempt, session: Session, save_dir: str | None) -> Generator[None]:
    """Call `train` once per report, and save in `save_dir` at the report that gives the trial its value."""
    job = attempt.job
    spec = attempt.spec
    reporter = attempt.reporter
    best_tracker = MetricAggregator(spec.objective) if spec.objective.aggregate == "best" else None
    assert job.steps
    while reporter.step < job.steps:
        steps = min(spec.report_steps or job.steps, job.steps - reporter.step)
        report = yield from session.call("train_steps", attempt.copy_params(), steps)
        attempt.add_report(_decode_report(report), reporter.step + steps)
        is_last_report = reporter.step == job.steps
        should_save = best_tracker.add_reports(reporter.get_latest_report()) if best_tracker else is_last_report
        if should_save and save_dir:
            shutil.rmtree(save_dir, ignore_errors=True)
            os.makedirs(save_dir)
            with attempt.hold_reports():
                yield from session.call("save_checkpoint", save_dir)
            attempt.has_checkpoint = True
        if not is_last_report:
            yield


class _Repr(str):
    """Stands for a value that is not a number, of which only the repr is known."""

    def __repr__(self) -> str:
        return str(self)


def _decode_report(report: Any) -> Any:
    """Invert `encode_report`, as far as an error message needs."""
    if isinstance(report, dict):
        return {name: _decode_report(value) for name, value in report.items()}
    return _Repr(report) if isinstance(report, str) else report
