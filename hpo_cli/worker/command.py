"""The adapter for command trials: starts the program, logs its output, and parses its reports."""

import json
import os
import subprocess
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from hpo_cli.runtime.saved_weights import EARLIER_WEIGHTS_RECORD
from hpo_cli.worker.attempt import Attempt
from hpo_cli.worker.errors import MAX_QUOTED_CHARS, ManifestMismatchError, TrialError, build_exit_error, read_log_tail
from hpo_cli.worker.fork_server import TrialProcess
from hpo_cli.worker.framework_evaluations import parse_trainings
from hpo_cli.worker.indirect_params import prepare_indirect_params
from hpo_cli.worker.launcher import Launcher
from hpo_cli.worker.metrics.discovery import discover_metrics, read_log_lines, suggest_metrics
from hpo_cli.worker.metrics.fix_replay import FixReplayer
from hpo_cli.worker.metrics.metric_files import find_metric_files, is_wandb, prepare_wandb_environment
from hpo_cli.worker.metrics.source import MetricSource
from hpo_cli.worker.metrics.streams import OutputStreams, Process
from hpo_cli.worker.model_selection import resolve_final_model
from hpo_cli.worker.processes import interrupt_process_tree, terminate_process_tree
from hpo_cli.worker.save_evidence import SaveEvidence
from hpo_cli.worker.script_trace import build_hook_environment, check_options_parsed, read_trace
from hpo_cli.worker.template import build_command_line, get_file_paths

if TYPE_CHECKING:
    from hpo_cli.worker.interval import CommandInterval


def run_command(attempt: Attempt, launcher: Launcher | None) -> Generator[None]:
    """Run the command of `attempt`, yielding after each report and each poll of its output.

    It is forked by `launcher` if there is one that can. At `max_steps` the command may take any time to evaluate, save
    and exit. It is interrupted if it trains further.
    """
    if not attempt.job.save_dir:
        yield from _run_process(attempt, launcher, None)
        return
    from hpo_cli.worker.interval import CommandInterval

    with closing(CommandInterval(attempt)) as interval:
        yield from _run_process(attempt, launcher, interval)
        attempt.parameter_evidence = interval.complete_checkpoint()
    attempt.has_checkpoint = True
    attempt.reporter.step = attempt.job.steps or 0


def _run_process(attempt: Attempt, launcher: Launcher | None, interval: CommandInterval | None) -> Generator[None]:
    job = attempt.job
    reporter = attempt.reporter
    metric_source = MetricSource(attempt)
    series = metric_source.series
    with closing(OutputStreams(attempt.log_path, metric_source.prefilter_substrings)) as streams:
        process = yield from _start_command(attempt, launcher, streams, interval)
        attempt.phase = "run"
        try:
            attempt.end_startup()
            yield
            lines = streams.iter_lines(process, lambda: reporter.report_count)
            if interval:
                lines = interval.serve_requests(lines, metric_source, streams)
            for _ in metric_source.iter_reports(lines):
                attempt.matched_line = series.latest_match.line[:MAX_QUOTED_CHARS] if series.latest_match else None
                if series.exceeded_max_steps:
                    streams.log_message(f"ended the command, which went on past max_steps ({job.steps})")
                    break
                attempt.is_holding_reports = attempt.has_reached_max_steps
                yield
        except ManifestMismatchError:
            if not process.poll():  # After a crash, the cause is truncated output and not the manifest.
                raise
        except KeyboardInterrupt:  # Raised only under the inline backend, which needs control back immediately.
            terminate_process_tree(process.pid)
            raise
        finally:
            return_code = _end_process(attempt, process, streams)
            if launcher and isinstance(process, TrialProcess):
                launcher.release_command(attempt.spec, process)
            trace_records = read_trace(job.directory)
            check_options_parsed(job, attempt.tracker.read_paths, has_reported=reporter.report_count > 0)
    if return_code != 0 and not (series.exceeded_max_steps or (interval and interval.has_ended)):
        attempt.phase = "load" if job.load_dir and not reporter.report_count else "run"
        raise build_exit_error(return_code, attempt.log_path)
    metric_source.finalize_reports()
    attempt.restore_earlier_reports()
    if interval:
        interval.verify_resume(trace_records)
    trainings = parse_trainings(trace_records)
    evidence = SaveEvidence(
        attempt.tracker.list_save_counts(find_metric_files(job) if attempt.spec.metrics_from else ()),
        has_earlier_weights=any(kind == EARLIER_WEIGHTS_RECORD for kind, _, _ in trace_records),
    )
    attempt.final_model = resolve_final_model(
        attempt.spec, reporter.log, trainings, attempt.secondary_metrics, evidence
    )
    is_earlier_report = attempt.spec.objective.aggregate == "best" or (attempt.final_model and attempt.final_model.note)
    attempt.final_metrics = series.get_final_metrics(is_value_from_last_report=not is_earlier_report)
    _check_objective_reported(attempt, metric_source.get_missing_operands())


