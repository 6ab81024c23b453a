"""Runs a script briefly to discover its options and metrics, then undoes its changes to the user's files."""

import json
import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hpo_cli.backends.watchdog_client import WatchdogClient
from hpo_cli.core.aggregation import Objective
from hpo_cli.core.errors import UsageError
from hpo_cli.running.temporary_workspace import TemporaryWorkspace
from hpo_cli.runtime.patches import DESCRIBE_VARIABLE, GLOBALS_VARIABLE
from hpo_cli.scaffolding.invocation import Invocation
from hpo_cli.scaffolding.objective_selection import ObjectiveCandidate, has_held_out_reports, list_candidates
from hpo_cli.scaffolding.phrase_metrics import discover_phrase_metrics
from hpo_cli.tracking.tracker import FileTracker
from hpo_cli.worker.job import LOG_NAME, Job, JobSpec
from hpo_cli.worker.metrics.discovery import DiscoveredMetric, discover_metrics, read_log_lines
from hpo_cli.worker.metrics.fix_replay import FixReplayer
from hpo_cli.worker.metrics.metric_files import prepare_wandb_environment
from hpo_cli.worker.processes import WORKER_ID_VARIABLE, terminate_workers
from hpo_cli.worker.script_trace import build_hook_environment, build_hook_search_path, read_trace
from hpo_cli.worker.template import TERMINAL_COLUMNS

PROBE_VARIABLES = {DESCRIBE_VARIABLE: "1", "PYTHONDONTWRITEBYTECODE": "1", "WANDB_MODE": "offline"}

_POLL_INTERVAL_SECONDS = 1.0
_MIN_REPORT_COUNT = 3
_SHIMMED_PROGRAMS = ("python", "python3", "torchrun", "accelerate", "uv")
_MIN_TIMEOUT_FRACTION = 1 / 3
"""A try runs for this share of its timeout even if it has reported, since a script's end shows more of it."""


@dataclass
class Observation:
    """What a try of the typed command showed. Its log is in `directory`."""

    directory: str
    environment: Mapping[str, str]
    exit_code: int | None
    """None if it was ended."""
    seconds: float
    trace: list[tuple[str, str, str]]
    read_paths: list[str]
    written_paths: list[str]
    metrics: list[DiscoveredMetric]
    candidates: list[ObjectiveCandidate]
    """The possible objectives, best first."""

    @property
    def log_path(self) -> str:
        return os.path.join(self.directory, LOG_NAME)

    def prefer_metric_source(self, metric_source: str) -> None:
        self.candidates.sort(key=lambda candidate: candidate.metric_source != metric_source)


@dataclass
class ProbeRun:
    """A traced `process` of the user's script, whose log and trace are in `directory`."""

    directory: str
    process: subprocess.Popen[bytes]
    tracker: FileTracker
    job: Job
    environment: Mapping[str, str]

    @property
    def log_path(self) -> str:
        return os.path.join(self.directory, LOG_NAME)

    def read_trace(self) -> list[tuple[str, str, str]]:
        """Return the hook's records so far, each as `(kind, subject, detail)`."""
        return read_trace(self.directory)

    def read_metrics(self) -> list[DiscoveredMetric]:
        """Return the metrics that the script has printed or written to files so far."""
        return discover_metrics(self.log_path, self.directory, self.tracker.written_paths, self.job.spec.cwd)

    def read_all_metrics(self) -> list[DiscoveredMetric]:
        """Return the result of `read_metrics`, and the metrics that only a pattern can read."""
        return [*self.read_metrics(), *discover_phrase_metrics(read_log_lines(self.log_path))]

    def wait_until(self, condition: Callable[[], bool], timeout_seconds: float) -> None:
        """Block until `condition` holds, the process exits, or `timeout_seconds` have passed."""
        deadline = time.monotonic() + timeout_seconds
        while self.process.poll() is None and time.monotonic() < deadline and not condition():
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(min(_POLL_INTERVAL_SECONDS, max(0, deadline - time.monotonic())))


