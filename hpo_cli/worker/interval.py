"""Runs a command as one PBT interval: prepares its checkpoint, ends it on time, and verifies what it did.

A command that is not told its interval's length keeps its own, full length. `runtime/interval.py` then blocks it at
the first optimizer step after each checkpoint, until the worker has parsed its output and answered.
"""

import json
import os
import select
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.core.trial import ParameterEvidence
from hpo_cli.runtime.interval import (
    END_INTERVAL,
    END_OTHER_RANKS,
    INTERVAL_RECORD,
    INTERVAL_VARIABLE,
    RANK_WAITS,
    TRAINING_STARTS,
)
from hpo_cli.runtime.process_state import pending_warnings
from hpo_cli.worker import checkpoint_files, interval_checks
from hpo_cli.worker.attempt import Attempt
from hpo_cli.worker.errors import ManifestMismatchError, TrialError, read_log_tail
from hpo_cli.worker.interval_record import IntervalRecord, TorchObservation, get_record_path
from hpo_cli.worker.metrics.metric_files import is_wandb
from hpo_cli.worker.metrics.source import MetricSource
from hpo_cli.worker.metrics.streams import OutputStreams
from hpo_cli.worker.processes import is_log_file
from hpo_cli.worker.template import is_checkpoint_updated_in_place, uses_placeholder

_CONTINUE = b"."
_EXIT_TIMEOUT_SECONDS = 1.0
"""How long the command may outlive its training process, as the launcher of a distributed script does."""
_RANK_TIMEOUT_SECONDS = 5.0
_MAX_SOCKET_PARENT_BYTES = 75
_LENGTH_VARIABLES = (b"HPO_STEPS", b"HPO_END_STEP")
_SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".R", ".jl", ".yaml", ".yml")
_STEP_METRIC_NAMES = ("global_step", "step", "iter", "iteration")
_SAVE_ADVICE = (
    "Make it save after every evaluation, and not only its best model, or set training.evo_steps to a multiple of the "
    "steps between its saves"
)


