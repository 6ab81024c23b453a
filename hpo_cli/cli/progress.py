"""A run's progress and its textual descriptions, shared by the live and the plain display."""

from collections import Counter
from dataclasses import replace

from hpo_cli.core.budget import Budget
from hpo_cli.core.formatting import format_count, format_duration, format_number, format_params
from hpo_cli.core.trial import Trial
from hpo_cli.manifest.schema import Manifest
from hpo_cli.report import summary_text
from hpo_cli.store.run_dir import Run


class ProgressTracker:
    """Counts the finished trials of `run`, and estimates its remaining time.

    Every `elapsed_seconds` is on the run's clock, which includes earlier launches.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.metric_names = summary_text.get_ranking_metric_names(run)
        self.count_by_status = Counter(trial.status for trial in run.history.trials if trial.is_finished)
        self._history = run.history
        self._first_new_trial_id = len(run.history.trials_by_id)
        self._planned_trial_count = _count_planned_trials(run.manifest)
        self._budget = _build_progress_budget(run.manifest, self._planned_trial_count)
        self._initial_seconds = run.history.time
        self._initial_fraction = self.compute_fraction(run.history.time)

    def record_trial(self, trial: Trial) -> None:
        """Count `trial`, which has just finished. A rerun replaces the count of the trial that it supersedes."""
        if trial.role != "search":
            return
        self.count_by_status[trial.status] += 1
        if trial.replaced_trial and trial.id >= self._first_new_trial_id:
            self.count_by_status[trial.replaced_trial.status] -= 1

    def compute_fraction(self, elapsed_seconds: float) -> float:
        """Return the fraction of the budget that is spent."""
        trial_count: float = self.count_by_status.total()
        if self._history.objectives.fidelity:
            finished_trials = (trial for trial in self._history.trials if trial.is_finished)
            trial_count = sum(map(self._history.objectives.get_size, finished_trials))
        return self._budget.compute_spent_fraction(
            trial_count, elapsed_seconds, self._history.spent_steps, self._history.spent_cost
        )

    def format_progress(self, elapsed_seconds: float) -> str:
        """Format the trial count, the elapsed time, and the remaining time by linear extrapolation."""
        finished_count = self.count_by_status.total()
        if self._planned_trial_count and not self._history.objectives.fidelity:
            text = f"{finished_count}/{max(self._planned_trial_count, len(self._history.trials))} trials"
        else:
            text = format_count(finished_count, "trial")
        text += f" in {format_duration(elapsed_seconds)}"
        fraction = self.compute_fraction(elapsed_seconds)
        observed_fraction = fraction - self._initial_fraction
        if observed_fraction > 0 and fraction < 1:
            remaining_seconds = (elapsed_seconds - self._initial_seconds) * (1 - fraction) / observed_fraction
            text += f", about {format_duration(remaining_seconds)} left"
        return text

    def format_metric_cells(self, trial: Trial) -> list[str]:
        """Format the value of `trial` for each of `metric_names`."""
        return [format_number(value) for value in summary_text.get_ranking_metrics(self.run, trial).values()]

    def format_metrics(self, trial: Trial) -> str:
        """Format the ranking metrics of `trial`, with their names if there is more than one."""
        if len(self.metric_names) > 1:
            return summary_text.format_ranking_metrics(self.run, trial)
        return format_number(trial.value)

    def describe_rank(self, trial: Trial) -> str:
        """Label the completed `trial` if it is low-fidelity, infeasible, Pareto-optimal or the incumbent."""
        if not self._history.objectives.is_full_size(trial):
            return "low fidelity"
        if not trial.is_feasible:
            return "infeasible"
        if self._history.objectives.is_multi_objective:
            is_pareto_optimal = self._history.get_pareto_front_by_number().get(trial.number) is trial
            return "on the Pareto front" if is_pareto_optimal else ""
        return "best so far" if self._history.incumbent is trial else ""

    def describe_failures(self, last_failed_trial: Trial) -> str:
        return f"{self.count_by_status['failed']} failed; trial {last_failed_trial.name}: {last_failed_trial.error}"

    def describe_incumbent(self) -> str:
        """Describe the incumbent or the Pareto front, or the least infeasible trial if there is neither."""
        history = self._history
        objectives = history.objectives
        incumbent = history.incumbent
        if incumbent is None:
            if objectives.outcome_constraints and (trial := objectives.find_least_infeasible_trial(history.trials)):
                return f"none is feasible; trial {trial.number} is nearest ({self.format_metrics(trial)})"
            return "no result yet"
        if not objectives.is_multi_objective:
            return f"{summary_text.format_ranking_metrics(self.run, incumbent)} ({format_params(incumbent.params)})"
        pareto_front = history.get_pareto_front()
        compromise_trial = objectives.find_compromise_trial(pareto_front) or incumbent
        return (
            f"{len(pareto_front):,} on the Pareto front; "
            f"the most balanced is trial {compromise_trial.number} ({self.format_metrics(compromise_trial)})"
        )


def _count_planned_trials(manifest: Manifest) -> int | None:
    """Return how many trials the run will have, or None if that is not known in advance."""
    training = manifest.training
    if training.pop_size and training.max_steps and training.evo_steps:
        generation_count = (training.max_steps + training.evo_steps - 1) // training.evo_steps
        return training.pop_size * generation_count
    config_count = None if training.pop_size else manifest.space.count_configs()
    return min(filter(None, (training.max_trials, config_count)), default=None)


def _build_progress_budget(manifest: Manifest, planned_trial_count: int | None) -> Budget:
    """Return the manifest's budget, extended with the implicit limits of a finite space or a PBT run."""
    training = manifest.training
    budget = replace(manifest.budget, max_trials=planned_trial_count)
    if training.pop_size and training.max_steps and not planned_trial_count:
        # The intervals vary in length, so progress is measured in steps.
        total_steps = training.pop_size * training.max_steps
        return replace(budget, max_total_steps=min(total_steps, training.max_total_steps or total_steps))
    return budget