def observe_command(
    invocation: Invocation, workspace: TemporaryWorkspace, timeout_seconds: float, metric_name: str | None
) -> Observation:
    """Run `invocation` to its end, until it has reported enough of `metric_name`, or for `timeout_seconds`."""
    directory = f"{workspace.scratch_directory}/try"
    variables = {**invocation.environment, GLOBALS_VARIABLE: json.dumps(invocation.notebook_parameters)}
    if "PYTHONPATH=" in (invocation.read_wrapper() or ""):
        variables["PATH"] = _write_shims(f"{workspace.scratch_directory}/shims", variables.get("PATH"))
    with start_probe_run(invocation.command, directory, workspace, variables) as probe:
        start_time = time.monotonic()
        probe.wait_until(lambda: False, _MIN_TIMEOUT_FRACTION * timeout_seconds)
        probe.wait_until(
            lambda: has_held_out_reports(probe.read_all_metrics(), metric_name, _MIN_REPORT_COUNT),
            (1 - _MIN_TIMEOUT_FRACTION) * timeout_seconds,
        )
        seconds = time.monotonic() - start_time
        exit_code = probe.process.poll()
        lines = read_log_lines(probe.log_path)
        metrics = probe.read_all_metrics()
        replayer = FixReplayer(probe.job, probe.job.spec.objective, lines)
        return Observation(
            directory,
            probe.environment,
            exit_code,
            seconds,
            probe.read_trace(),
            list(probe.tracker.read_paths),
            probe.tracker.written_paths,
            metrics,
            list_candidates(metrics, lines, replayer.verify_fixes, metric_name),
        )


def _write_shims(directory: str, search_path: str | None) -> str:
    """Return `search_path` behind `directory`, whose programs restore the hook if a wrapper has replaced PYTHONPATH."""
    search_path = search_path or os.environ.get("PATH", os.defpath)
    hook_directory = build_hook_search_path().split(os.pathsep)[0]
    os.makedirs(directory)
    for name in _SHIMMED_PROGRAMS:
        if program := shutil.which(name, path=search_path):
            variable = f"PYTHONPATH={shlex.quote(hook_directory)}${{PYTHONPATH:+:$PYTHONPATH}}"
            shim_path = Path(directory, name)
            shim_path.write_text(f'#!/bin/sh\n{variable} exec {shlex.quote(program)} "$@"\n')
            shim_path.chmod(0o700)
    return os.pathsep.join([directory, search_path])


@contextmanager
def start_probe_run(
    command: Sequence[str], directory: str, workspace: TemporaryWorkspace, variables: Mapping[str, str] | None = None
) -> Iterator[ProbeRun]:
    """Create the trial `directory`, and start `command` with `variables`. On exit, terminate it and undo its writes."""
    working_directory = os.getcwd()
    worker_id = os.urandom(8).hex()
    spec = JobSpec("command", command, working_directory, working_directory, 0, Objective(), run_dir=directory)
    os.makedirs(directory)
    job = Job(0, spec, {}, 0, directory)
    environment = _prepare_environment(job, worker_id, variables or {})
    with (
        closing(WatchdogClient()) as watchdog,
        closing(FileTracker(workspace.directory, workspace.scratch_directory)) as tracker,
    ):
        for _ in tracker.begin_trial(directory, {}):
            pass

        def start_script() -> subprocess.Popen[bytes]:
            log_path = Path(directory, LOG_NAME)
            process = tracker.start_process(lambda tracking: _spawn_process(command, environment | tracking, log_path))
            watchdog.add_worker(process.pid, worker_id)
            return process

        process_groups = set[int]()
        try:
            probe = ProbeRun(directory, start_script(), tracker, job, environment)
            process_groups.add(probe.process.pid)
            yield probe
        finally:
            terminate_workers({worker_id}, process_groups)
        probe.process.wait()


def _prepare_environment(job: Job, worker_id: str, variables: Mapping[str, str]) -> dict[str, str]:
    """Return a trial's environment with `variables`, in which the hook also records the script's options."""
    hook_variables = build_hook_environment(job.spec, job.directory)
    if "PYTHONPATH" in variables:
        hook_directory = hook_variables["PYTHONPATH"].split(os.pathsep)[0]
        hook_variables["PYTHONPATH"] = os.pathsep.join([hook_directory, variables["PYTHONPATH"]])
    return {
        **os.environ,
        **variables,
        **hook_variables,
        **prepare_wandb_environment(job, {}),
        **PROBE_VARIABLES,
        WORKER_ID_VARIABLE: worker_id,
        "PYTHONUNBUFFERED": "1",
        "COLUMNS": TERMINAL_COLUMNS,
        "HPO_TRIAL_DIR": job.directory,
        "HPO_SEED": "0",
    }


def _spawn_process(command: Sequence[str], environment: dict[str, str], log_path: Path) -> subprocess.Popen[bytes]:
    with log_path.open("wb") as log_file:
        try:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            message = f"cannot start {command[0]}: {error.strerror}; give the command that you run it with"
            raise UsageError(message) from None