class CommandInterval:
    """The interval that `attempt` trains. Creating it prepares the directory to save into."""

    def __init__(self, attempt: Attempt) -> None:
        job = self._job = attempt.job
        assert job.save_dir
        self._attempt = attempt
        self._save_dir = job.save_dir
        self._parent = IntervalRecord.read(job.load_dir) if job.load_dir else None
        self._record = IntervalRecord(
            job.params, saves_periodically=bool(self._parent and self._parent.saves_periodically)
        )
        self.has_ended = False
        """Whether hpo has ended the command, whose return code then means nothing."""
        self._has_started_training = False
        self._saved_steps: list[int] = []
        """The steps that had been trained at each save after which the script went on."""
        self._has_late_reports = is_wandb(job.spec.metrics_from)
        """Whether a report may become readable only after its checkpoint, so that each save counts as a step."""
        self._exiting_connection: socket.socket | None = None
        self._rank_connections: list[socket.socket] = []

        if job.load_dir and is_checkpoint_updated_in_place(job.spec):
            newest_files = self._parent.newest_files if self._parent else []
            checkpoint_files.copy_checkpoint(job.load_dir, self._save_dir, newest_files)
        os.makedirs(self._save_dir, exist_ok=True)
        for path in job.spec.checkpoint_paths:  # The script may rely on a directory of the project to exist.
            if os.path.isdir(path):
                os.makedirs(os.path.join(self._save_dir, os.path.basename(os.path.abspath(path))), exist_ok=True)
        self._initial_mtimes = self._mtimes = checkpoint_files.read_mtimes(self._save_dir)
        self._inherited_paths = []
        if job.load_dir:
            paths = [*checkpoint_files.read_mtimes(job.load_dir), *self._initial_mtimes]
            self._inherited_paths = [path for path in paths if not is_log_file(path)] or paths
            attempt.tracker.watch_reads(self._inherited_paths)

        self._socket_directory = tempfile.mkdtemp(prefix="hpo-", dir=_choose_socket_parent())
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(os.path.join(self._socket_directory, "interval"))
        self._listener.listen()

    def build_environment(self) -> dict[str, str]:
        job = self._job
        is_mutated = self._parent and self._parent.params != job.params
        settings = {
            "socket_path": self._listener.getsockname(),
            "mutated_parent_path": get_record_path(job.load_dir) if is_mutated and job.load_dir else None,
            "reads_metric_files": bool(job.spec.metrics_from),
            "redirected_paths": job.spec.checkpoint_paths,
            "cwd": os.path.realpath(job.spec.cwd),
            "run_dir": job.spec.run_dir,
            "save_dir": self._save_dir,
        }
        return {INTERVAL_VARIABLE: json.dumps(settings)}

    def expand_arguments(self, arguments: Sequence[str]) -> list[str]:
        """Return `arguments` with each pattern in the checkpoint replaced by its newest match."""
        for directory in (self._job.load_dir, self._save_dir) if self._job.load_dir else ():
            arguments = [checkpoint_files.expand_newest_match(argument, directory) for argument in arguments]
        return list(arguments)

    def expand_constants(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return `params` with each constant under `{load_dir}` expanded likewise, or empty in a first interval."""
        constants = {
            name: self.expand_arguments([params[name]])[0] if self._job.load_dir else ""
            for name, template in self._job.spec.args.items()
            if isinstance(template, str) and template.startswith("{load_dir}/")
        }
        return params | constants

    def serve_requests(
        self, lines: Iterator[str], metric_source: MetricSource, streams: OutputStreams
    ) -> Iterator[str]:
        """Yield `lines`, and answer each request of the script after all the output that precedes it."""
        streams.wake_on(self._listener.fileno())
        was_waiting = False
        exit_deadline = None
        for line in lines:
            yield line
            if line:
                continue
            if was_waiting:  # One more poll of the output has followed the request.
                spec = self._job.spec
                is_in_progress_bar = not spec.metrics_from and streams.has_unterminated_text(str(spec.objective.metric))
                self._has_late_reports |= is_in_progress_bar
                had_ended = self.has_ended
                self._answer_request(metric_source)
                if self.has_ended and not had_ended:
                    streams.log_message("the checkpoint is complete, which ends this interval")
            was_waiting = not was_waiting and _is_readable(self._listener)
            if self._exiting_connection and _is_readable(self._exiting_connection):
                exit_deadline = exit_deadline or time.monotonic() + _EXIT_TIMEOUT_SECONDS
                if time.monotonic() > exit_deadline:
                    return

    def verify_resume(self, trace_records: Sequence[tuple[str, str, str]]) -> None:
        """After the command has succeeded, raise ManifestMismatchError unless it continued its parent as specified."""
        record, parent = self._record, self._parent
        details = [detail for kind, _, detail in trace_records if kind == INTERVAL_RECORD]
        observation: TorchObservation | None = json.loads(details[-1]) if details else None
        record.observation = observation
        record.initial_observation = parent.initial_observation if parent else observation
        positions = self._list_positions()
        record.first_positions = list(dict.fromkeys([*(parent.first_positions if parent else ()), *positions]))[:2]
        if self._job.load_dir:
            self._check_checkpoint_read()
        if not parent:
            return
        interval_checks.check_weights_continue(record, parent)
        if not (uses_placeholder(self._job.spec, "steps", "start_step") or self._reads_length_variable):
            interval_checks.check_position_continues(positions, parent, self._has_started_training)
        interval_checks.check_mutation_applied(record, parent)
        interval_checks.check_schedule_continues(record, parent)
        if warning := interval_checks.describe_restarted_scheduler(record, parent):
            pending_warnings.add(warning)

    def complete_checkpoint(self) -> dict[str, ParameterEvidence]:
        """Check the interval's length and checkpoint, write its record, and return what is known of each parameter."""
        mtimes = checkpoint_files.read_mtimes(self._save_dir)
        saved_paths = checkpoint_files.list_saved_files(mtimes, self._initial_mtimes)
        if not saved_paths and (self._initial_mtimes or not mtimes):
            raise self._build_save_error()
        has_final_save = bool(checkpoint_files.list_saved_files(mtimes, self._mtimes))
        if self._has_full_length:
            self._check_length(has_final_save)
        elif not has_final_save:
            self._check_last_save_is_current()
        if not self.has_ended:
            self._record.newest_files = []  # What it saved at its end may not be all that it resumes from.
        self._record.write(self._save_dir)
        return self._collect_evidence(saved_paths)

    def close(self) -> None:
        for connection in filter(None, [self._exiting_connection, *self._rank_connections]):
            connection.close()
        self._listener.close()
        shutil.rmtree(self._socket_directory, ignore_errors=True)

    @cached_property
    def _reads_length_variable(self) -> bool:
        """Whether a script that the command has read takes the interval's length from the environment."""
        for path in list(self._attempt.tracker.read_paths):
            with suppress_and_log(OSError):
                source = Path(path).read_bytes() if path.endswith(_SCRIPT_SUFFIXES) else b""
                if any(name in source for name in _LENGTH_VARIABLES):
                    return True
        return False

    @property
    def _has_full_length(self) -> bool:
        return not (uses_placeholder(self._job.spec, "steps", "end_step") or self._reads_length_variable)

    @property
    def _trained_steps(self) -> int:
        spec = self._job.spec
        if spec.step_metric:
            return self._attempt.reporter.step - self._job.start_step
        return len(self._saved_steps) if self._has_late_reports else self._attempt.reporter.step

    def _answer_request(self, metric_source: MetricSource) -> None:
        connection, _ = self._listener.accept()
        try:
            event = connection.recv(1)
            if event == RANK_WAITS:
                self._rank_connections.append(connection.dup())
                return
            if event == END_OTHER_RANKS:
                self._end_other_ranks()
            elif event == TRAINING_STARTS:
                self._begin_training(metric_source)
            elif not self._has_full_length:
                self._mtimes = checkpoint_files.read_mtimes(self._save_dir)
            elif self._is_complete(metric_source):
                self.has_ended = True
                self._exiting_connection = connection.dup()
            with suppress_and_log(ConnectionError):
                connection.send(END_INTERVAL if self.has_ended else _CONTINUE)
        finally:
            connection.close()

    def _end_other_ranks(self) -> None:
        """Tell each waiting rank to exit, and wait briefly until it confirms."""
        for connection in self._rank_connections:
            with suppress_and_log(OSError):
                connection.send(END_INTERVAL)
        for connection in self._rank_connections:
            connection.settimeout(_RANK_TIMEOUT_SECONDS)
            with suppress_and_log(OSError):
                connection.recv(1)

    def _begin_training(self, metric_source: MetricSource) -> None:
        """Discard the reports so far, which describe the weights that the interval began with."""
        if not self._has_started_training:
            metric_source.flush_reports()
            metric_source.discard_reports()
        self._has_started_training = True

    def _is_complete(self, metric_source: MetricSource) -> bool:
        """Return whether the script has just saved a checkpoint, at or after the interval's last report."""
        mtimes = checkpoint_files.read_mtimes(self._save_dir)
        saved_paths = checkpoint_files.list_saved_files(mtimes, self._mtimes)
        self._mtimes = mtimes
        if not saved_paths:
            return False
        self._record.saves_periodically = True
        self._record.newest_files = [os.path.relpath(path, self._save_dir) for path in saved_paths]
        metric_source.flush_reports()
        self._saved_steps.append(len(self._saved_steps) + 1 if self._has_late_reports else self._trained_steps)
        return self._trained_steps >= (self._job.steps or 0)

    def _check_length(self, has_final_save: bool) -> None:
        """Check that a script with its full length trained the steps that the schedule will state.

        `has_final_save` is whether it saved after its last optimizer step.
        """
        job = self._job
        steps = job.steps or 0
        if not self._record.saves_periodically:
            return
        final_report_count = 0 if self.has_ended else 1  # A script may evaluate once more before it exits.
        if self._trained_steps > steps + final_report_count:
            raise ManifestMismatchError(
                f"the script saved no checkpoint at step {job.start_step + steps}, where the interval ends, and "
                f"trained on to step {job.start_step + self._trained_steps}. A step is "
                f"{job.spec.step_metric or 'one report'}. {_SAVE_ADVICE}"
            )
        if self.has_ended or job.spec.step_metric:
            return
        reached_steps = self._count_completed_steps(has_final_save)
        if reached_steps < steps:
            self._attempt.reporter.step = reached_steps
            raise TrialError(
                f"the script ended at step {job.start_step + reached_steps}, before the interval's end at "
                f"{job.start_step + steps}; set training.max_steps to its length in reports, and turn off its own "
                "early stopping"
            )

    def _check_last_save_is_current(self) -> None:
        """Check that a script that is told its length did not train on after its last checkpoint."""
        observation = self._record.observation
        if observation and observation["has_trained_since_save"]:
            end_step = self._job.start_step + (self._job.steps or 0)
            raise ManifestMismatchError(
                f"the script's last checkpoint is from before step {end_step}, where the interval ends, so the next "
                f"interval would not continue this one. {_SAVE_ADVICE}"
            )

    def _count_completed_steps(self, has_final_save: bool) -> int:
        """Return the steps of a script that has exited by itself. An evaluation after its training is not one."""
        if not self._has_started_training:
            return 0
        if self._has_late_reports:
            return len(self._saved_steps) + has_final_save
        distinct_steps = sorted({0, *self._saved_steps})
        if len(distinct_steps) < 2:
            return self._trained_steps
        save_period = distinct_steps[-1] - distinct_steps[-2]
        return min(self._trained_steps, distinct_steps[-1] + save_period * has_final_save)

    def _check_checkpoint_read(self) -> None:
        has_read = self._attempt.tracker.has_read_watched_file
        if has_read or (self._parent and has_read is None and self._parent.observation):
            return
        if has_read is None:
            pending_warnings.add("Not every read of the command can be observed, so hpo cannot verify that it resumes.")
            return
        assert self._job.load_dir
        raise ManifestMismatchError(
            "the script never read its checkpoint, so it started again from scratch. The checkpoint holds "
            f"{checkpoint_files.describe_files(self._job.load_dir)}; pass its path in trial.resume_args",
            read_log_tail(self._attempt.log_path),
        )

    def _list_positions(self) -> list[float]:
        """Return the epoch or the step that each report states."""
        reports = self._attempt.reporter.log.folds[0].reports
        for name in (self._job.spec.step_metric or "", "epoch", *_STEP_METRIC_NAMES):
            positions = [report.metrics.get(name, report.epoch if name == "epoch" else None) for report in reports]
            if any(position is not None for position in positions):
                return [position for position in positions if position is not None]
        return []

    def _collect_evidence(self, saved_paths: Sequence[str]) -> dict[str, ParameterEvidence]:
        """Mark the parameters that an optimizer holds, and the others whose old values are still being saved."""
        applied_names = list(interval_checks.find_optimizer_keys(self._record))
        if self._parent:
            applied_names += interval_checks.find_proportional_parameters(self._record, self._parent)
        evidence = dict.fromkeys(applied_names, ParameterEvidence.APPLIED)
        old_values = {
            name: value
            for name, value in (self._parent.params if self._parent else {}).items()
            if isinstance(value, float)
            and name not in evidence
            and value not in self._job.params.values()
            and not interval_checks.is_round_number(value)
        }
        stale_names = checkpoint_files.find_stored_values(saved_paths, old_values)
        return evidence | dict.fromkeys(sorted(stale_names), ParameterEvidence.STALE)

    def _build_save_error(self) -> TrialError:
        spec = self._job.spec
        location = "{checkpoint_dir}" if is_checkpoint_updated_in_place(spec) else "{save_dir} (HPO_SAVE_DIR)"
        if spec.checkpoint_paths:
            location = ", ".join(spec.checkpoint_paths)
        return TrialError(f"saved nothing in {location}, so PBT has no checkpoint to resume from")


def _choose_socket_parent() -> str:
    """A socket's whole path is limited to about 100 bytes."""
    directory = tempfile.gettempdir()
    return directory if len(os.fsencode(directory)) <= _MAX_SOCKET_PARENT_BYTES else "/tmp"


def _is_readable(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))
