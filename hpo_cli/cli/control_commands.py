"""`hpo stop` and `hpo add`. They queue a request in the run directory, and follow the journal for the response."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from hpo_cli.cli.assignments import parse_assignments
from hpo_cli.cli.terminal import print_output
from hpo_cli.core.errors import HpoError, UsageError
from hpo_cli.core.events import ControlRequest, Event, TrialSuggested
from hpo_cli.core.formatting import format_command, format_params, format_resume_hint
from hpo_cli.engines.requests import get_rejection_reason
from hpo_cli.report.python_commands import use_cli_commands
from hpo_cli.store.follower import HistoryFollower
from hpo_cli.store.request_queue import RequestQueue, generate_request_name
from hpo_cli.store.run_dir import Run, RunDirectory

_POLL_INTERVAL_SECONDS = 0.1
_RESPONSE_TIMEOUT_SECONDS = 15.0


def execute_stop(run_directory: Path, trial_number: int | None) -> None:
    """Cancel trial `trial_number`, or end the run if it is None."""
    run = RunDirectory(run_directory).read_run()
    with use_cli_commands(run):
        if trial_number is None:
            _stop_run(run)
        else:
            _cancel_trial(run, trial_number)


def execute_add(run_directory: Path, assignments: Sequence[str]) -> None:
    """Enqueue the partial configuration in `assignments`, for the next trial or, under PBT, the next clone."""
    run = RunDirectory(run_directory).read_run()
    request = ControlRequest(generate_request_name(), "add", params=parse_assignments(run.manifest, assignments))
    if run.manifest.is_pbt:
        _enqueue_clone_config(run, request)
    else:
        _enqueue_trial(run, request)


def _stop_run(run: Run) -> None:
    run_path = run.directory.display_path
    if run.status == "running":
        request = ControlRequest(generate_request_name(), "stop", launch_count=len(run.history.launches))
        _send_request(run, request, lambda event: False)  # No event matches, so this waits for the runner to exit.
    status = run.status
    if status == "running":
        raise HpoError(f"{run_path} has not answered yet. It stops when it next polls, unless it has been killed.")
    if status == "interrupted":
        print_output(f"{run_path} has stopped. {format_resume_hint(run_path)}")
    else:
        print_output(f"{run_path} has {status}.")


def _cancel_trial(run: Run, trial_number: int) -> None:
    request = ControlRequest(generate_request_name(), "cancel", trial_number=trial_number)
    if _send_request(run, request, lambda event: _is_acknowledgment(event, request)):
        print_output(f"Trial {trial_number} is stopped.")
    else:
        print_output(f"Trial {trial_number} will not run again. It is marked as stopped {_describe_delay(run)}")


def _enqueue_trial(run: Run, request: ControlRequest) -> None:
    def is_requested_suggestion(event: Event) -> bool:
        return isinstance(event, TrialSuggested) and event.request_name == request.name

    response = _send_request(run, request, is_requested_suggestion)
    if isinstance(response, TrialSuggested):
        print_output(f"Trial {response.number} is next: {format_params(response.params, 200)}")
    else:
        print_output(f"{format_params(request.params, 200)} is tried first {_describe_delay(run)}")


def _enqueue_clone_config(run: Run, request: ControlRequest) -> None:
    _send_request(run, request, lambda event: _is_acknowledgment(event, request))
    message = f"The next member to be replaced by a clone takes {format_params(request.params, 200)}"
    match run.status:
        case "running":
            print_output(f"{message}.")
        case "finished":
            extend_command = format_command("run", run.directory.display_path, "--set", "training.max_steps=N")
            print_output(f"{message}, once the run is extended: {extend_command}")
        case _:
            print_output(f"{message}, {_describe_delay(run)}")


def _send_request(run: Run, request: ControlRequest, is_response: Callable[[Event], bool]) -> Event | None:
    """Queue `request`, and return the first new journal event that satisfies `is_response`.

    Return None if no runner is alive, or on timeout. Raise UsageError if the request is rejected.
    """
    if rejection_reason := get_rejection_reason(run.manifest, run.history, request):
        raise UsageError(rejection_reason)
    follower = HistoryFollower(run)
    deadline = time.monotonic() + _RESPONSE_TIMEOUT_SECONDS
    is_running = run.status == "running"
    RequestQueue(run.directory).send_request(request)
    if run.manifest.trial.is_external:  # A study has no runner, and any process may write its journal.
        from hpo_cli.running.external_run import ExternalRun

        ExternalRun(run.directory.read_run()).apply_requests()
        is_running = True
    while is_running and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
        is_running = run.status == "running"
        for event in follower.read_new_events():
            if isinstance(event, ControlRequest) and event.name == request.name and event.rejection_reason:
                raise UsageError(event.rejection_reason)
            if is_response(event):
                return event
    return None


def _is_acknowledgment(event: Event, request: ControlRequest) -> bool:
    return isinstance(event, ControlRequest) and event.name == request.name


def _describe_delay(run: Run) -> str:
    """Return the end of a sentence that says when an unacknowledged request will take effect."""
    if run.status == "running":
        return "when the runner next polls. It has not answered yet."
    return f"when the run is continued: {format_command('run', run.directory.display_path)}"
