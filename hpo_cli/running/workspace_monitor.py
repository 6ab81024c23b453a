"""The runner's side of file tracking: turns changed inputs and the workers' findings into events."""

from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.core.events import Event, WarningLogged
from hpo_cli.core.history import History
from hpo_cli.core.trial import Trial
from hpo_cli.running.input_monitor import InputMonitor
from hpo_cli.tracking.findings import describe_findings
from hpo_cli.tracking.records import InputReport
from hpo_cli.tracking.registry import WorkspaceRegistry
from hpo_cli.worker.job import JobSpec


class WorkspaceMonitor:
    def __init__(self, history: History, spec: JobSpec, registry: WorkspaceRegistry) -> None:
        self._registry = registry
        self._inputs = InputMonitor(history, spec, registry)
        self._reported_keys: set[str] = set()

    def record_start(self, trial: Trial) -> None:
        self._inputs.record_start(trial)

    def record_end(self, trial: Trial, inputs: InputReport) -> tuple[list[Event], int]:
        """Return the events to record before the result of `trial`, and the id of the input version that it read."""
        return self._inputs.record_end(trial, inputs)

    def poll_changes(self, force: bool = False) -> list[Event]:
        """Return the events for inputs that have changed. Unless `force`, check only as often as is cheap."""
        return self._inputs.poll_changes(force)

    def poll_findings(self) -> list[Event]:
        """Return a warning for each kind of finding that has not been reported in this launch."""
        self._registry.own.store.refresh()
        messages = describe_findings(self._registry.own)
        warnings: list[Event] = [
            WarningLogged(text) for key, text in messages.items() if key not in self._reported_keys
        ]
        self._reported_keys |= messages.keys()
        return warnings

    def finalize(self) -> list[Event]:
        """Once no trial runs, restore the files of those that were cancelled, and return the last warnings."""
        with suppress_and_log(OSError), self._registry.lock():  # It is tried again when the workspace closes.
            self._registry.own.finalize()
        return self.poll_findings()
