"""Records which version of its inputs each trial read, and detects when an input changes."""

import os
import time
from collections.abc import Iterable

from hpo_cli.core.events import Event, SourcesEdited, SourceVersionAdded, WarningLogged
from hpo_cli.core.formatting import truncate_text
from hpo_cli.core.history import History
from hpo_cli.core.trial import Trial
from hpo_cli.running.pickled_callable import CALLABLE_INPUT_KEYS
from hpo_cli.tracking.fingerprints import are_equivalent, compute_fingerprint, is_group
from hpo_cli.tracking.locations import is_within
from hpo_cli.tracking.records import InputRead, InputReport
from hpo_cli.tracking.registry import WorkspaceRegistry
from hpo_cli.worker.job import JobSpec

_CODE_SUFFIXES = (".py", ".sh", ".bash", ".r", ".jl", ".js", ".lua")
_DUTY_CYCLE = 0.01
"""The fraction of the runner's time that polling for changes may take."""


class InputMonitor:
    """Inputs are keyed by their path relative to the manifest, or by their absolute path if outside the project.

    Only this process computes fingerprints, so that copies of the data on several machines need not have equal times.
    """

    def __init__(self, history: History, spec: JobSpec, registry: WorkspaceRegistry) -> None:
        self._history = history
        self._registry = registry
        self._base_directory = os.path.realpath(spec.base_directory)
        self._roots = (self._base_directory, os.path.realpath(spec.cwd))
        self._given_base_directory = spec.base_directory
        self._keys_by_path: dict[str, str] = {}
        # These count even where their reads are not seen: the worker reads the config, and srun may start the script.
        self._named_keys = [
            name for name in history.launches[-1].source_digests if name.lower().endswith(_CODE_SUFFIXES)
        ]
        if spec.config_path:
            self._named_keys.append(self._to_key(spec.config_path))
        launch_digests = history.launches[-1].source_digests
        self._fingerprints = {key: launch_digests[key] for key in CALLABLE_INPUT_KEYS if key in launch_digests}
        """The latest of each input. It is replaced rather than changed, as running trials hold earlier ones."""
        self._named_keys += self._fingerprints
        self._statuses: dict[str, tuple[int, ...]] = {}
        self._fingerprints_at_start: dict[int, dict[str, str]] = {}
        self._version_ids = {frozenset(v.items()): index for index, v in enumerate(history.source_versions)}
        self._next_poll_time = 0.0

    def record_start(self, trial: Trial) -> None:
        self._refresh_files([*self._named_keys, *self._statuses])
        self._fingerprints_at_start[trial.id] = self._fingerprints

    def record_end(self, trial: Trial, inputs: InputReport) -> tuple[list[Event], int]:
        """Return the events to record before the result of `trial`, and the id of the version that it read."""
        at_start = self._fingerprints_at_start.pop(trial.id)
        reads = dict.fromkeys(self._named_keys, InputRead())
        reads |= {self._to_key(path): read for path, read in inputs.items()}
        version = {}
        for key, read in reads.items():
            if fingerprint := self._identify_version(key, read, at_start.get(key)):
                version[key] = fingerprint
        events: list[Event] = []
        version_key = frozenset(version.items())
        if version_key not in self._version_ids:
            self._version_ids[version_key] = len(self._history.source_versions)
            events.append(SourceVersionAdded(version))
        if events or self._fingerprints is not at_start:
            events += self._build_edit_events(version | self._history.source_digests)
        return events, self._version_ids[version_key]

    def _identify_version(self, key: str, read: InputRead, fingerprint_at_start: str | None) -> str | None:
        """Return the fingerprint of the version that `read` saw, or the older one if that is uncertain."""
        if read.was_written_during_trial and fingerprint_at_start is None:
            return None
        if read.signature or read.replaced_fingerprint or key not in self._fingerprints:
            self._refresh_inputs([key])
        if read.replaced_fingerprint:
            return fingerprint_at_start or self._to_recorded_form(key, read.replaced_fingerprint)
        if read.signature and read.signature == self._statuses.get(key, ())[:2]:
            return self._fingerprints.get(key)
        return fingerprint_at_start or self._fingerprints.get(key)

    def poll_changes(self, force: bool = False) -> list[Event]:
        """Return the events for inputs that have changed. Unless `force`, check only as often as is cheap."""
        start_time = time.monotonic()
        if not force and start_time < self._next_poll_time:
            return []
        self._refresh_inputs(self._history.source_digests)
        self._next_poll_time = start_time + (time.monotonic() - start_time) / _DUTY_CYCLE
        return self._build_edit_events(self._history.source_digests)

    def _build_edit_events(self, recorded: dict[str, str]) -> list[Event]:
        edits = {
            key: self._fingerprints[key] for key, old in recorded.items() if self._fingerprints.get(key, old) != old
        }
        if not edits:
            return []
        names = truncate_text(", ".join(edits), 150)
        message = f"{names} has changed. Older results still guide the search, but cannot win."
        return [SourcesEdited(edits), WarningLogged(message)]

    def _refresh_inputs(self, keys: Iterable[str]) -> None:
        for key in keys:
            if is_group(os.path.join(self._base_directory, key)):
                self._update_fingerprint(key)
            else:
                self._refresh_files([key])

    def _refresh_files(self, keys: Iterable[str]) -> None:
        """Fingerprint again those of the files `keys` whose metadata has changed."""
        for key in keys:
            try:
                status = os.stat(os.path.join(self._base_directory, key))
            except OSError:
                continue  # Deleting an input does not change what was computed from it.
            metadata = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
            if self._statuses.get(key) != metadata:
                self._statuses[key] = metadata
                self._update_fingerprint(key)

    def _update_fingerprint(self, key: str) -> None:
        path = os.path.join(self._base_directory, key)
        is_single_file = not is_group(path)

        def compute_current_fingerprint() -> str | None:
            fingerprint = compute_fingerprint(
                path, lambda member: self._locate_content(os.path.realpath(member) if is_single_file else member)
            )
            return fingerprint and self._to_recorded_form(key, fingerprint)

        self._registry.discover_workspaces()
        self._registry.pop_new_claims()
        fingerprint = compute_current_fingerprint()
        self._registry.discover_workspaces()
        if self._registry.pop_new_claims():  # A trial may have replaced the file meanwhile.
            with self._registry.lock():
                fingerprint = compute_current_fingerprint()
        if fingerprint and fingerprint != self._fingerprints.get(key):
            self._fingerprints = self._fingerprints | {key: fingerprint}

    def _locate_content(self, path: str) -> str | None:
        """Return where the user's version of `path` is while a trial has replaced it, or None if trials write it."""
        for workspace in self._registry.workspaces:
            if claim := workspace.claims.get(path):
                return workspace.to_absolute_path(claim["backup"]) if "backup" in claim else None
        return path

    def _to_recorded_form(self, key: str, fingerprint: str) -> str:
        """Return an equivalent fingerprint that is already in use for `key`, so that equal versions compare equal."""
        known = (self._fingerprints.get(key), *(version.get(key) for version in self._history.source_versions))
        return next((other for other in known if other and are_equivalent(other, fingerprint)), fingerprint)

    def _to_key(self, path: str) -> str:
        if path not in self._keys_by_path:
            real_path = path
            if is_within(path, self._given_base_directory):
                real_path = os.path.join(self._base_directory, os.path.relpath(path, self._given_base_directory))
            is_in_project = any(is_within(real_path, root) for root in self._roots)
            self._keys_by_path[path] = os.path.relpath(real_path, self._base_directory) if is_in_project else path
        return self._keys_by_path[path]
