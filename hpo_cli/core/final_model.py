"""What one trial shows about the model that its script ends with."""

from dataclasses import dataclass, field
from typing import Any, Literal

type SavedModel = Literal["best", "none", "other", "undecided"]
"""Which model a trial has saved. `other` is its last, or one that cannot be identified."""

type CandidateReport = dict[str, Any]
"""A report that gives a trial its value if the script stops itself on the metric `monitor`, as journaled.

It has the keys `monitor` (None for the last report), `step`, `metrics`, `saved` (a `SavedModel`) and `trailing`: the
smallest and the largest number of reports that follow the best value of `monitor`, which differ if that is tied.
"""


@dataclass
class FinalModel:
    """The worker's conclusion: either the final model's `metrics`, or `candidates` for the run to choose from."""

    metrics: dict[str, float] = field(default_factory=dict)
    note: str | None = None
    """How `metrics` were taken, unless they are the last report."""
    keeps_best: bool = False
    """Whether the trial showed that the script stops itself or restores its best model."""
    candidates: list[CandidateReport] = field(default_factory=list)


def describe_report_position(step: int | None, last_step: int) -> str:
    """Return a phrase for the report at `step`, which is None if the script did not report that evaluation."""
    return "an evaluation that it did not report" if step is None else f"its report at step {step:,} of {last_step:,}"
