"""The messages between the runner and a worker. They are plain data, and fast to import."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from hpo_cli.core.aggregation import Objective, ReportBatch
from hpo_cli.core.final_model import FinalModel
from hpo_cli.core.trial import FailurePhase, ParameterEvidence
from hpo_cli.tracking.records import InputReport

LOG_NAME = "output.log"
CHECKPOINT_NAME = "checkpoint"


@dataclass(frozen=True)
class JobSpec:
    """The options that all jobs of a run share. Paths are absolute. Undocumented fields mirror manifest keys."""

    kind: Literal["function", "trainer", "command"]
    target: str | Sequence[str]
    """A Python trial's `file:name` or `module:name`, or a command's arguments."""
    base_directory: str
    """The manifest's directory."""
    cwd: str
    import_seed: int
    """Seeds the import of the user's code, so that data generated on import is the same in every worker."""
    objective: Objective
    secondary_objectives: Sequence[Objective] = ()
    """The other metrics that every trial must report."""
    resumable: bool = False
    """Whether each job is told which steps to train, and must save a checkpoint for the next job."""
    keeps_trial_directory: bool = False
    """`trial.resumable`: whether an interrupted attempt's directory and reports pass to the next attempt."""
    searched_names: frozenset[str] = frozenset()
    args: dict[str, Any] = field(default_factory=dict)
    flags: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The command-line flags for false and for true, by boolean parameter."""
    patterns: dict[str, str] = field(default_factory=dict)
    multi_argument_names: frozenset[str] = frozenset()
    """The parameters whose list items are passed as separate arguments."""
    first_args: Sequence[str] = ()
    resume_args: Sequence[str] = ()
    checkpoint_paths: Sequence[str] = ()
    outputs: Sequence[str] = ()
    checks_untracked_writes: bool = True
    """Whether a trial has no result if the project changes while it runs an untracked process."""
    env: dict[str, str] = field(default_factory=dict)
    metrics_from: str | None = None
    config_path: str | None = None
    replaces_globals: bool = False
    """`trial.globals`."""
    required_globals: frozenset[str] = frozenset()
    """The parameters that reach the script only as its constants, so that it must define them."""
    step_metric: str | None = None
    report_steps: int | None = None
    timeout: float | None = None
    fresh_process: bool = False
    python: str | None = None
    reuses_process: bool = False
    """Whether a worker's trials share one process, and so one CUDA context. Only built-in trainers allow it."""
    has_inherited_secrets: bool = False
    """Whether the environment holds a credential, which a trial may write into its directory."""
    run_dir: str = ""
    """Holds the trials' own directories. Writes under it are not tracked."""
    workspace_directory: str = ""
    """Where file tracking keeps its records and the user's preserved files."""

    @property
    def saves_checkpoints(self) -> bool:
        return self.resumable or self.kind == "trainer"


@dataclass(frozen=True)
class Job:
    """One trial for a worker: train `params` for `steps` steps, from the checkpoint in `load_dir` or from scratch."""

    trial_id: int
    spec: JobSpec
    params: dict[str, Any]
    seed: int
    directory: str
    steps: int | None = None
    start_step: int = 0
    load_dir: str | None = None
    save_dir: str | None = None
    rungs: Sequence[int] = ()
    """The steps, in ascending order, at which the job waits for a pruning decision."""
    is_test: bool = False
    """Whether to evaluate the loaded checkpoint on held-out data instead of training."""
    number: int = 0
    """The trial number that users see."""
    repeat: int = 0
    """The index among `trial.repeats`."""


@dataclass(frozen=True)
class JobProgress:
    """A message from a job that is still running."""

    trial_id: int
    reports: Sequence[ReportBatch] = ()
    """The reports since the previous message."""
    awaits_decision: bool = False
    """Whether the job has reached a rung, and is blocked until it receives a pruning decision."""
    seconds: float = 0.0
    is_waiting_for_files: bool = False
    """Whether the job is waiting for another trial's files. That counts towards neither `seconds` nor its timeout."""
    is_importing: bool = False
    """Whether the worker is starting an interpreter or importing, for which it has a separate timeout."""


@dataclass
class JobOutcome:
    """The last message of a job."""

    trial_id: int
    status: Literal["completed", "stopped", "failed", "lost"]
    """`stopped` means pruned. `lost` means that there is no result, for a reason external to the trial."""
    reports: Sequence[ReportBatch] = ()
    metrics: dict[str, float] = field(default_factory=dict)
    """The metrics that came after the last report, or without any report."""
    final_model: FinalModel | None = None
    """What the trial showed about the model that its script ends with."""
    steps: int = 0
    seconds: float = 0.0
    startup_seconds: float = 0.0
    """The time before `seconds` began: to start an interpreter, preload libraries and import a function's module."""
    has_checkpoint: bool = False
    parameter_evidence: dict[str, ParameterEvidence] | None = None
    error: str | None = None
    detail: str | None = None
    """The traceback through the user's code, or the last lines of output."""
    phase: FailurePhase | None = None
    signal_number: int | None = None
    """The signal that killed the trial, unless hpo sent it."""
    inputs: InputReport = field(default_factory=dict)
    """The files that the trial read."""
    matched_line: str | None = None
    """The output line that the last report was parsed from."""
    warnings: Sequence[str] = ()
    is_void: bool = False
    """Whether the attempt is lost because it touched another trial's files, so its own files cannot be trusted."""
    has_timed_out: bool = False
    """Whether the backend aborted the job for exceeding its timeout."""


type JobMessage = JobProgress | JobOutcome
