"""Reruns outdated trials after their code or data has changed, since an outdated trial cannot be selected."""

from collections.abc import Sequence

from hpo_cli.core.budget import StopReason
from hpo_cli.core.history import History
from hpo_cli.core.trial import Trial, TrialSuggestion
from hpo_cli.engines.base import Engine
from hpo_cli.engines.reevaluation_policy import is_reevaluation, select_due_reruns
from hpo_cli.manifest.schema import Manifest

_MAX_RERUNS_OVER_BUDGET = 3


class ReevaluationPhase(Engine):
    """Runs the reruns that are due and fit within `max_time`. It exceeds that only to obtain one eligible trial."""

    is_budgeted = False

    def __init__(self, manifest: Manifest, history: History) -> None:
        super().__init__(manifest, history)
        self._settled_inputs: dict[str, str] | None = None
        """The inputs as of the last time that `suggest_during_search` found no rerun to start."""
        self._change_log_cursor = 0

    def is_time_limited(self) -> bool:
        return self._history.incumbent is not None

    def get_trials_to_resume(self) -> list[Trial]:
        history = self._history
        pending_trials = history.get_pending_trials()
        if self._manifest.is_pbt and history.incumbent is None and select_due_reruns(self._manifest, history):
            # An unfinished interval has its checkpoint, whereas a rerun may have to retrain its whole lineage.
            return pending_trials
        return list(filter(is_reevaluation, pending_trials))

    def get_required_checkpoint_ids(self) -> set[int]:
        return set()

    def suggest(self) -> Sequence[TrialSuggestion] | StopReason:
        """Return the next reruns. After a stop reason, the runner asks again whenever a running trial ends."""
        has_pending_trial = bool(self.get_trials_to_resume())
        due_results = (
            [] if self._manifest.is_pbt and has_pending_trial else select_due_reruns(self._manifest, self._history)
        )
        if suggestions := self._suggest_within_time(due_results):
            return suggestions
        needs_winner = due_results and self._history.incumbent is None and not has_pending_trial
        if needs_winner and self._count_reruns_over_budget() < _MAX_RERUNS_OVER_BUDGET:
            return [due_results[0].suggest_rerun()]
        return StopReason("the best trials are up to date")

    def suggest_during_search(self) -> Sequence[TrialSuggestion] | StopReason:
        """Return the reruns that a search under `max_time` must run first, as it leaves no time for them afterwards.

        Returns:
            The reruns, which are usually none; or why the search must end, if none fits and no trial is eligible.
        """
        history = self._history
        changed_trials = history.iter_changed_trials(self._change_log_cursor)
        self._change_log_cursor = len(history.change_log)
        has_relevant_result = any(trial.is_outdated or trial.replaced_trial for trial in changed_trials)
        if self._settled_inputs == history.source_digests and not has_relevant_result:
            return []
        self._settled_inputs = None
        due_results = select_due_reruns(self._manifest, history)
        if suggestions := self._suggest_within_time(due_results):
            return suggestions
        if due_results and history.incumbent is None:
            return StopReason("no further trial could finish within the budget")
        self._settled_inputs = dict(history.source_digests)
        return []

    def _suggest_within_time(self, results: Sequence[Trial]) -> list[TrialSuggestion]:
        """Suggest reruns of `results`. Under `max_time`, suggest only the first that can end in time."""
        max_time = self._budget.max_time
        if not max_time:
            return [result.suggest_rerun() for result in results]
        for result in results:
            trials = self._history.get_lineage(result) if self._manifest.is_pbt else result.get_repeats()
            if self._history.time + sum(trial.seconds for trial in trials) <= max_time:
                return [result.suggest_rerun()]
        return []

    def _count_reruns_over_budget(self) -> int:
        """Return how many reruns on the current inputs have ended after `max_time`."""
        reruns = (trial for trial in self._history.trials if trial.is_current and is_reevaluation(trial))
        return sum(bool(self._budget.check_time(trial.end_time or 0.0)) for trial in reruns)
