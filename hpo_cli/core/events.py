"""The events of a run's journal.

`History.apply` defines their effects, `store/journal.py` maps their fields to journal keys, and
docs/run-directory.md lists them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from hpo_cli.core.aggregation import ReportBatch
from hpo_cli.core.final_model import CandidateReport
from hpo_cli.core.trial import FailurePhase, ParameterEvidence, TrialState, TrialSuggestion


@dataclass(slots=True)
class RunLaunched:
    """A runner started or continued the run."""

    format: int
    manifest: dict[str, Any]
    engine: str
    sampler_options: dict[str, Any] = field(default_factory=dict)
    """The sampler's options, with defaults resolved."""
    date: str = ""
    manifest_location: dict[str, Any] = field(default_factory=dict)
    """The manifest's directory (`absolute`, and `relative` to the run directory) and its `file` name."""
    source_digests: dict[str, str] = field(default_factory=dict)
    workers: int = 1
    threads: int = 1
    runner: dict[str, Any] | None = None
    """The runner's process identity: host, pid and start time."""
    signature: str | None = None
    """Authenticates the launch to the user who started it, so that continuing needs no confirmation."""
    previous_winner: int | None = None
    rerun_failed: bool = False


@dataclass(slots=True, eq=False, kw_only=True)
class TrialSuggested(TrialSuggestion):
    """A trial was created."""

    trial_id: int


@dataclass(slots=True)
class TrialStarted:
    """An attempt of a trial started on a worker."""

    trial_id: int
    worker: int
    time: float
    dispatch_seconds: float = 0.0
    """How long the runner had been busy before `time`, chiefly with the suggestion, since it last polled."""


@dataclass(slots=True, kw_only=True)
class MetricsReported(ReportBatch):
    """A running trial reported intermediate values."""

    trial_id: int


@dataclass(slots=True)
class TrialEnded:
    """A trial completed, was pruned or cancelled, or failed."""

    trial_id: int
    time: float
    state: TrialState
    values: Sequence[float]
    """One value for each objective."""
    metrics: dict[str, float]
    steps: int
    seconds: float
    has_checkpoint: bool = False
    error: str | None = None
    detail: str | None = None
    phase: FailurePhase | None = None
    source_version_id: int = 0
    cost: float | None = None
    """None if the cost equals `seconds`."""
    value_note: str | None = None
    keeps_best: bool = False
    candidates: Sequence[CandidateReport] = ()
    parameter_evidence: dict[str, ParameterEvidence] | None = None

    def __post_init__(self) -> None:
        self.state = TrialState(self.state)  # The journal supplies a string.
        if self.state is TrialState.UNFINISHED:
            raise ValueError(f"trial {self.trial_id} cannot end in state {self.state}")


@dataclass(slots=True)
class TrialsRevalued:
    """The script was inferred to stop itself on the metric `monitor`, or with None, not to do so after all."""

    monitor: str | None
    results: list[list[Any]]
    """The id, values, metrics and value note of each finished trial that has `candidates`."""


@dataclass(slots=True)
class TrialRetried:
    """An attempt was discarded: it failed with `error`, or was interrupted externally if that is None."""

    trial_id: int
    error: str | None = None
    seconds: float = 0.0
    can_resume: bool = False
    """Whether the attempt's files are valid, so that under `trial.resumable` the next attempt starts from them."""


@dataclass(slots=True)
class SourceTaskImported:
    """The results of a `warm_start` source task were imported. They are not trials of this run."""

    source_task: str
    results: list[tuple[dict[str, Any], float]]


@dataclass(slots=True)
class SourceVersionAdded:
    """A trial ran a new combination of source files, which extends `History.source_versions`."""

    source_digests: dict[str, str]


@dataclass(slots=True)
class SourcesEdited:
    """Source files changed, so the trials that read them are outdated."""

    source_digests: dict[str, str]
    """The new digest of each file that changed."""


@dataclass(slots=True)
class ControlRequest:
    """The user asked to stop the run, to cancel one trial, or to enqueue a configuration."""

    name: str
    action: Literal["stop", "cancel", "add"]
    launch_count: int = 0
    """The number of launches when the request was sent. A `stop` applies only to the last of them."""
    trial_number: int = 0
    params: dict[str, Any] = field(default_factory=dict)
    rejection_reason: str | None = None


@dataclass(slots=True)
class WarningLogged:
    """The runner recorded a warning for the user."""

    text: str


@dataclass(slots=True)
class Heartbeat:
    """The runner is alive."""

    time: float


@dataclass(slots=True)
class GpuUsageMeasured:
    """The runner measured the GPUs that have run its trials."""

    time: float
    gpus: Sequence[dict[str, Any]]
    """The fields of a `GpuUsage` for each GPU."""


@dataclass(slots=True)
class RunEnded:
    """The runner exited. `rerun_ids` are the failed trials to rerun when the run is continued."""

    status: Literal["finished", "failed", "interrupted"]
    reason: str
    time: float = 0.0
    rerun_ids: Sequence[int] = ()


@dataclass(slots=True)
class HistoryPatch:
    """An effect of an older format's record that no other event has. It is never written to a journal."""

    modify_history: Callable[[Any], None]
    """Receives the `History`. Only `store/upgrade.py` defines such functions."""


type Event = (
    RunLaunched
    | SourceTaskImported
    | TrialSuggested
    | TrialStarted
    | MetricsReported
    | TrialEnded
    | TrialsRevalued
    | TrialRetried
    | SourceVersionAdded
    | SourcesEdited
    | ControlRequest
    | WarningLogged
    | Heartbeat
    | GpuUsageMeasured
    | RunEnded
    | HistoryPatch
)
