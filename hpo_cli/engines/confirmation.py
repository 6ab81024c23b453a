"""The last phase of a run, which corrects the selection bias in the best trials' values."""

from collections.abc import Sequence

from hpo_cli.core.budget import StopReason
from hpo_cli.core.seeds import derive_rerun_seed
from hpo_cli.core.trial import Trial, TrialSuggestion
from hpo_cli.engines.base import Engine
from hpo_cli.engines.finalists import run_seed_race, select_best_trial


class ConfirmationPhase(Engine):
    """Reruns the finalists on new seeds, then evaluates a trainer's selected trial on held-out data."""

    is_budgeted = False

    def suggest(self) -> Sequence[TrialSuggestion] | StopReason:
        suggestions = self._list_remaining_suggestions()
        if not suggestions:
            return StopReason("checked")
        return [suggestion for suggestion in suggestions if not self._find_pending_trial(suggestion)]

    def get_trials_to_resume(self) -> list[Trial]:
        trials = map(self._find_pending_trial, self._list_remaining_suggestions())
        return [trial for trial in trials if trial]

    def get_required_checkpoint_ids(self) -> set[int]:
        selected_trial = select_best_trial(self._manifest, self._history)
        return {selected_trial.id} if selected_trial else set()

    def _list_remaining_suggestions(self) -> list[TrialSuggestion]:
        """Return the current round's reruns that have no result yet, or else the test trial."""
        _, missing_reruns = run_seed_race(self._manifest, self._history)
        if missing_reruns:
            return [self._suggest_rerun(trial, repeat) for trial, repeat in missing_reruns]
        if self._manifest.trial.kind != "trainer":
            return []
        selected_trial = select_best_trial(self._manifest, self._history)
        if selected_trial is None:
            return []
        test_suggestion = TrialSuggestion(
            selected_trial.number,
            selected_trial.params,
            selected_trial.seed,
            parent_id=selected_trial.id if selected_trial.has_checkpoint else None,
            role="test",
        )
        return [] if self._has_current_result(test_suggestion) else [test_suggestion]

    def _suggest_rerun(self, trial: Trial, repeat: int) -> TrialSuggestion:
        """Suggest rerun `repeat` of `trial`. All finalists use the same seed for a given `repeat`."""
        seed = derive_rerun_seed(self._manifest.seed, repeat)
        return TrialSuggestion(trial.number, trial.params, seed, trial.max_steps, role="confirm", repeat=repeat)

    def _has_current_result(self, suggestion: TrialSuggestion) -> bool:
        trial = self._history.auxiliary_trials.get(suggestion.key)
        return trial is not None and trial.is_current

    def _find_pending_trial(self, suggestion: TrialSuggestion) -> Trial | None:
        trial = self._history.auxiliary_trials.get(suggestion.key)
        return trial if trial and not trial.is_finished else None
