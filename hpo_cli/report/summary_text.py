"""Describe a run's objectives, progress and results, in text that the terminal summary and the HTML page share."""

import math
from collections import Counter
from collections.abc import Iterator

from hpo_cli.core.formatting import format_command, format_count, format_duration, format_number, format_params
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.engines.finalists import Confirmation, is_infeasible_on_reruns
from hpo_cli.engines.reevaluation_policy import select_due_reruns
from hpo_cli.report.fidelity import describe_fidelity
from hpo_cli.report.result import Result
from hpo_cli.running.replay_overrides import may_have_own_seed
from hpo_cli.running.rerun_commands import RerunCommandBuilder
from hpo_cli.store.run_dir import Run


def get_objective_names(run: Run) -> list[str]:
    """Return each objective's metric name, or "value" for an objective without one."""
    return [objective.metric or "value" for objective in run.history.objectives.all]


def get_first_objective_name(run: Run) -> str:
    return get_objective_names(run)[0]


def get_ranking_metric_names(run: Run) -> list[str]:
    """Return the metrics that rank trials: the objectives, and then the others that outcome constraints use."""
    return list(dict.fromkeys([*get_objective_names(run), *run.history.objectives.secondary_metrics]))


def get_ranking_metrics(run: Run, trial: Trial) -> dict[str, float]:
    """Return the final or latest value of each ranking metric for `trial`, or NaN where it has none."""
    objective_values, reported_metrics = run.history.get_latest_results(trial)
    metrics = reported_metrics | dict(zip(get_objective_names(run), objective_values, strict=True))
    return {name: metrics.get(name, math.nan) for name in get_ranking_metric_names(run)}


def format_ranking_metrics(run: Run, trial: Trial, digits: int = 5) -> str:
    metrics = get_ranking_metrics(run, trial)
    return ", ".join(f"{name} {format_number(value, digits)}" for name, value in metrics.items())


def get_pareto_front(run: Run) -> list[Trial]:
    """Return the Pareto front, sorted by the first objective, or nothing for a single-objective run."""
    return run.history.get_pareto_front() if run.history.objectives.is_multi_objective else []


def get_running_trials(run: Run) -> list[Trial]:
    if run.status != "running":
        return []
    return [trial for trial in run.history.unfinished_trials.values() if trial.start_time is not None]


def has_standalone_command(run: Run) -> bool:
    """Return whether a trial of `run` can be rerun by a shell command that does not involve hpo."""
    return run.manifest.trial.kind == "command" and not run.manifest.is_pbt


def describe_objectives(run: Run) -> str:
    """Return a phrase such as "maximize accuracy and minimize size, with latency <= 5"."""
    objectives = run.history.objectives
    named_objectives = zip(objectives.all, get_objective_names(run), strict=True)
    goals = " and ".join(f"{objective.goal} {name}" for objective, name in named_objectives)
    constraints = " and ".join(sorted(constraint.text for constraint in objectives.outcome_constraints))
    return f"{goals}, with {constraints}" if constraints else goals


def list_budget_usage(run: Run) -> list[tuple[float, str]]:
    """Return the consumed fraction and a description of each budget that the manifest sets."""
    history = run.history
    training = run.manifest.training
    finished_trials = [trial for trial in history.trials if trial.is_finished]
    last_step = max((trial.end_step for trial in finished_trials), default=0)
    trial_count = sum(map(history.objectives.get_size, finished_trials))
    trial_template = "{:,.1f} of {:,} full-size trials" if history.objectives.fidelity else "{:,} of {:,} trials"
    budgets = [
        (trial_count, training.max_trials, trial_template),
        (last_step, training.max_steps if run.manifest.is_pbt else None, "step {:,} of {:,}"),
        (history.spent_steps, training.max_total_steps, "{:,} of {:,} steps in all"),
        (history.spent_cost, training.max_cost, "a cost of {:.4g} of {:g}"),
    ]
    usage = [(consumed / budget, template.format(consumed, budget)) for consumed, budget, template in budgets if budget]
    if training.max_time:
        description = f"{format_duration(history.time)} of {format_duration(training.max_time)}"
        usage.append((history.time / training.max_time, description))
    return usage


def format_trial_counts(run: Run) -> str:
    """Count the trials: in total, by status unless all completed, and by feasibility if that applies."""
    trials = run.history.trials
    counts = Counter[str](trial.status for trial in trials)
    labels = {
        "completed": "completed",
        "stopped": "stopped early",
        "failed": "failed",
        "unfinished": "under way" if run.status == "running" else "unfinished",
    }
    text = format_count(len(trials), "trial")
    if counts["completed"] < len(trials):
        breakdown = ", ".join(f"{counts[status]:,} {label}" for status, label in labels.items() if counts[status])
        text += f" ({breakdown})"
    if run.history.objectives.outcome_constraints:
        feasible_count = sum(trial.state is TrialState.COMPLETED and trial.is_feasible for trial in trials)
        text += f", {feasible_count:,} feasible"
    return text


