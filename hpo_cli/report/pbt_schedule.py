"""Extract a PBT trial's hyperparameter schedule, and compare it with the run's best fixed configuration."""

from itertools import groupby, pairwise
from typing import Any

from hpo_cli.core.formatting import format_command, format_number, format_short_value, format_yaml_value
from hpo_cli.core.history import History
from hpo_cli.core.trial import ParameterEvidence, Trial
from hpo_cli.engines.finalists import estimate_population_noise, select_best_trial
from hpo_cli.engines.pbt.probes import has_evidence, has_repeated_probe
from hpo_cli.manifest.built_in import load_builtin_plugin
from hpo_cli.report.abbreviation import abbreviate_names
from hpo_cli.store.run_dir import Run

# In standard deviations of one score: two standard deviations of the difference between two scores.
_SIGNIFICANT_MARGIN_STDS = 2.8


def list_schedule_changes(run: Run, trial: Trial) -> list[dict[str, Any]]:
    """Return each successive configuration (`params`) in the lineage of `trial`, with its first `step`."""
    segments = groupby(run.history.get_lineage(trial), key=lambda ancestor: ancestor.params)
    return [{"step": next(ancestors).start_step, "params": params} for params, ancestors in segments]


def build_schedule_table(run: Run, trial: Trial) -> list[list[str]]:
    """Return a header row, followed by a row for each change in the schedule of `trial`."""
    names = list(run.manifest.search_space)
    table = [["from step", *abbreviate_names(names, 30)]]
    for change in list_schedule_changes(run, trial):
        values = [format_short_value(change["params"].get(name, "-")) for name in names]
        table.append([f"{change['step']:,}", *values])
    return table


def format_schedule_yaml(changes: list[dict[str, Any]]) -> str:
    """Format the `changes` from `list_schedule_changes` as a YAML list, at full precision."""
    return "\n".join(f"- {format_yaml_value(change)}" for change in changes)


def describe_unverified_changes(run: Run, trial: Trial) -> str | None:
    """Name the parameters that change in the schedule of `trial` with no evidence that they were used."""
    if load_builtin_plugin(run.manifest.trial) or has_repeated_probe(run.history.auxiliary_trials.values()):
        return None
    names = {
        name: None
        for parent, child in pairwise(run.history.get_lineage(trial))
        for name, value in child.params.items()
        if value != parent.params.get(name) and not has_evidence(child, name, ParameterEvidence.APPLIED)
    }
    if not names:
        return None
    if run.manifest.trial.kind == "trainer":
        return (
            f"Not verified: that the trainer used the changes of {', '.join(names)}, since it was not seen to repeat "
            "from its seed. `train` must apply its parameters, as a loaded optimizer has its old values."
        )
    return (
        f"Not verified: that the script used the changes of {', '.join(names)}. No optimizer was seen to hold them, "
        "and the script was not seen to repeat from its seed."
    )


def compare_with_fixed_configs(run: Run) -> str | None:
    """State whether the selected trial's schedule outperformed the best configuration that never changed.

    Return None if `run` does not use PBT, or has no selected trial or no fixed configuration.
    """
    if not run.manifest.is_pbt:
        return None
    selected_trial = select_best_trial(run.manifest, run.history)
    if not selected_trial:
        return None
    if len(list_schedule_changes(run, selected_trial)) == 1:
        return "The winner never changed its parameters, so no schedule beat the best fixed configuration."
    fixed_trials = _find_fixed_config_trials(run.history)
    if not fixed_trials:
        return None

    best_fixed_trial = min(fixed_trials, key=lambda trial: trial.loss)
    last_fixed_step = max(trial.end_step for trial in fixed_trials)
    final_step = selected_trial.end_step
    has_equal_budget = last_fixed_step >= final_step
    margin = best_fixed_trial.loss - selected_trial.loss
    if margin > _SIGNIFICANT_MARGIN_STDS * estimate_population_noise(run.history):
        outcome = "beat" if has_equal_budget else "scored better than"
    elif margin > 0:
        outcome = "did not clearly beat"
    else:
        outcome = "did not beat"
    text = (
        f"The schedule {outcome} the best fixed configuration that the run saw: "
        f"{format_number(selected_trial.value)} against {format_number(best_fixed_trial.value)} "
        f"(trial {best_fixed_trial.number}, at step {best_fixed_trial.end_step:,})."
    )
    if not has_equal_budget:
        options = ["--trial", str(best_fixed_trial.number), "--set", f"training.max_steps={final_step}"]
        text += (
            f" No configuration stayed fixed beyond step {last_fixed_step:,} of {final_step:,}. "
            f"For a fair test: {format_command('replay', run.directory.display_path, *options)}"
        )
    return text


def _find_fixed_config_trials(history: History) -> list[Trial]:
    """Return the eligible trials whose entire lineage was trained with one configuration."""
    fixed_trials: dict[int, Trial] = {}
    for trial in history.trials:
        parent = history.get_parent(trial)
        if parent is None or (parent.number in fixed_trials and parent.params == trial.params):
            fixed_trials[trial.number] = trial
    return list(filter(history.objectives.is_eligible, fixed_trials.values()))
