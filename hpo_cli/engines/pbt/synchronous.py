"""Synchronous PBT: selection waits until every member has finished the current generation."""

import math
from collections.abc import Sequence

from hpo_cli.core.budget import StopReason
from hpo_cli.core.seeds import RandomStream, create_rng
from hpo_cli.core.trial import Trial, TrialState, TrialSuggestion
from hpo_cli.engines.pbt.intervals import compute_progress
from hpo_cli.engines.pbt.population import PbtEngine
from hpo_cli.engines.pbt.selection import (
    are_comparable,
    compute_ranks,
    get_subpopulation_size,
    replace_failed_members,
    select_donors,
)


class SynchronousPbt(PbtEngine):
    """PBT in generations. A member's trial has the number `generation * pop_size + member`."""

    checks_target = True

    def suggest(self) -> Sequence[TrialSuggestion] | StopReason:
        # If the runner was killed while it recorded a generation, planning that generation again
        # gives the same suggestions, and the recorded ones are skipped.
        generation, recorded_count = divmod(len(self._history.trials), self._population_size)
        if generation == 0:
            return self._suggest_initial_population()
        first_number = generation * self._population_size
        if any(trial.number < first_number for trial in self._history.get_pending_trials()):
            return []

        member_trials = self._history.trials[first_number - self._population_size : first_number]
        ranks = compute_ranks(self._history.objectives, member_trials)
        if stop_reason := self._check_termination(member_trials, ranks):
            return stop_reason
        probes = self._suggest_probes()
        if probes is not None:
            return probes
        suggestions = self._plan_generation(generation, member_trials, ranks)[recorded_count:]
        self._assign_enqueued_configs(suggestions)
        return suggestions

    def order_queue(self, queued_trials: Sequence[Trial], new_trials: Sequence[Trial]) -> list[Trial]:
        """Order `new_trials` by their parents' losses, so that the most promising ones run if time runs out."""

        def get_parent_loss(trial: Trial) -> float:
            parent = self._history.get_parent(trial)
            return parent.loss if parent else 0.0

        return super().order_queue(queued_trials, sorted(new_trials, key=get_parent_loss))

    def get_required_checkpoint_ids(self) -> set[int]:
        """Return the latest generation, and the previous one until all of the latest have completed."""
        trials = self._history.trials
        first_number = (len(trials) - 1) // self._population_size * self._population_size
        is_recorded = len(trials) % self._population_size == 0
        if not (is_recorded and all(trial.state is TrialState.COMPLETED for trial in trials[first_number:])):
            first_number -= self._population_size
        return {trial.id for trial in trials[max(0, first_number) :]}

    def _plan_generation(
        self, generation: int, member_trials: Sequence[Trial], ranks: Sequence[float]
    ) -> list[TrialSuggestion]:
        """Return all trials of `generation`, given the previous one's `member_trials` and their `ranks`."""
        config = self._manifest.selection_strategy
        progress = compute_progress(self._manifest, self._history, member_trials)
        if progress.is_calibrating or not are_comparable(member_trials):
            decisions = replace_failed_members(config, ranks, {})
        else:
            rng = create_rng(self._manifest.seed, RandomStream.SELECT, generation)
            decisions = select_donors(config, ranks, generation, rng)

        first_number = generation * self._population_size
        steps = progress.interval_steps
        if first_number < len(self._history.trials):  # A partly recorded generation keeps its length.
            steps = self._history.trials[first_number].max_steps or steps

        subpopulation_size = get_subpopulation_size(config, self._population_size)
        subpopulations = [
            member_trials[first_member : first_member + subpopulation_size]
            for first_member in range(0, self._population_size, subpopulation_size)
        ]
        unmutated_configs = [
            member_trials[decision.params_donor].params for decision in decisions if decision.origin != "clone"
        ]
        factories = self._create_strategy_factories(progress, subpopulations, first_number, unmutated_configs)
        suggestions = []
        for member, decision in enumerate(decisions):
            get_strategy = factories[member // subpopulation_size]
            suggestions.append(
                self._suggest_interval(first_number + member, member, decision, member_trials, steps, get_strategy)
            )
        return suggestions

    def _check_termination(self, member_trials: Sequence[Trial], ranks: Sequence[float]) -> StopReason | None:
        """Return why no generation may follow the finished `member_trials`, or None."""
        first_clone = next((trial for trial in self._history.trials if trial.origin == "clone"), None)
        if first_clone in member_trials:
            stop_reason = self._check_clone_loading(member_trials) or self._check_reverted_parameters(member_trials)
            if stop_reason:
                return stop_reason
        if min(ranks) == math.inf:
            message = f"every member failed in generation {member_trials[0].generation}"
            return StopReason(message, failed=True, rerun_ids=[trial.id for trial in member_trials])
        eligible_losses = [trial.loss for trial in member_trials if self._history.objectives.is_eligible(trial)]
        if stop_reason := self._budget.check_target(min(eligible_losses, default=math.inf)):
            return stop_reason
        if not self._has_steps_left(member_trials[0]):
            return StopReason(f"every member has trained {member_trials[0].end_step} steps")
        return None