def _end_process(attempt: Attempt, process: Process, streams: OutputStreams) -> int:
    """Interrupt `process` if it is still running, and return its return code."""

    def poll_and_log() -> int | None:
        return_code = process.poll()
        streams.copy_to_log()
        return return_code

    if process.poll() is None and attempt.tracker.is_void:
        terminate_process_tree(process.pid)
    elif process.poll() is None:
        streams.copy_to_log()
        streams.log_message("stopping the command with SIGINT")
        interrupt_process_tree(process.pid, poll_and_log, wait_for_writes=not attempt.is_cancelled)
    return process.wait()


def _start_command(
    attempt: Attempt, launcher: Launcher | None, streams: OutputStreams, interval: CommandInterval | None
) -> Generator[None, None, Process]:
    """Write the parameter files and start the command."""
    job = attempt.job
    spec = attempt.spec
    params = interval.expand_constants(attempt.copy_params()) if interval else attempt.copy_params()
    file_paths = get_file_paths(job.directory, spec.config_path)
    Path(file_paths["params_file"]).write_text(json.dumps(params, indent=2))
    arguments = build_command_line(job)
    variables = {
        "HPO_PARAMS_FILE": file_paths["params_file"],
        "PYTHONUNBUFFERED": "1",
        **build_hook_environment(spec, job.directory),
        **prepare_indirect_params(job, params),
    }
    if interval:
        arguments = interval.expand_arguments(arguments)
        variables |= interval.build_environment()
    if is_wandb(spec.metrics_from):
        variables |= prepare_wandb_environment(job, params)
    environment = {**os.environ, **variables}
    stdout, stderr = streams.write_descriptors

    def start_cold(tracking_variables: dict[str, str]) -> Process:
        return subprocess.Popen(
            arguments, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=environment | tracking_variables
        )

    try:
        if launcher and not spec.fresh_process:
            process = yield from launcher.fork_command(arguments, environment, (stdout, stderr))
            if process:
                return process
        return attempt.tracker.start_process(start_cold)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not os.path.exists(arguments[0]):
            advice = "activate the environment that has it, or give its path"
        else:
            advice = "a script needs its interpreter before it, as in `python train.py`"
        raise TrialError(f"cannot start {arguments[0]}: {error.strerror}; {advice}") from None
    finally:
        streams.close_write_ends()


def _check_objective_reported(attempt: Attempt, missing_operands: list[str]) -> None:
    """If `attempt` has no report, raise a TrialError that lists the metrics that the command did output.

    `missing_operands` are the metrics in `objective.expr` that it did not.
    """
    if attempt.reporter.report_count:
        return
    spec = attempt.spec
    metric = spec.objective.metric or ""
    written_paths = attempt.tracker.written_paths
    discovered = discover_metrics(attempt.log_path, attempt.job.directory, written_paths, spec.cwd)
    if missing_operands:
        names = ", ".join(dict.fromkeys(other.name for other in discovered))[:MAX_QUOTED_CHARS] or "no metric"
        raise TrialError(
            f"never reported {', '.join(missing_operands)}, which objective.expr needs; it reported {names}. "
            "A name that contains a slash, a dot, a hyphen or a space goes in backticks",
            read_log_tail(attempt.log_path),
        )
    reason = f"never wrote {metric} to {spec.metrics_from}" if spec.metrics_from else f"never printed {metric}"
    replayer = FixReplayer(attempt.job, spec.objective, read_log_lines(attempt.log_path))
    raise TrialError(
        f"{reason}. {suggest_metrics(metric, discovered, replayer.verify_fixes)}", read_log_tail(attempt.log_path)
    )
