"""How a run uses one GPU, and its descriptions for the progress display and the summary."""

from collections.abc import Sequence
from typing import NamedTuple

from hpo_cli.core.formatting import format_count

_MAX_LISTED_GPUS = 8


class GpuUsage(NamedTuple):
    """The current state of one GPU, and its statistics since the launch. Both include other users' processes."""

    label: str
    name: str
    total_bytes: int
    trial_count: int
    utilization: float | None
    """None if the driver does not report it, as for a MIG instance."""
    used_bytes: int
    max_trial_count: int
    mean_utilization: float | None
    peak_bytes: int

    def format_current(self) -> str:
        """Describe the current trials, load and memory."""
        load = "" if self.utilization is None else f"{self.utilization:.0%} load, "
        return f"{self.label}: {format_count(self.trial_count, 'trial')}, {load}{self._format_memory(self.used_bytes)}"

    def format_statistics(self) -> str:
        """Describe the most trials, the mean load and the peak memory."""
        trials = f"up to {self.max_trial_count} trials" if self.max_trial_count > 1 else "1 trial"
        load = "" if self.mean_utilization is None else f"{self.mean_utilization:.0%} mean load, "
        return f"{self.label} ({self.name}): {trials} at a time, {load}peak {self._format_memory(self.peak_bytes)}"

    def _format_memory(self, used_bytes: int) -> str:
        return f"{used_bytes / 2**30:.1f} of {self.total_bytes / 2**30:.0f} GiB"


def format_gpu_lines(descriptions: Sequence[str]) -> list[str]:
    """Return `descriptions`, which has one line for each GPU, with those of a large cluster cut short."""
    if len(descriptions) <= _MAX_LISTED_GPUS:
        return list(descriptions)
    listed_count = _MAX_LISTED_GPUS - 1
    return [*descriptions[:listed_count], f"and {len(descriptions) - listed_count} more GPUs"]
