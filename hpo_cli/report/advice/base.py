"""The `Advice` record, and builders of the `hpo run` commands that apply one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from hpo_cli.core.formatting import format_command
from hpo_cli.store.run_dir import Run


@dataclass(frozen=True)
class Advice:
    """One recommendation for the user."""

    text: str
    command: str | None = None
    """The command line that applies it, if there is one."""
    parameters: tuple[str, ...] = ()
    """The names of the parameters that it concerns."""
    forbids_widening: bool = False
    """Whether it contradicts advice to widen the ranges of `parameters` around the best trial."""


def build_budget_overrides(run: Run, factor: float) -> list[str]:
    """Return the `key=value` overrides that multiply every budget of `run` by `factor`.

    A target that has been reached is removed too, since the continued run would end at once.
    """
    length_key = "max_steps" if run.manifest.is_pbt else "max_trials"
    overrides = []
    for key in (length_key, "max_total_steps", "max_cost", "patience"):
        if budget := getattr(run.manifest.training, key):
            overrides.append(f"training.{key}={math.ceil(budget * factor)}")
    overrides += build_time_overrides(run, factor)
    if run.has_reached_target:
        overrides.append("objective.target=null")
    return overrides


def build_time_overrides(run: Run, factor: float) -> list[str]:
    """Return the override that multiplies the time budget, or the elapsed time if greater, by `factor`."""
    max_time = run.manifest.training.max_time
    if not max_time:
        return []
    return [f"training.max_time={math.ceil(max(max_time, run.history.time) * factor)}"]


def format_run_command(path: str, overrides: Iterable[str]) -> str:
    """Format `hpo run` for the manifest or run directory at `path`, with `--set` for each of `overrides`."""
    arguments = [path]
    for override in overrides:
        arguments += ["--set", override]
    return format_command("run", *arguments)