def format_resource_usage(run: Run) -> str:
    """Describe the wall-clock time, the total time in trials, and the step count if trials have multiple steps."""
    history = run.history
    trial_seconds = history.retried_seconds + sum(trial.seconds for trial in history.trials_by_id)
    text = f"{format_duration(history.time)} elapsed, {format_duration(trial_seconds)} in trials"
    if history.spent_steps > len(history.trials):
        text += f", {format_count(history.spent_steps, 'step')}"
    return text


def get_winner_heading(run: Run, result: Result) -> str:
    if run.history.objectives.is_multi_objective:
        return "Most balanced" if result.status == "finished" else "Most balanced so far (provisional)"
    return "Winner" if result.status == "finished" else "Best so far (provisional)"


def explain_missing_winner(run: Run) -> str:
    """Explain why `run` has no selected trial: none has succeeded, or none is feasible."""
    objectives = run.history.objectives
    qualifier = " yet" if run.status == "running" else ""
    trial = objectives.find_least_infeasible_trial(run.history.trials) if objectives.outcome_constraints else None
    if not trial:
        return f"No {'full-size ' if objectives.fidelity else ''}trial has succeeded{qualifier}."
    constraints = " and ".join(constraint.text for constraint in objectives.outcome_constraints)
    return (
        f"No trial has satisfied the outcome constraints{qualifier} ({constraints}). "
        f"The least infeasible is trial {trial.number}, "
        f"with {format_ranking_metrics(run, trial)} ({format_params(trial.params)})."
    )


def build_winner_details(run: Run, result: Result) -> dict[str, str]:
    """Return, by label, the evidence for the selected trial, its gain, its command and its paths."""
    best = result.best
    assert best
    if run.manifest.trial.is_external:  # hpo has neither its command nor its files.
        gain = _describe_gain(run, result)
        return {"Gain": gain} if gain else {}
    details = {
        "Value": describe_value_source(run, run.history.trials[best.trial]),
        "Evidence": _describe_evidence(run, result),
        "Gain": _describe_gain(run, result),
        "Fidelity": describe_fidelity(run),
        "Command": RerunCommandBuilder(run).build_command(run.history.trials[best.trial]),
        "Directory": run.directory.to_display_path(best.dir),
        "Checkpoint": best.checkpoint and run.directory.to_display_path(best.checkpoint),
    }
    return {label: text for label, text in details.items() if text}


def describe_value_source(run: Run, trial: Trial) -> str | None:
    """Say how the value of `trial` was taken from its reports, or return None if it is simply the last."""
    objective = run.history.objectives.primary
    if trial.value_note:
        return f"on its last seed, {trial.value_note}" if trial.previous_repeat else trial.value_note
    if len(trial.curve) < 2:
        return None
    unit = f"mean of {objective.window} consecutive reports" if (objective.window or 1) > 1 else "report"
    if objective.aggregate == "mean":
        return "the mean of its folds, or without folds of its reports"
    if objective.aggregate == "best":
        return f"its best {unit}"
    if unit != "report":
        return f"its last {unit}"
    last_value = trial.curve[-1][1]
    if trial.previous_repeat:
        is_smoothed = not trial.is_valued_at_best and objective.compute_final_value(trial.curve) != last_value
    else:
        is_smoothed = trial.value != last_value and trial.value == objective.compute_final_value(trial.curve)
    return "the mean of its last reports, as single ones are mostly noise" if is_smoothed else None


def _describe_gain(run: Run, result: Result) -> str | None:
    """Compare the selected trial with the baseline.

    A gain is claimed only from reruns on fresh seeds, because selection biases the search's own values.
    """
    best = result.best
    baseline = result.baseline
    if best is None or baseline is None:
        return None
    if baseline.value is None or baseline.status == "unfinished":
        return f"the baseline is {baseline.status}"

    objectives = run.history.objectives
    baseline_trial = run.history.trials[baseline.trial]
    baseline_metrics = format_ranking_metrics(run, baseline_trial)
    if baseline_trial.status == "stopped":
        return f"not shown; the baseline was stopped at step {baseline_trial.steps:,}, with {baseline_metrics}"
    if not baseline_trial.is_feasible:
        return f"the baseline is infeasible, with {baseline_metrics}"
    if objectives.is_multi_objective:
        verb = "is" if baseline_trial in run.history.get_pareto_front() else "is not"
        return f"the baseline {verb} on the Pareto front, with {baseline_metrics}"
    if best.trial == baseline.trial:
        subject = "no feasible trial" if objectives.outcome_constraints else "nothing"
        return f"{subject} beat the baseline"

    confirmation = next((finalist for finalist in result.finalists if finalist.trial == baseline.trial), None)
    if not (confirmation and confirmation.mean is not None and best.confirm and best.confirm.mean is not None):
        basis = "in the search" if run.manifest.trial.repeats > 1 else "on its one seed"
        return f"not shown yet; the baseline scored {format_number(baseline.value)} {basis}"
    baseline_mean = format_number(confirmation.mean)
    if _is_finalist_infeasible(run, confirmation):
        return f"the baseline has {baseline_mean} on fresh seeds, but is infeasible on most of them"
    if confirmation.ties:
        return f"none shown; on fresh seeds the baseline has {baseline_mean}, which may differ by luck alone"
    gain = abs(confirmation.mean - best.confirm.mean)
    relative_gain = f" ({abs(gain / confirmation.mean):.1%})" if confirmation.mean else ""
    return f"{format_number(gain, 3)}{relative_gain} better than the baseline's {baseline_mean} on fresh seeds"


