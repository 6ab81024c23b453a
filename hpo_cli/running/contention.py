"""Tells failures that concurrent trials cause from those that parameters cause, and limits concurrency."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from hpo_cli.core.events import TrialEnded
from hpo_cli.core.trial import Trial

_VARIABLE_TEXT_PATTERN = re.compile(r"'[^']*'|\"[^\"]*\"|\S*[\d/]\S*")
"""Matches the quoted strings, numbers and paths that differ between failures of one kind."""
_HOST_RESOURCE_PATTERN = re.compile(
    r"(?i)SIGKILL|\bMemoryError|can(?:not|'t) allocate memory|unable to allocate|shared memory|bus error"
    r"|already in use|EADDRINUSE|resource temporarily unavailable|is locked|node's memory was nearly full"
)
_MAX_RESOURCE_CHECKS = 3
"""A resource can be exhausted by one trial or by several, so one failure in isolation does not settle its kind."""
_MAX_OTHER_KINDS = 5
"""Each check idles the other workers, so only this many kinds are checked that name no host resource."""


class _Peak(NamedTuple):
    start_index: int
    concurrency: int


class ContentionMonitor:
    """Decides which failed trials are rerun in isolation, and how many trials may run at once.

    Args:
        is_single_host: Whether all trials share one machine. If not, only errors that name a host resource are checked.
    """

    def __init__(self, is_single_host: bool) -> None:
        self._is_single_host = is_single_host
        self._start_indices = itertools.count()
        self._start_index_by_id: dict[int, int] = {}
        self._peaks: list[_Peak] = []
        """The starts whose concurrency no later start has reached, oldest first."""
        self._pending_checks: dict[Trial, tuple[str, str, int]] = {}
        """The kind, error and peak concurrency of the failure of each trial that must run in isolation."""
        self._isolated_failure_counts = Counter[str]()
        self._checked_kinds: set[str] = set()
        self._limit_by_kind: dict[str, int] = {}
        self._warnings: list[str] = []

    def get_startable_trials(self, queue: Iterable[Trial], running_ids: Collection[int]) -> Iterable[Trial] | None:
        """Return the trials of `queue` that may start beside `running_ids`, or None if no trial may."""
        if len(running_ids) >= min(self._limit_by_kind.values(), default=math.inf):
            return None
        if not self._pending_checks:
            return queue
        if any(trial.id in running_ids for trial in self._pending_checks):
            return None
        isolated_trials = [trial for trial in queue if trial in self._pending_checks]
        if isolated_trials and running_ids:
            return None
        return isolated_trials or queue

    def record_start(self, trial: Trial, running_ids: Collection[int]) -> None:
        """Record that `trial` has started. `running_ids` includes it."""
        start_index = self._start_index_by_id[trial.id] = next(self._start_indices)
        while self._peaks and self._peaks[-1].concurrency <= len(running_ids):
            self._peaks.pop()
        self._peaks.append(_Peak(start_index, len(running_ids)))

    def _get_peak_concurrency(self, trial: Trial) -> int:
        """Return the most trials that have run at once since the latest start of `trial`."""
        start_index = self._start_index_by_id[trial.id]
        return next(peak.concurrency for peak in self._peaks if peak.start_index >= start_index)

    def record_result(self, trial: Trial, result: TrialEnded, has_error: bool) -> bool:
        """Record `result`, and return whether to discard it and rerun `trial`, since contention may be its cause.

        `has_error` is whether the trial raised, crashed or timed out, as opposed to reporting an invalid value.
        """
        if has_error and result.phase != "manifest":
            return self._record_failure(trial, result.error or "")
        if trial in self._pending_checks:
            self._reduce_concurrency(trial)
        return False

    def pop_warnings(self) -> list[str]:
        warnings, self._warnings = self._warnings, []
        return warnings

    def _reduce_concurrency(self, trial: Trial) -> None:
        """Halve the concurrency at which `trial` failed, since it had no such error in isolation."""
        kind, error, concurrency = self._pending_checks.pop(trial)
        limit = min(math.ceil(concurrency / 2), self._limit_by_kind.get(kind, concurrency))
        self._limit_by_kind[kind] = limit
        self._warnings.append(
            f"trial {trial.name} failed while {concurrency} trials were running ({error}), but not alone. "
            f"That failure is not counted, and concurrency is reduced to {limit}; "
            f"set resources.workers to {limit}, or remove the conflict between trials"
        )

    def _record_failure(self, trial: Trial, error: str) -> bool:
        """Count `error` under its kind, and return whether to rerun `trial`.

        The first failure of a kind is rerun in isolation. Those that follow it are rerun after that check.
        """
        kind = _VARIABLE_TEXT_PATTERN.sub("*", error)
        names_resource = bool(_HOST_RESOURCE_PATTERN.search(error))
        concurrency = self._get_peak_concurrency(trial)
        self._pending_checks.pop(trial, None)
        if concurrency == 1:
            self._isolated_failure_counts[kind] += 1
            if not names_resource:  # An intermittent failure may have passed its check by chance.
                self._limit_by_kind.pop(kind, None)
            return False
        if self._isolated_failure_counts[kind] >= (_MAX_RESOURCE_CHECKS if names_resource else 1):
            return False
        if not names_resource and kind not in self._checked_kinds:
            if not self._is_single_host or len(self._checked_kinds) >= _MAX_OTHER_KINDS:
                return False
            self._checked_kinds.add(kind)
        if not any(check[0] == kind and not other.is_finished for other, check in self._pending_checks.items()):
            self._pending_checks[trial] = kind, error, concurrency
        return True

    def discard_pending_checks(self) -> None:
        """Forget the checks of trials that are no longer queued, at the start of a phase."""
        self._pending_checks.clear()
