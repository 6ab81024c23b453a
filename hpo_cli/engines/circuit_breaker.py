"""Aborts a run whose trials fail systematically, so that a bug cannot consume the budget."""

from hpo_cli.core.budget import StopReason
from hpo_cli.core.history import History
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.manifest.schema import Manifest

_INITIAL_FAILURE_THRESHOLD = 8
_SETUP_FAILURE_THRESHOLD = 3
_RERUN_FAILURE_THRESHOLD = 3
_STREAK_LENGTH_THRESHOLD = 12
_STREAK_SIGNIFICANCE_LEVEL = 1e-8


class CircuitBreaker:
    """Distinguishes a broken trial definition from failures that bad configurations cause.

    Failure streaks are counted in order of trial number, because failures tend to end sooner than
    successes. Each continuation after an abort raises the streak thresholds, in case the
    configurations were the cause.
    """

    def __init__(self, manifest: Manifest, history: History) -> None:
        self._history = history
        self._threshold_multiplier = 1 + history.failure_abort_count
        # A grid traverses a failure region consecutively, and PBT handles a failed generation itself.
        self._checks_streaks = not manifest.is_pbt and manifest.engine.name != "grid"
        self._consecutive_setup_failure_ids: list[int] = []
        self._consecutive_rerun_failure_ids: list[int] = []
        self._failure_count = sum(trial.state is TrialState.FAILED for trial in history.trials)
        self._has_success = any(trial.state in (TrialState.COMPLETED, TrialState.PRUNED) for trial in history.trials)
        self.stop_reason: StopReason | None = None
        """Why the run must abort, once the breaker has tripped."""

    def record_trial(self, trial: Trial) -> None:
        """Count the finished `trial`, and set `stop_reason` if a threshold is reached."""
        if trial.phase == "manifest" and self.stop_reason is None:
            self.stop_reason = StopReason(trial.error or "", failed=True, rerun_ids=[trial.id])
        if trial.role != "search":
            return

        # These lists are replaced and never mutated, because `stop_reason` may refer to one.
        if trial.phase == "setup":
            self._consecutive_setup_failure_ids = [*self._consecutive_setup_failure_ids, trial.id]
        else:
            self._consecutive_setup_failure_ids = []
        if (
            trial.state is TrialState.FAILED
            and trial.replaced_trial
            and trial.replaced_trial.state is TrialState.COMPLETED
        ):
            self._consecutive_rerun_failure_ids = [*self._consecutive_rerun_failure_ids, trial.id]
        else:
            self._consecutive_rerun_failure_ids = []

        if trial.state is not TrialState.FAILED:
            self._has_success = True
            return
        self._failure_count += 1
        if self.stop_reason is None:
            self.stop_reason = self._check_thresholds(self._find_failure_streak(trial.number))

    def _check_thresholds(self, streak: range) -> StopReason | None:
        """Return why to abort, or None. `streak` is the trial numbers around the latest failure."""
        trials = self._history.trials
        if len(self._consecutive_setup_failure_ids) >= _SETUP_FAILURE_THRESHOLD:
            message = "the trial cannot be started"
            rerun_ids = self._consecutive_setup_failure_ids
        elif len(self._consecutive_rerun_failure_ids) >= _RERUN_FAILURE_THRESHOLD:
            message = "trials that succeeded before now fail"
            rerun_ids = self._consecutive_rerun_failure_ids
        elif self._is_initial_streak_too_long(streak):
            message = f"the first {len(streak)} trials all failed"
            rerun_ids = [trial.id for trial in trials if trial.state is TrialState.FAILED]
        elif self._is_streak_significant(streak):
            message = f"{len(streak)} trials in a row failed, after few had before"
            rerun_ids = [trials[trial_number].id for trial_number in streak]
        else:
            return None
        return StopReason(message, failed=True, rerun_ids=rerun_ids)

    def _is_initial_streak_too_long(self, streak: range) -> bool:
        threshold = _INITIAL_FAILURE_THRESHOLD * self._threshold_multiplier
        return not self._has_success and streak.start == 0 and len(streak) >= threshold

    def _is_streak_significant(self, streak: range) -> bool:
        """Return whether `streak` is improbable at the earlier failure rate, with Laplace smoothing."""
        if not (self._checks_streaks and self._has_success):
            return False
        if len(streak) < _STREAK_LENGTH_THRESHOLD * self._threshold_multiplier:
            return False
        failure_rate = min(1.0, (self._failure_count - len(streak) + 1) / (streak.start + 2))
        return failure_rate ** len(streak) < _STREAK_SIGNIFICANCE_LEVEL

    def _find_failure_streak(self, trial_number: int) -> range:
        """Return the longest range of consecutive failed trials that contains `trial_number`."""
        trials = self._history.trials
        start = trial_number
        while start > 0 and trials[start - 1].state is TrialState.FAILED:
            start -= 1
        stop = trial_number + 1
        while stop < len(trials) and trials[stop].state is TrialState.FAILED:
            stop += 1
        return range(start, stop)
