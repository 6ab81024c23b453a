"""The search engine, which runs one trial per sampler proposal.

It adds budgets, deduplication, parameter constraints, priors, pruning and racing to any sampler.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.random import Generator

from hpo_cli.core import pareto
from hpo_cli.core.budget import StopReason
from hpo_cli.core.history import History
from hpo_cli.core.parameter import Params
from hpo_cli.core.seeds import RandomStream, create_rng
from hpo_cli.core.trial import Trial, TrialState, TrialSuggestion
from hpo_cli.engines import cost_model, priors, racing
from hpo_cli.engines.base import Engine
from hpo_cli.engines.observations import ObservationCache, ObservationTable
from hpo_cli.engines.pruning import should_continue_asha, should_continue_auto
from hpo_cli.engines.reevaluation import ReevaluationPhase
from hpo_cli.engines.reevaluation_policy import is_reevaluation
from hpo_cli.engines.samplers.base import Observations, Proposal, Sampler
from hpo_cli.engines.transfer import (
    MAX_TRANSFER_RESULTS,
    SourceTaskModel,
    build_transfer_priors,
    fit_imported_task_models,
)
from hpo_cli.manifest.schema import Manifest

_MIN_RETAINED_CHECKPOINTS = 3
_INITIAL_CONFIGS_PER_SOURCE_TASK = 2

# For `patience`, an improvement must exceed this fraction of the distance from the best loss to
# the median of the first results.
_MIN_RELATIVE_IMPROVEMENT = 0.01
_PATIENCE_REFERENCE_RESULTS = 10


class SearchEngine(Engine):
    """Suggests the configurations that `sampler` proposes.

    With a `lag`, trial n waits for the results of trials up to n − `lag`, and depends on no others.
    That makes a parallel search reproducible.
    """

    def __init__(self, manifest: Manifest, history: History, sampler: Sampler, lag: int | None = None) -> None:
        super().__init__(manifest, history)
        self.checks_target = lag is not None
        self._space = manifest.space
        self._sampler = sampler
        self._lag = lag
        self._cache = ObservationCache(manifest, history, lag)
        self._grid_configs = self._space.iter_grid() if self._space.is_finite else iter(())
        self._reevaluation = ReevaluationPhase(manifest, history)
        self._outdated_task_rows: list[int] = []
        self._outdated_task_model: SourceTaskModel | None = None

    def suggest(self) -> Sequence[TrialSuggestion] | StopReason:
        if self._budget.max_time and (response := self._reevaluation.suggest_during_search()):
            return response
        trial_number = len(self._history.trials)
        if self._lag and any(trial.number <= trial_number - self._lag for trial in self._history.get_pending_trials()):
            return []
        table = self.get_table_before(trial_number)
        return self._check_budget(table) or self.suggest_trial(table)

    def get_table_before(self, trial_number: int) -> ObservationTable:
        """Return the observations that trial `trial_number` may depend on."""
        return self._cache.get_table_before(trial_number)

    def suggest_trial(self, table: ObservationTable) -> Sequence[TrialSuggestion] | StopReason:
        """Return the trial that follows those in `table`, or why no configuration is left."""
        trial_number = len(table.losses)
        rng = create_rng(self._manifest.seed, RandomStream.SUGGEST, trial_number)
        cost_budget = None
        if self._sampler.is_adaptive:
            cost_budget = cost_model.build_cost_budget(self._manifest, self._history, table, self._cache.rung_schedule)
            observations = self._build_observations(table, cost_budget, rng)
        else:
            observations = Observations(table.points, table.losses, trial_number)
        proposal = self._sampler.propose_points(observations, rng)

        configs = chain(
            self._iter_initial_configs(table, rng),
            map(self._space.decode_point, proposal.points),
            self._iter_fallback_configs(rng),
        )
        exceeds_budget = False
        for params in configs:
            if not (self._cache.is_new(params) and self._space.is_feasible(params)):
                continue
            if cost_budget is None or cost_budget.can_afford(self._space.encode(params)):
                return [self._create_suggestion(trial_number, params, proposal)]
            exceeds_budget = True
        if exceeds_budget:
            return StopReason("no further trial could finish within the budget")
        return StopReason(f"all {trial_number} points of the space have been tried")

    def get_rung_steps(self, trial: Trial) -> Sequence[int]:
        if not self._cache.rung_schedule or trial.repeat or self._is_exempt_from_pruning(trial):
            return ()
        self._get_table_for(trial)  # Updates the rung schedule.
        rung_schedule = self._cache.rung_schedule
        return rung_schedule.get_steps(trial) if rung_schedule.is_applicable_to(trial) else ()

    def should_continue(self, trial: Trial) -> bool:
        table = self._get_table_for(trial)
        rung_schedule = self._cache.rung_schedule
        config = self._manifest.early_stopping
        assert rung_schedule and config
        rung_losses = np.array(rung_schedule.get_losses(trial))
        rung = int(np.count_nonzero(~np.isnan(rung_losses))) - 1
        if rung < 0:
            return True
        if trial.steps * self._manifest.trial.repeats == table.steps[table.is_complete].max(initial=0):
            return True  # This is probably its last step, so pruning would save nothing.
        has_outcome_constraints = bool(self._history.objectives.outcome_constraints)
        if (has_outcome_constraints or config.method == "auto") and not table.is_eligible.any():
            return True
        if config.method == "auto":
            incumbent = self._history.trials[np.where(table.is_eligible, table.losses, np.inf).argmin()]
            return should_continue_auto(rung_schedule, trial, rung, incumbent, table.count_consecutive_prunings())

        # Pending trials are not compared if their progress must not affect the decision, or if they
        # may still violate an outcome constraint.
        pending_trials = [] if self._lag or has_outcome_constraints else self._history.get_pending_trials()
        pending_losses = [
            rung_schedule.get_losses(other)[rung]
            for other in filter(self._cache.is_at_level, pending_trials)
            if other is not trial
        ]
        optimistic_loss = rung_losses[rung] - rung_schedule.estimate_standard_error(trial)
        other_losses = np.append(table.rung_losses[:, rung], pending_losses)
        return should_continue_asha(optimistic_loss, other_losses, config.reduction_factor)

    def should_skip_repeats(self, trial: Trial, value: float) -> bool:
        if self._history.objectives.is_multi_objective or self._manifest.engine.name == "grid":
            return False
        table = self._get_table_for(trial)
        if self._is_exempt_from_pruning(trial):
            return False
        eligible_rows = np.flatnonzero(table.is_eligible)
        top_rows = eligible_rows[np.argsort(table.losses[eligible_rows])[: racing.NOISE_SAMPLE_SIZE]]
        top_trials = [self._history.trials[row] for row in top_rows.tolist()]
        return racing.is_significantly_worse(self._history.objectives, trial, value, top_trials)

    def get_warning(self, trial: Trial) -> str | None:
        if self._cache.rung_schedule and trial.state is TrialState.COMPLETED and len(trial.curve) == 1:
            return "Early stopping cannot act, as a trial reports only once; have it report after each epoch."
        return None

    def get_required_checkpoint_ids(self) -> set[int]:
        trials = self._history.trials
        return {trials[number].id for number in self._select_retained_numbers() if number < len(trials)}

    def _select_retained_numbers(self) -> set[int]:
        """Return the numbers of the baseline, and of the best trials or the Pareto front."""
        baseline_numbers = {0} if self._manifest.has_baseline else set()
        if self._history.objectives.is_multi_objective:
            return baseline_numbers | self._history.get_pareto_front_by_number().keys()
        losses = self._cache.get_eligible_losses()
        finalist_count = self._manifest.confirm.top if self._manifest.confirm else 0
        retained_count = max(_MIN_RETAINED_CHECKPOINTS, finalist_count)
        rows = np.flatnonzero(np.isfinite(losses))
        if len(rows) > retained_count:  # Partitioning avoids a sort of all trials on every call.
            cutoff = np.partition(losses[rows], retained_count - 1)[retained_count - 1]
            rows = rows[losses[rows] <= cutoff]
        top_rows = rows[np.argsort(losses[rows], kind="stable")[:retained_count]]
        return set(top_rows.tolist()) | baseline_numbers

    def _check_budget(self, table: ObservationTable) -> StopReason | None:
        """Return why no trial may follow those in `table`, or None."""
        budget = self._budget
        stop_reason = None
        if self._lag:
            stop_reason = budget.check_target(table.losses[table.is_eligible].min(initial=np.inf))
        stop_reason = (
            stop_reason
            or budget.check_trial_count(table.trial_count)
            or budget.check_total_steps(cost_model.estimate_committed_steps(self._manifest, table))
        )
        if not stop_reason and budget.max_cost:
            stop_reason = budget.check_cost(cost_model.estimate_committed_cost(table))
        if not stop_reason and budget.patience:
            stop_reason = budget.check_patience(_count_results_since_improvement(table))
        return stop_reason

    def _create_suggestion(self, trial_number: int, params: Params, proposal: Proposal) -> TrialSuggestion:
        return TrialSuggestion(
            trial_number,
            params,
            self._manifest.choose_search_seed(trial_number),
            self._manifest.training.max_steps,
            sampler_state=proposal.sampler_state,
        )

    def _build_observations(
        self, table: ObservationTable, cost_budget: cost_model.CostBudget | None, rng: Generator
    ) -> Observations:
        """Build an adaptive sampler's input from the rows of `table` that are not outdated."""
        is_current = table.is_current
        current_rows = slice(None) if is_current.all() else is_current
        points = table.points[current_rows]
        multi_objective = table.to_multi_objective()
        if multi_objective:
            multi_objective = multi_objective[current_rows]
            losses = multi_objective.scalarize_randomly(rng)
        else:
            losses = table.estimate_final_losses()[current_rows]

        log_priors = []
        if self._manifest.defaults:
            log_priors.append(priors.build_defaults_prior(self._space, self._manifest.defaults, len(losses)))
        source_tasks = self._get_source_task_models(table)
        has_source_tasks = False
        if source_tasks and np.count_nonzero(~np.isnan(losses)) <= MAX_TRANSFER_RESULTS:
            # With multiple objectives, `losses` is a random scalarization, which the source tasks do not share.
            ranked_losses = multi_objective.scalarize_by_dominance() if multi_objective else losses
            log_priors += build_transfer_priors(source_tasks, points, ranked_losses)
            has_source_tasks = not all(task.is_refuted(points, ranked_losses) for task in source_tasks)
        if cost_budget:
            cost_prior = priors.build_cost_prior(
                cost_budget.log_cost_model, cost_budget.remaining_budget, cost_budget.remaining_fraction
            )
            log_priors.append(cost_prior)

        trials = self._history.trials
        early_stopping = self._manifest.early_stopping
        is_asha = early_stopping is not None and early_stopping.method == "asha"
        return Observations(
            points,
            losses,
            trial_number=len(trials),
            sampler_state=trials[-1].sampler_state if trials else None,
            log_prior=priors.combine_priors(log_priors),
            are_poor_trials_cheap=is_asha and bool(table.is_pruned[current_rows].any()),
            multi_objective=multi_objective,
            has_source_tasks=has_source_tasks,
        )

    def _iter_initial_configs(self, table: ObservationTable, rng: Generator) -> Iterator[Params]:
        """Yield the configurations that take precedence over the sampler's for the trial after `table`.

        The first trials get the defaults, then `first_trials`, and then the best configurations of
        the imported source tasks in round-robin order.
        """
        index = len(table.losses) - self._history.added_trial_count
        initial_configs = self._manifest.initial_configs
        if index < len(initial_configs):
            yield from self._space.sample_feasible_configs(rng, initial_configs[index])
            return
        if not self._sampler.is_adaptive:
            return
        index -= len(initial_configs)
        source_tasks = self._imported_task_models
        if index < _INITIAL_CONFIGS_PER_SOURCE_TASK * len(source_tasks):
            rank, task_index = divmod(index, len(source_tasks))
            for point in source_tasks[task_index].select_best_points(rank + 1)[rank:]:
                yield self._space.decode_point(np.nan_to_num(point, nan=0.5))

    def _iter_fallback_configs(self, rng: Generator) -> Iterator[Params]:
        """Yield random configurations and then the grid, for when every proposal is rejected."""
        yield from self._space.sample_feasible_configs(rng)
        yield from self._grid_configs

    def _get_source_task_models(self, table: ObservationTable) -> list[SourceTaskModel]:
        """Return a model of each imported run, and one of the outdated trials in `table`, if any."""
        if not table.is_outdated.any():
            return self._imported_task_models
        rows = np.flatnonzero(table.is_outdated & ~table.is_pruned).tolist()
        if self._outdated_task_model is None or rows != self._outdated_task_rows:
            self._outdated_task_rows = rows
            self._outdated_task_model = self._fit_outdated_task_model(table, rows)
        return [*self._imported_task_models, self._outdated_task_model]

    def _fit_outdated_task_model(self, table: ObservationTable, rows: list[int]) -> SourceTaskModel:
        multi_objective = table.to_multi_objective()
        if multi_objective:
            losses = multi_objective[np.array(rows, dtype=np.intp)].scalarize_by_dominance()
        else:
            losses = table.losses[rows]
        configs = [self._history.trials[row].params for row in rows]
        results = list(zip(configs, losses.tolist(), strict=True))
        return SourceTaskModel(self._space, self._manifest.defaults, results)

    @cached_property
    def _imported_task_models(self) -> list[SourceTaskModel]:
        return fit_imported_task_models(self._manifest, self._history)

    def _get_table_for(self, trial: Trial) -> ObservationTable:
        """Return the observations that decisions about the running `trial` may depend on."""
        return self._cache.get_table_before(trial.number if self._lag else len(self._history.trials))

    def _is_exempt_from_pruning(self, trial: Trial) -> bool:
        """Return whether `trial` is the baseline, was enqueued by the user, or reruns an outdated result."""
        is_baseline = trial.number == 0 and self._manifest.has_baseline
        return is_baseline or trial.origin == "added" or is_reevaluation(trial)


def _count_results_since_improvement(table: ObservationTable) -> int:
    """Count the results in `table` after the last non-negligible improvement of the Pareto front.

    With one objective, the front is the incumbent.
    """
    if not table.is_eligible.any():
        return 0
    losses = np.column_stack([table.losses, table.secondary_values[:, : table.objective_count - 1]])
    losses = losses[table.is_eligible]
    reference_losses = np.median(losses[:_PATIENCE_REFERENCE_RESULTS], axis=0)
    epsilon = _MIN_RELATIVE_IMPROVEMENT * (reference_losses - losses.min(axis=0))
    # Each point of the front counts as found by the first trial that ε-dominates it.
    pareto_front = losses[pareto.find_pareto_front(losses)]
    last_index = max(int(np.argmax((losses <= point + epsilon).all(axis=1))) for point in pareto_front)
    last_improvement_row = np.flatnonzero(table.is_eligible)[last_index]
    return int(np.count_nonzero(~np.isnan(table.losses[last_improvement_row + 1 :])))