def _describe_evidence(run: Run, result: Result) -> str | None:
    """State how many seeds the selected trial's value is based on, unless it was confirmed on fresh seeds."""
    if result.best is None or result.finalists:
        return None
    trial = run.history.trials[result.best.trial]
    run_path = run.directory.display_path
    confirm_command = format_command("run", run_path, "--set", "confirm.top=3")
    if run.history.objectives.is_multi_objective:
        seeds = f"means of {trial.repeat + 1} seeds" if trial.previous_repeat else "one seed each"
        return f"{seeds}, so luck may have put some trials on the Pareto front"
    if trial.previous_repeat:
        return f"the mean of {trial.repeat + 1} seeds. For fresh ones: {confirm_command}"
    if run.manifest.is_pbt:
        hint = f"one seed. To try another: {format_command('replay', run_path, '--seed', '1')}"
        if may_have_own_seed(run.manifest):
            hint += " (if the script has a seed option of its own, change that one instead, as in --set seed=1)"
        return hint
    return f"one seed. To confirm it: {confirm_command}"


def describe_interrupted_best_trial(run: Run, result: Result) -> str | None:
    """Describe an interrupted trial that was already better than the selected one, and how to finish it."""
    history = run.history
    objectives = history.objectives
    interrupted_trials = [trial for trial in history.get_pending_trials() if trial.curve]
    if not interrupted_trials or result.status == "running" or run.has_reached_target:
        return None
    if len(get_ranking_metric_names(run)) > 1:
        return None
    values = {trial: objectives.primary.compute_final_value(trial.curve) for trial in interrupted_trials}
    trial = min(interrupted_trials, key=lambda trial: objectives.to_loss(values[trial]))
    selected_value = result.best.value if result.best else math.nan
    if objectives.to_loss(values[trial]) >= objectives.to_loss(selected_value):
        return None

    # Extrapolate the trial's duration to the longest trial's step count, with a 50% margin.
    max_steps = max(other.steps for other in history.trials)
    elapsed_seconds = history.time - (trial.start_time or 0)
    required_time = math.ceil(history.time + 1.5 * elapsed_seconds * max(2, max_steps / max(1, trial.steps)) + 1)
    arguments = [run.directory.display_path]
    max_time = run.manifest.training.max_time
    if max_time and required_time > max_time:
        arguments += ["--set", f"training.max_time={required_time}"]
    return (
        f"Trial {trial.name} was ahead when it was interrupted, "
        f"with {get_first_objective_name(run)} {format_number(values[trial])} at step {trial.steps:,} "
        f"({format_params(trial.params)}). To finish it: {format_command('run', *arguments)}"
    )


def format_confirmation(run: Run, finalist: Confirmation, seed_count: int) -> str:
    """Format the mean and confidence interval of `finalist`, noting if it ran on fewer than `seed_count` seeds."""
    text = format_number(finalist.mean)
    if finalist.low is not None:
        text += f" (95%: {format_number(finalist.low)} to {format_number(finalist.high)})"
    if len(finalist.values) < seed_count:
        text += f", dropped after {len(finalist.values)}"
    if failure_count := finalist.values.count(None):
        text += f", {format_count(failure_count, 'rerun')} failed"
    if _is_finalist_infeasible(run, finalist):
        text += ", most reruns are infeasible"
    return text


def classify_runner_up(run: Run, finalist: Confirmation) -> str:
    """Return the outcome of a `finalist` that was not selected: "infeasible", "tie" or "behind"."""
    if _is_finalist_infeasible(run, finalist):
        return "infeasible"
    return "tie" if finalist.ties else "behind"


