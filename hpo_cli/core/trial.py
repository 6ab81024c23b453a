"""The unit of work: train one configuration with one seed for some steps, optionally from a checkpoint."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import Any, Literal

from hpo_cli.core.aggregation import Curve
from hpo_cli.core.final_model import CandidateReport
from hpo_cli.core.report_timing import ReportTiming


class TrialState(StrEnum):
    """Whether and how a trial ended. The values are stored in the journal."""

    UNFINISHED = "unfinished"
    COMPLETED = "completed"
    PRUNED = "pruned"
    """An engine ended the trial early. Its values are intermediate, and engines learn from them."""
    CANCELLED = "cancelled"
    """The user ended the trial. It consumed budget, but is neither a result nor a failure."""
    FAILED = "failed"


class ParameterEvidence(StrEnum):
    """What a PBT interval showed about one of its parameters. The values are stored in the journal."""

    APPLIED = "applied"
    """An optimizer held the value. Every later interval is checked for the same."""
    STALE = "stale"
    """The checkpoint that the interval saved still holds the value from before the mutation."""


type TrialStatus = Literal["unfinished", "completed", "stopped", "failed"]
"""A `TrialState` as results and reports name it."""
_STATUS_BY_STATE: dict[TrialState, TrialStatus] = {
    TrialState.UNFINISHED: "unfinished",
    TrialState.COMPLETED: "completed",
    TrialState.PRUNED: "stopped",
    TrialState.CANCELLED: "stopped",
    TrialState.FAILED: "failed",
}

type FailurePhase = Literal["setup", "load", "run", "manifest"]
"""Where a trial failed. `manifest` means that the run cannot give a valid result as it is configured."""
type TrialRole = Literal["search", "confirm", "test", "restore", "probe"]
"""Only `search` trials count towards the budget. The others are auxiliary trials of a search trial:

