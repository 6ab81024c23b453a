"""Asynchronous PBT with truncation selection: a member is ranked as soon as its interval ends."""

import math
from collections.abc import Sequence

from hpo_cli.core.budget import StopReason
from hpo_cli.core.history import History
from hpo_cli.core.seeds import RandomStream, create_rng
from hpo_cli.core.trial import Trial, TrialState, TrialSuggestion
from hpo_cli.engines.pbt.intervals import compute_progress
from hpo_cli.engines.pbt.population import PbtEngine
from hpo_cli.engines.pbt.selection import (
    ExploitDecision,
    are_comparable,
    compute_ranks,
    sort_members,
    split_by_truncation,
)
from hpo_cli.manifest.schema import Manifest

_CHECKED_CLONE_COUNT = 3  # The first clones are checked for load failures and reverted parameters.


class AsynchronousPbt(PbtEngine):
    """PBT without a barrier between generations, so that no worker waits for a slow member."""

    # If a member were ranked only once a worker is free, others would have trained further meanwhile.
    suggests_eagerly = True

    def __init__(self, manifest: Manifest, history: History) -> None:
        super().__init__(manifest, history)
        self._synced_trial_count = 0
        self._change_log_cursor = 0
        self._committed_steps = 0
        self._newest_trials: dict[int, Trial] = {}
        """Each member's newest trial, whether finished or not."""
        self._newest_results: dict[int, Trial] = {}
        """Each member's newest finished trial."""
        self._idle_members: dict[int, None] = {}
        """The members that await their next interval, as an ordered set: longest waiting first."""
        self._retired_members: dict[int, Trial] = {}
        """For each member that will train no further, the trial that it is ranked by: its own last
        trial, or its donor's."""
        self._best_trial: Trial | None = None
        self._first_clone_numbers: list[int] = []

    def suggest(self) -> Sequence[TrialSuggestion] | StopReason:
        if len(self._history.trials) < self._population_size:
            return self._suggest_initial_population()
        self._sync_with_history()
        probes = self._suggest_probes()
        if probes:  # Members continue to train while probes are pending.
            return probes
        if stop_reason := self._check_first_clones():
            return stop_reason

        member_trials, ranks = self._rank_members()
        for member in list(self._idle_members):
            decision = self._select_donor(member, member_trials, ranks)
            if decision is None:
                continue
            donor = member_trials[decision.weights_donor]
            if not self._retire_if_donor_finished(member, donor):
                return self._suggest_for_member(member, decision, member_trials, ranks)
            member_trials[member] = donor
            ranks[member] = ranks[decision.weights_donor]

        if probes is not None or not all(trial.is_finished for trial in self._newest_trials.values()):
            return []
        if min(ranks) == math.inf:
            return StopReason("every member failed", failed=True, rerun_ids=[trial.id for trial in member_trials])
        return StopReason(f"the population has trained {max(trial.end_step for trial in member_trials)} steps")

    def get_required_checkpoint_ids(self) -> set[int]:
        """Return the members' newest results, the best trial, and the parents that are still needed."""
        self._sync_with_history()
        trials = self._history.trials
        trial_numbers = {trial.number for trial in self._newest_results.values()}
        if self._best_trial:
            trial_numbers.add(self._best_trial.number)
        if not self._is_probing_done:
            trial_numbers.update(trial.number for trial in self._get_probe_trials())
        for trial in self._newest_trials.values():
            parent = self._history.get_parent(trial)
            if parent and trial.state is not TrialState.COMPLETED:
                trial_numbers.add(parent.number)
        return {trials[trial_number].id for trial_number in trial_numbers}

    def _check_first_clones(self) -> StopReason | None:
        clones = [self._history.trials[trial_number] for trial_number in self._first_clone_numbers]
        if len(clones) > 1 and all(trial.is_finished for trial in clones):
            return self._check_clone_loading(clones) or self._check_reverted_parameters(clones)
        return None

    def _suggest_for_member(
        self, member: int, decision: ExploitDecision, member_trials: Sequence[Trial], ranks: Sequence[float]
    ) -> list[TrialSuggestion] | StopReason:
        """Suggest the next interval of `member` under `decision`, unless it exceeds the step budget."""
        progress = compute_progress(self._manifest, self._history, [member_trials[decision.weights_donor]])
        if stop_reason := self._budget.check_total_steps(self._committed_steps + progress.interval_steps):
            return stop_reason
        if progress.is_calibrating and math.isfinite(ranks[member]) and decision.origin == "clone":
            decision = ExploitDecision("continued", member, member)
            progress = compute_progress(self._manifest, self._history, [member_trials[member]])

        trial_number = len(self._history.trials)
        other_configs = [trial.params for other, trial in self._newest_trials.items() if other != member]
        (get_strategy,) = self._create_strategy_factories(progress, [member_trials], trial_number, other_configs)
        suggestion = self._suggest_interval(
            trial_number, member, decision, member_trials, progress.interval_steps, get_strategy
        )
        self._assign_enqueued_configs([suggestion])
        return [suggestion]

    def _rank_members(self) -> tuple[list[Trial], list[float]]:
        """Return the trial that represents each member, and its rank."""
        member_trials = [
            self._retired_members.get(member) or self._newest_results.get(member) or self._newest_trials[member]
            for member in range(self._population_size)
        ]
        return member_trials, compute_ranks(self._history.objectives, member_trials)

    def _select_donor(
        self, member: int, member_trials: Sequence[Trial], ranks: Sequence[float]
    ) -> ExploitDecision | None:
        """Apply truncation selection to `member`, once every member has a result.

        A failed member clones the best one. The result is None if no member has succeeded yet.
        """
        has_succeeded = math.isfinite(ranks[member])
        donors = []
        if len(self._newest_results) == self._population_size and self._has_steps_left(member_trials[member]):
            top_members, replaced_members = split_by_truncation(self._manifest.selection_strategy, ranks)
            if member in replaced_members and are_comparable(member_trials):
                donors = top_members
        if not donors and not has_succeeded:
            donors = sort_members(ranks)[:1]
        donors = [donor for donor in donors if math.isfinite(ranks[donor])]
        if not donors:
            return ExploitDecision("continued", member, member) if has_succeeded else None
        rng = create_rng(self._manifest.seed, RandomStream.SELECT, member_trials[member].number)
        donor = donors[rng.integers(len(donors))]
        return ExploitDecision("clone", donor, donor)

    def _retire_if_donor_finished(self, member: int, donor: Trial) -> bool:
        """Retire the idle `member` if `donor` has reached the final step. Return whether it is retired."""
        if not self._has_steps_left(donor):
            del self._idle_members[member]
            self._retired_members[member] = donor
        return member in self._retired_members

    def _check_retirement(self, member: int) -> None:
        """Decide whether `member` retires, directly after its result.

        The journal does not record retirement, so a rebuilt engine must decide it at the same point.
        """
        has_finished_member = self._best_trial and not self._has_steps_left(self._best_trial)
        if has_finished_member and len(self._newest_results) == self._population_size:
            member_trials, ranks = self._rank_members()
            if decision := self._select_donor(member, member_trials, ranks):
                self._retire_if_donor_finished(member, member_trials[decision.weights_donor])

    def _sync_with_history(self) -> None:
        """Apply the trials that were added or changed since the previous call."""
        history = self._history
        for trial in history.trials[self._synced_trial_count :]:
            self._record_new_trial(trial)
        for trial in history.iter_changed_trials(self._change_log_cursor):
            self._record_changed_trial(trial)
        self._synced_trial_count = len(history.trials)
        self._change_log_cursor = len(history.change_log)

    def _record_new_trial(self, trial: Trial) -> None:
        assert trial.member is not None
        self._newest_trials[trial.member] = trial
        self._committed_steps += trial.max_steps or 0
        self._idle_members.pop(trial.member, None)
        if trial.origin == "clone" and len(self._first_clone_numbers) < _CHECKED_CLONE_COUNT:
            self._first_clone_numbers.append(trial.number)

    def _record_changed_trial(self, trial: Trial) -> None:
        """Update the members' state for `trial`, which has ended or is a rerun of an earlier one."""
        member = trial.member
        assert member is not None
        is_newest = trial.number == self._newest_trials[member].number
        if is_newest:
            self._newest_trials[member] = trial
            self._retired_members.pop(member, None)
            self._idle_members.pop(member, None)
        if not trial.is_finished:
            return
        if trial.number >= self._newest_results.get(member, trial).number:
            self._newest_results[member] = trial
        if trial.state is TrialState.COMPLETED:
            self._best_trial = min(self._best_trial or trial, trial, key=self._history.objectives.get_sort_key)
        if is_newest:
            self._idle_members[member] = None
            self._check_retirement(member)