def compare_finalists(run: Run, result: Result) -> str | None:
    """State whether the reruns show the selected trial to be significantly better than the other finalists."""
    if len(result.finalists) < 2 or result.finalists[0].mean is None or _are_reruns_identical(result):
        return None
    selected, *runners_up = result.finalists
    feasible_runners_up = [finalist for finalist in runners_up if not _is_finalist_infeasible(run, finalist)]
    if not feasible_runners_up:
        return None if _is_finalist_infeasible(run, selected) else "Only the winner was feasible on fresh seeds."
    if len(selected.values) == 1:
        return "One repeat cannot tell luck from a real lead; raise confirm.repeats."
    failure_count = selected.values.count(None)
    flaky_runners_up = [finalist for finalist in feasible_runners_up if finalist.values.count(None) > failure_count]
    if flaky_runners_up and all(finalist.ties for finalist in flaky_runners_up):
        numbers = ", ".join(str(finalist.trial) for finalist in flaky_runners_up)
        return f"The winner failed less often than trial {numbers}, and otherwise ties: the reruns show no lead."
    if tied_numbers := [str(finalist.trial) for finalist in feasible_runners_up if finalist.ties]:
        return f"The winner ties with trial {' and trial '.join(tied_numbers)}: the reruns cannot tell them apart."
    qualifier = " that were feasible" if len(feasible_runners_up) < len(runners_up) else ""
    return f"The winner is clearly ahead of the other finalists{qualifier}."


def collect_warnings(run: Run, result: Result) -> list[str]:
    """Return the caveats about the selected trial, followed by the warnings that were logged during `run`."""
    return [*_iter_selection_caveats(run, result), *run.history.warnings]


def _iter_selection_caveats(run: Run, result: Result) -> Iterator[str]:
    history = run.history
    completed_trials = [trial for trial in history.trials if trial.state is TrialState.COMPLETED]
    last_generation = max((trial.generation or 0 for trial in completed_trials), default=0)
    # In a search, which has no generations, these are all the completed trials.
    final_trials = [trial for trial in completed_trials if (trial.generation or 0) == last_generation]

    # A PBT population may converge, so only identical values within every generation indicate a fault.
    distinct_results = {(trial.generation, *trial.values) for trial in completed_trials}
    has_distinct_configs = any(trial.params != final_trials[0].params for trial in final_trials[1:])
    if has_distinct_configs and len(distinct_results) == last_generation + 1:
        yield (
            f"All trials scored exactly the same ({format_number(final_trials[0].value)}), "
            "so the winner means nothing. Check that the parameters reach the trial."
        )
    if _are_reruns_identical(result):
        yield (
            "All repeats of each finalist scored exactly the same, so they confirm nothing. "
            "If the trial is random, it is not taking its seed from HPO_SEED or {seed}."
        )
    if result.finalists and _is_finalist_infeasible(run, result.finalists[0]):
        yield "Every finalist was infeasible on most fresh seeds, so the winner was feasible only by chance."

    if incumbent := history.incumbent:
        final_step = max((trial.end_step for trial in final_trials), default=0)
        if incumbent.end_step < final_step and not any(trial.is_feasible for trial in final_trials):
            yield f"No member was feasible after step {incumbent.end_step:,}, though they went on to {final_step:,}."
        selected_trial = history.trials[result.best.trial] if result.best else None
        if selected_trial and selected_trial.end_step < incumbent.end_step:
            yield (
                f"The winner is a checkpoint from step {selected_trial.end_step:,}. The population went on to step "
                f"{incumbent.end_step:,}, where its best was {format_number(incumbent.value)}."
            )
    if outdated_count := sum(trial.is_outdated for trial in history.trials):
        yield f"{format_count(outdated_count, 'trial')} ran on code or data that has changed since, and could not win."
        if run.manifest.budget.max_time and run.status == "finished" and select_due_reruns(run.manifest, history):
            yield "Some of the best had no time to run again; continue with a higher training.max_time to rerun them."

    if result.best:
        restore_trial = history.get_auxiliary_trial("restore", result.best.trial)
        if restore_trial and restore_trial.state is TrialState.COMPLETED and restore_trial.value != result.best.value:
            restored_value = format_number(restore_trial.value)
            yield f"The winner's checkpoint had to be trained again, and then scored {restored_value}."
        test_trial = history.get_auxiliary_trial("test", result.best.trial)
        if test_trial and test_trial.error:
            yield f"The winner's test() failed: {test_trial.error}"


def _is_finalist_infeasible(run: Run, finalist: Confirmation) -> bool:
    return is_infeasible_on_reruns(run.history, run.history.trials[finalist.trial], len(finalist.values))


def _are_reruns_identical(result: Result) -> bool:
    """Return whether each finalist with multiple reruns had the same value on every seed."""
    rerun_values = [finalist.values for finalist in result.finalists if len(finalist.values) > 1]
    return bool(rerun_values) and all(len(set(values)) == 1 and None not in values for values in rerun_values)