- `confirm` reruns it on a fresh seed.
- `test` evaluates it on held-out data.
- `restore` retrains it to recreate its checkpoint.
- `probe` checks whether a PBT mutation has any effect.
"""


@dataclass(slots=True, eq=False)
class TrialSuggestion:
    """The inputs of a trial, as an engine specifies them."""

    number: int
    """The trial number that users see. Repeats, reruns and auxiliary trials share it."""
    params: dict[str, Any]
    seed: int
    max_steps: int | None = None
    start_step: int = 0
    parent_id: int | None = None
    """The id of the trial whose checkpoint this one starts from. `History.get_parent` resolves it."""
    role: TrialRole = "search"
    repeat: int = 0
    """The index among the seeds, or among the probes, of this trial number."""
    member: int | None = None
    """The index in the PBT population."""
    generation: int | None = None
    origin: str = "sampled"
    """How `params` was chosen."""
    sampler_state: Any = None
    """State that the engine needs to decide identically after a resume, such as GP hyperparameters."""
    request_name: str | None = None
    """The name of the `hpo add` request that this trial fulfills."""

    @property
    def key(self) -> tuple[TrialRole, int, int]:
        """A later trial with the same key replaces this one."""
        return self.role, self.number, self.repeat

    @property
    def name(self) -> str:
        """The name in messages and paths, such as `7`, `confirm/7-0` or `test/7`."""
        if self.role == "search":
            return f"{self.number}-{self.repeat}" if self.repeat else str(self.number)
        if self.role in ("test", "restore"):
            return f"{self.role}/{self.number}"
        return f"{self.role}/{self.number}-{self.repeat}"

    @property
    def end_step(self) -> int:
        return self.start_step + (self.max_steps or 0)

    def get_suggestion_fields(self) -> dict[str, Any]:
        """Return the fields of `TrialSuggestion` by name, without those of a subclass."""
        return {name: getattr(self, name) for name in _SUGGESTION_FIELD_NAMES}

    def copy_suggestion(self, **changes: Any) -> TrialSuggestion:
        """Return a plain `TrialSuggestion` with the fields in `changes` replaced. It fulfills no request."""
        changes.setdefault("request_name", None)
        return TrialSuggestion(**self.get_suggestion_fields() | changes)


_SUGGESTION_FIELD_NAMES = [suggestion_field.name for suggestion_field in fields(TrialSuggestion)]


@dataclass(slots=True, eq=False)
class Trial(TrialSuggestion):
    """A suggestion with its progress and result. Once it has finished, only `TrialsRevalued` changes that."""

    id: int = 0
    """The index in `History.trials_by_id`. Unlike `number`, it is unique."""
    state: TrialState = TrialState.UNFINISHED
    value: float = math.nan
    """The primary objective's value, which is intermediate until the trial has finished."""
    loss: float = math.inf
    """The final `value` as engines minimize it, or infinity if there is none."""
    values: Sequence[float] = ()
    """The final value of each objective. The first equals `value`."""
    losses: Sequence[float] = ()
    violation: float = 0.0
    """The total outcome constraint violation, or infinity if it is unknown."""
    metrics: dict[str, float] = field(default_factory=dict)
    steps: int = 0
    seconds: float = 0.0
    curve: Curve = field(default_factory=list)
    """The learning curve, with steps relative to `start_step`."""
    value_note: str | None = None
    """How the value was taken, if the script ends with another model than that of its last report."""
    keeps_best: bool = False
    """Whether this trial showed that the script stops itself or restores its best model."""
    candidates: Sequence[CandidateReport] = ()
    """The reports that may give the value, if the trial did not show which one does."""
    is_valued_at_best: bool = False
    """Whether the run has found that the script keeps its best model, so that pruning compares best values."""
    has_checkpoint: bool = False
    parameter_evidence: Mapping[str, ParameterEvidence] | None = None
    error: str | None = None
    detail: str | None = None
    """The traceback or log tail that accompanies `error`."""
    phase: FailurePhase | None = None
    source_version_id: int = 0
    """The index in `History.source_versions` of the code that the trial ran."""
    is_outdated: bool = False
    """Whether a source file that the trial read has changed. This can change after it has finished."""
    replaced_trial: Trial | None = None
    """The trial of which this is a rerun."""
    previous_repeat: Trial | None = None
    """The same configuration on its previous seed. If set, `value` is the mean over the seeds so far."""
    cost: float = 0.0
    retry_count: int = 0
    resumable_edit_count: int | None = None
    """The length of `History.edit_log` when the latest attempt started, or None if its files cannot be resumed from."""
    worker: int | None = None
    start_time: float | None = None
    end_time: float | None = None
    timing: ReportTiming = field(default_factory=ReportTiming)
    is_cold_start: bool = False
    """Whether this was its worker's first trial, which pays for imports that later trials reuse."""

    @property
    def status(self) -> TrialStatus:
        """The public name of `state`, for display and export."""
        return _STATUS_BY_STATE[self.state]

    @property
    def is_finished(self) -> bool:
        return self.state is not TrialState.UNFINISHED

    @property
    def is_feasible(self) -> bool:
        return self.violation == 0

    @property
    def is_current(self) -> bool:
        """Whether the trial has finished and is not outdated."""
        return self.is_finished and not self.is_outdated

    @property
    def first_repeat(self) -> Trial:
        return self.get_repeats()[0] if self.previous_repeat else self

    def get_repeats(self) -> list[Trial]:
        """Return the repeats of this configuration up to and including this one, oldest first."""
        repeats = [self]
        while previous_repeat := repeats[-1].previous_repeat:
            repeats.append(previous_repeat)
        return repeats[::-1]

    def suggest_rerun(self) -> TrialSuggestion:
        """Return a suggestion that reruns this configuration from its first repeat."""
        return self.first_repeat.copy_suggestion()

    def get_curve_until(self, step: int) -> Curve:
        """Return `curve` through the first report at or after `step`, or [] if there is none."""
        index = bisect_left(self.curve, step, key=lambda report: report[0])
        return self.curve[: index + 1] if index < len(self.curve) else []
