"""Everything that is specific to older run formats. Their records are converted in memory only."""

import socket
from collections.abc import Sequence
from functools import partial
from typing import Any

from hpo_cli.core.aggregation import MetricAggregator
from hpo_cli.core.events import HistoryPatch, RunLaunched
from hpo_cli.core.history import History
from hpo_cli.core.secrets import mask_secrets
from hpo_cli.manifest.schema import Manifest

type Record = dict[str, Any]
"""One parsed journal line, with journal keys rather than event field names."""

_FORMAT_1_SAMPLER_DEFAULTS: dict[str, Record] = {
    "tpe": {"n_initial": 6, "gamma": 0.1, "n_candidates": 24},
    "gp_bo": {"n_initial": 5, "acquisition": "log_ei"},
}
_SOURCE_SUFFIXES = (".py", ".sh", ".bash", ".r", ".jl", ".js", ".lua", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")
_FORMAT_1_CHANGED_DEFAULTS = (
    ("objective", "aggregate"),
    ("objective", "window"),
    ("early_stopping", "min_steps"),
    ("mutation", "method"),
    ("mutation", "factors"),
    ("training", "report_steps"),
)


def get_changed_defaults(launch: RunLaunched) -> Sequence[tuple[str, str]]:
    """Return each manifest (section, key) whose default has changed since the format of `launch`."""
    return _FORMAT_1_CHANGED_DEFAULTS if launch.format == 1 else ()


def is_trusted_without_signature(launch: RunLaunched) -> bool:
    """Return whether `launch` is in format 1, which has no signatures, and took place on this host."""
    return launch.format == 1 and (launch.runner or {}).get("host") == socket.gethostname()


class JournalUpgrader:
    """A stateful converter of the older records of one journal, which must be given in order.

    A continued run appends its own format, so one journal can hold several, oldest first.
    """

    def __init__(self) -> None:
        self._format_1_upgrader = _Format1Upgrader()
        self._format_2_upgrader = _Format2Upgrader()

    def upgrade_record(self, record: Record, format_version: int) -> tuple[Record, HistoryPatch | None]:
        """Return the current equivalent of `record`, and the patch to apply after it, if it needs one."""
        patch = None
        if format_version == 1:
            record = self._format_1_upgrader.upgrade_record(record)
            patch = _build_format_1_patch(record)
        return self._format_2_upgrader.upgrade_record(record), patch


class _Format2Upgrader:
    """Converts format 2 records to format 3.

    Format 2 identified a parent by its number, which meant the latest search trial with that number.
    """

    def __init__(self) -> None:
        self._latest_id_by_number: dict[int, int] = {}

    def upgrade_record(self, record: Record) -> Record:
        match record["event"]:
            case "suggest":
                if (parent_number := record.pop("parent", None)) is not None:
                    record["parent_id"] = self._latest_id_by_number[parent_number]
                if record.get("role", "search") == "search":
                    self._latest_id_by_number[record["candidate"]] = record["trial"]
            case "end" if record["status"] == "stopped":
                record["status"] = "cancelled" if record.pop("cancelled", False) else "pruned"
            case "collide":  # Write conflicts no longer serialize trials. A heartbeat at time 0 has no effect.
                return {"event": "tick", "time": 0.0}
        return record


class _Format1Upgrader:
    """Converts format 1 records to format 2.

    Format 1 identified a trial by its number or by a name such as `confirm/7-0`, and reused that for
    a rerun. The converter assigns each trial and each rerun a unique id.
    """

    def __init__(self) -> None:
        self._engine = ""
        self._metric = ""
        self._secrets: list[str] = []
        self._suggestion_by_name: dict[int | str, Record] = {}
        self._finished_names: set[int | str] = set()
        self._next_trial_id = 0

    def upgrade_record(self, record: Record) -> Record:
        trial_name = record.get("trial", "")
        match record["event"]:
            case "run" | "resume":
                return self._upgrade_launch(record)
            case "suggest":
                suggestion = record | _parse_trial_name(trial_name)
                if trial_name in self._suggestion_by_name:
                    raise ValueError(f"trial {trial_name} is out of order")
                return self._assign_trial_id(trial_name, suggestion)
            case "reopen" if trial_name in self._finished_names:
                return self._assign_trial_id(trial_name, self._suggestion_by_name[trial_name])
            case "stop":
                return record | {"rerun": [self._get_trial_id(name) for name in record.get("rerun", ())]}
            case "tick":
                return record
        return self._upgrade_trial_record(trial_name, record)

    def _upgrade_launch(self, record: Record) -> Record:
        manifest = record["manifest"]
        self._engine = record.get("engine", self._engine)
        self._metric = manifest["objective"].get("metric", "value")
        self._secrets = Manifest.model_validate(manifest).secrets
        explicit_options = {key: value for key, value in manifest["engine"].items() if key != "name"}
        options = _FORMAT_1_SAMPLER_DEFAULTS.get(self._engine, {}) | explicit_options
        # Unlike None, an empty signature does not match that of a user who has no signing key.
        return record | {"event": "run", "format": 1, "engine": self._engine, "options": options, "signature": ""}

    def _assign_trial_id(self, trial_name: int | str, suggestion: Record) -> Record:
        """Return `suggestion` with a new trial id, to which `trial_name` refers from now on."""
        self._suggestion_by_name[trial_name] = suggestion | {"trial": self._next_trial_id}
        self._finished_names.discard(trial_name)
        self._next_trial_id += 1
        return dict(self._suggestion_by_name[trial_name])

    def _upgrade_trial_record(self, trial_name: int | str, record: Record) -> Record:
        """Convert a `record` about an existing trial."""
        record = record | {"trial": self._get_trial_id(trial_name)}
        for key in ("error", "detail"):  # Format 1 did not mask secrets.
            if record.get(key):
                record[key] = mask_secrets(record[key], self._secrets)
        match record["event"]:
            case "report":
                rows = [(step, None, value) for step, value in record.pop("curve")]
                record |= {"names": [self._metric], "rows": rows}
            case "end":
                self._finished_names.add(trial_name)
                record["values"] = [record.pop("value")]
            case "reopen":
                record["event"] = "retry"
        return record

    def _get_trial_id(self, trial_name: int | str) -> int:
        return int(self._suggestion_by_name[trial_name]["trial"])


def _parse_trial_name(trial_name: int | str) -> Record:
    """Split a format 1 `trial_name`, such as 7 or `confirm/7-0`, into role, number and repeat."""
    if isinstance(trial_name, int):
        return {"candidate": trial_name}
    role, _, suffix = trial_name.partition("/")
    trial_number, _, repeat = suffix.partition("-")
    return {"role": role, "candidate": int(trial_number), "repeat": int(repeat or 0)}


def _build_format_1_patch(record: Record) -> HistoryPatch | None:
    """Return the effect of a converted format 1 `record` that no current event has."""
    match record["event"]:
        case "run":
            return HistoryPatch(partial(_set_initial_source_version, record.get("sources", {})))
        case "start":
            return HistoryPatch(partial(_disable_smoothing, record["trial"]))
    return None


def _set_initial_source_version(source_digests: dict[str, str], history: History) -> None:
    """Attribute every format 1 trial to the files in `source_digests`.

    Format 1 recorded only the files that the manifest names, and only at each launch.
    """
    digests = {path: digest for path, digest in source_digests.items() if path.lower().endswith(_SOURCE_SUFFIXES)}
    history.source_versions[0] = digests
    history.source_digests = dict(digests)


def _disable_smoothing(trial_id: int, history: History) -> None:
    history.aggregators[trial_id] = _PresmoothedAggregator(history.objectives.primary)


class _PresmoothedAggregator(MetricAggregator):
    """Aggregates format 1 reports, to which `objective.window` has already been applied."""

    def _smooth_values(self, values: list[float]) -> list[float]:
        return values
