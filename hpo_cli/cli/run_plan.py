"""Formats the run plan that `hpo validate` prints: a table of the resolved manifest."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from hpo_cli.backends.registry import BACKENDS
from hpo_cli.core.errors import UsageError
from hpo_cli.core.formatting import (
    format_count,
    format_duration,
    format_params,
    format_short_value,
    format_table,
    truncate_text,
)
from hpo_cli.core.parameter import Parameter, Params
from hpo_cli.core.seeds import RandomStream, create_rng, derive_trial_seed
from hpo_cli.engines.factory import get_first_trial_steps, resolve_engine_name
from hpo_cli.engines.pbt.intervals import get_final_step, plan_interval_lengths
from hpo_cli.engines.pbt.mutation import sample_initial_population
from hpo_cli.manifest.built_in import load_builtin_plugin
from hpo_cli.manifest.resolve import MUTATION_METHOD_KEYS
from hpo_cli.manifest.schema import ConfirmConfig, Manifest, ObjectiveConfig, Section
from hpo_cli.running.jobs import build_spec, plan_workers
from hpo_cli.worker import template
from hpo_cli.worker.job import Job

_EXAMPLE_CONFIG_COUNT = 3
_MAX_PRINTED_CONFIG_COUNT = 10**18
_EXAMPLE_TRIAL_DIRECTORY = "RUN/trials/0"


def format_run_plan(manifest: Manifest, warm_start_lines: Sequence[str] = ()) -> list[str]:
    """Return the lines of the plan for the resolved `manifest`. A label with no lines is omitted."""
    space = manifest.space
    rng = create_rng(manifest.seed, RandomStream.DESIGN)
    example_configs = sample_initial_population(manifest, _EXAMPLE_CONFIG_COUNT, rng)
    example_lines = [format_params(params, 100) for params in example_configs]
    baseline_count = 1 if manifest.has_baseline else 0
    config_count = space.count_configs()
    lines_by_label = {
        "engine": [_describe_engine(manifest)],
        "trial": [describe_trial(manifest)],
        "objective": [_describe_objective(section) for section in manifest.objective_sections.values()],
        "budget": [_describe_budget(manifest)],
        "workers": [_describe_workers(manifest)],
        "selection": [_describe_section(manifest.selection_strategy)] if manifest.is_pbt else [],
        "stopping": [_describe_section(manifest.early_stopping)] if manifest.early_stopping else [],
        "confirm": [_describe_confirmation(manifest.confirm)] if manifest.confirm else [],
        "space": _format_parameter_table(manifest),
        "warm start": list(warm_start_lines),
        "derived": [f"{derived.name} = {truncate_text(derived.expression.text, 100)}" for derived in space.derived],
        "constraints": [truncate_text(constraint.text, 100) for constraint in space.constraints],
        "outcome constraints": _describe_outcome_constraints(manifest),
        "points": [f"{config_count:,}"] if config_count and config_count < _MAX_PRINTED_CONFIG_COUNT else [],
        "baseline": example_lines[:baseline_count],
        "draws": example_lines[baseline_count:],
        "command": _format_example_command(manifest, example_configs[0]),
    }
    rows = []
    for label, lines in lines_by_label.items():
        rows += [[label if index == 0 else "", line] for index, line in enumerate(lines)]
    return format_table(rows)


def describe_trial(manifest: Manifest) -> str:
    """Describe what a trial runs, and its constants, in one line."""
    trial = manifest.trial
    if plugin := load_builtin_plugin(trial):
        return plugin.TITLE + _format_options(trial.args)
    command_line = trial.command if isinstance(trial.command, str) else shlex.join(trial.command or ())
    target = trial.function or trial.trainer or " ".join(command_line.strip().splitlines())
    return f"{trial.kind} {target}{_format_options(trial.args)}"


def _format_options(options: Params) -> str:
    """Format `options` as a parenthesized suffix, which is empty if there are none."""
    return f" ({format_params(options, 200)})" if options else ""


def _describe_engine(manifest: Manifest) -> str:
    description = resolve_engine_name(manifest)
    if manifest.engine.name == "auto":
        description += " (chosen by auto)"
    return description + _format_options(manifest.engine.model_dump(exclude={"name"}, exclude_none=True))


def _describe_objective(objective: ObjectiveConfig) -> str:
    options = objective.model_dump(exclude={"metric", "goal"}, exclude_defaults=True)
    return f"{objective.goal} {objective.metric or 'the reported value'}{_format_options(options)}"


def _describe_section(section: Section) -> str:
    """Describe a `section` whose first field names a method, and whose other fields are its options."""
    options = section.model_dump(exclude_unset=True)
    method = options.pop(next(iter(options)))
    return f"{method}{_format_options(options)}"


def _describe_confirmation(confirm: ConfirmConfig) -> str:
    return f"the top {confirm.top} on {format_count(confirm.repeats, 'fresh seed')}"


def _describe_outcome_constraints(manifest: Manifest) -> list[str]:
    lines = []
    for constraint in manifest.objectives.outcome_constraints:
        metric_names = truncate_text(" and ".join(constraint.metrics), 60)
        lines.append(f"{truncate_text(constraint.text, 100)} (the trial must report {metric_names})")
    return lines


def _describe_budget(manifest: Manifest) -> str:
    training = manifest.training
    parts = []
    if training.pop_size:
        parts.append(format_count(training.pop_size, "member"))
        if training.max_steps:
            parts.append(f"{format_count(training.max_steps, 'step')} each")
        parts.append(_describe_selection_schedule(manifest))
    else:
        if training.max_trials:
            parts.append(format_count(training.max_trials, "full-size trial" if manifest.full_size_params else "trial"))
        if training.max_steps:
            parts.append(f"up to {format_count(training.max_steps, 'step')} each")
    if training.max_total_steps:
        parts.append(f"{format_count(training.max_total_steps, 'step')} in all")
    if manifest.trial.repeats > 1:
        parts.append(f"{manifest.trial.repeats} seeds each")
    if training.max_cost:
        parts.append(f"{training.max_cost:g} of {training.cost_metric}")
    if training.patience:
        parts.append(f"until {format_count(training.patience, 'trial')} bring no gain")
    if training.max_time:
        parts.append(format_duration(training.max_time))
    return ", ".join(parts) or "every point"


def _describe_selection_schedule(manifest: Manifest) -> str:
    """Describe the number and the spacing of PBT's selections."""
    evo_steps = manifest.training.evo_steps
    final_step = get_final_step(manifest)
    if evo_steps:
        total = f" ({(final_step - 1) // evo_steps:,} in all)" if final_step else ""
        return f"a selection every {format_count(evo_steps, 'step')}{total}"
    if not final_step:
        return "selections timed by the clock"
    lengths = plan_interval_lengths(manifest)
    return f"about {format_count(len(lengths) - 1, 'selection')}, {min(lengths):,} to {max(lengths):,} steps apart"


def _describe_workers(manifest: Manifest) -> str:
    if BACKENDS[manifest.resources.backend].is_remote:
        return f"{manifest.resources.workers}, on a cluster"
    try:
        slots = plan_workers(manifest)
    except UsageError as error:  # Not a validation error: the manifest may be meant for another machine.
        return f"cannot run on this machine: {error}"
    threads = format_count(slots.thread_count, "thread")
    return f"{slots.worker_count} here, with {threads} each. {slots.warning or ''}".rstrip(". ")


def _format_parameter_table(manifest: Manifest) -> list[str]:
    rows = [
        [truncate_text(parameter.name, 40), _describe_domain(parameter), _describe_mutation(manifest, parameter)]
        for parameter in manifest.space.parameters
    ]
    return format_table(rows, indent="")


def _describe_domain(parameter: Parameter) -> str:
    """Describe the values or the range of `parameter`, and its conditions."""
    if parameter.values:
        parts = [truncate_text(", ".join(map(format_short_value, parameter.values[:30])), 60)]
    else:
        parts = [f"{parameter.kind} {parameter.low} to {parameter.high}"]
        if parameter.log:
            parts.append("log")
        elif parameter.reverse:
            parts.append("reverse log")
        if parameter.step:
            parts.append(f"step {parameter.step}")
    conditions = [
        f"{parent} is {' or '.join(map(format_short_value, values))}" for parent, values in parameter.when.items()
    ]
    if conditions:
        parts.append(f"when {' and '.join(conditions)}")
    return ", ".join(parts)


def _describe_mutation(manifest: Manifest, parameter: Parameter) -> str:
    """Describe how PBT mutates `parameter`. Return an empty string for a search."""
    if not manifest.is_pbt:
        return ""
    if not manifest.search_space[parameter.name].mutable:
        return "never mutated"
    mutation = manifest.get_mutation_config(parameter.name)
    if parameter.kind == "category" and mutation.method != "bandit":
        if probability := mutation.probability * mutation.resample_probability:
            return f"redrawn with probability {probability:g}"
        return "not mutated without a resample_probability"
    options = mutation.model_dump(include=set(MUTATION_METHOD_KEYS[mutation.method]))
    options |= mutation.model_dump(include={"probability", "resample_probability"}, exclude_defaults=True)
    return f"mutated by {mutation.method}{_format_options(options)}"


def _format_example_command(manifest: Manifest, params: Params) -> list[str]:
    """Return the command line that the first trial would run with `params`, or nothing for a Python trial."""
    if manifest.trial.kind != "command":
        return []
    spec = build_spec(manifest, Path())
    steps = get_first_trial_steps(manifest)
    seed = derive_trial_seed(manifest.seed, 0)
    job = Job(0, spec, params, seed, _EXAMPLE_TRIAL_DIRECTORY, steps, save_dir=f"{_EXAMPLE_TRIAL_DIRECTORY}/checkpoint")
    lines = [shlex.join(template.build_command_line(job))]
    placeholders = {name for argument in spec.target for name in template.find_placeholders(argument)}
    parameter_placeholders = [
        *manifest.search_space,
        *template.ALL_PARAMS_PLACEHOLDERS,
        *template.SERIALIZED_PARAMS_PLACEHOLDERS,
    ]
    if placeholders.isdisjoint(parameter_placeholders) and not (spec.env or spec.metrics_from):
        lines.append("It names no parameter, so it must read them from the JSON file at $HPO_PARAMS_FILE.")
    return lines
