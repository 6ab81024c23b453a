"""`hpo init -- COMMAND`: generates a manifest for an existing script, and proves it.

The command is tried as it was typed, which shows its options, files and metrics. The draft's own trials then run
on a real worker, and whatever fails is removed from it.
"""

import os
import re
import textwrap
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hpo_cli.core.errors import HpoError
from hpo_cli.core.parameter import is_number
from hpo_cli.core.secret_detection import find_variable_secrets, is_credential
from hpo_cli.core.seeds import SEED_LIMIT
from hpo_cli.running.temporary_workspace import TemporaryWorkspace, open_temporary_workspace
from hpo_cli.scaffolding.budget import extrapolate_trial_seconds, plan_budget, suggest_fidelity
from hpo_cli.scaffolding.default_ranges import suggest_range
from hpo_cli.scaffolding.draft import ManifestDraft
from hpo_cli.scaffolding.draft_probes import DraftProber
from hpo_cli.scaffolding.invocation import Invocation, parse_invocation, unwrap_invocation
from hpo_cli.scaffolding.library_roles import assign_roles, is_passable_learning_rate
from hpo_cli.scaffolding.metric_names import Goal
from hpo_cli.scaffolding.objective_selection import (
    ObjectiveCandidate,
    Prompt,
    choose_objective,
    is_quality_metric,
)
from hpo_cli.scaffolding.option_discovery import discover_options, parse_records
from hpo_cli.scaffolding.options import Channel, ScriptOption, Syntax
from hpo_cli.scaffolding.output_paths import OutputFinder
from hpo_cli.scaffolding.probe_run import Observation, observe_command
from hpo_cli.scaffolding.proof import SpaceProver
from hpo_cli.scaffolding.requested_options import (
    describe_option,
    format_search_arguments,
    list_requestable_options,
    mark_requested_options,
)
from hpo_cli.worker.errors import read_log_tail
from hpo_cli.worker.metrics import metric_files

_NO_USUAL_PARAMETER = "No parameter with a usual name works."
_OUTPUT_DIRECTORIES = ("{trial_dir}", "{trial_dir}/output", None)
"""The second is for a script that needs a new or empty directory. With None, the outputs stay where they are."""


@dataclass(frozen=True)
class InitRequest:
    command: Sequence[str]
    timeout_seconds: float
    """How long to try the command for."""
    notify: Callable[[str], None]
    """Shows a progress message."""
    metric: str | None = None
    goal: Goal | None = None
    ask: Prompt | None = None
    """None if there is no terminal."""
    searched_names: Sequence[str] = ()
    """The options to search in addition to the usual ones."""


class ProvenDraft(NamedTuple):
    draft: ManifestDraft
    observation: Observation
    trial_seconds: float | None
    """A whole trial's duration, if it is known."""
    notes: list[str]


def generate_manifest(request: InitRequest) -> tuple[str, list[str]]:
    """Return the text of a proven manifest for `request`, and notes about it. Raise HpoError if there is none."""
    with open_temporary_workspace(os.getcwd(), request.notify) as workspace:
        draft, _, trial_seconds, notes = draft_search(request, workspace)
    budget = plan_budget(draft, trial_seconds)
    draft.closing_lines = budget.lines
    draft.suggested_fidelity = suggest_fidelity(draft)
    return draft.render(), [*notes, budget.description]


def draft_search(request: InitRequest, workspace: TemporaryWorkspace) -> ProvenDraft:
    """Try the command of `request` in `workspace`, and return a draft whose search space has been shown to run."""
    notes = []
    invocation = parse_invocation(request.command)
    request.notify(f"Trying it for up to {request.timeout_seconds:g} s, to see its options and metrics...")
    observation = _try_command(invocation, request, workspace)
    options = _list_options(invocation, observation)
    is_closed_wrapper = not (invocation.forwards_arguments or any(map(is_passable_learning_rate, options)))
    if is_closed_wrapper and (inner_invocation := _find_inner_invocation(invocation, observation)):
        notes.append(f"{_name_wrapper(invocation)} passes on no arguments, so trials run the command inside it.")
        invocation = inner_invocation
        options = _list_options(invocation, observation)

    objective = _choose_objective(observation, request)
    if objective.split == "test" and not request.metric:
        notes.append(f"{objective.name} is measured on test data, on which the winner's score will be optimistic.")
    draft = ManifestDraft(invocation, mark_requested_options(options, request.searched_names), objective)
    draft.alternative_metrics = [
        candidate.name
        for candidate in observation.candidates
        if is_quality_metric(candidate.metric)
        and candidate.name not in (objective.name, *(option.manifest_key for option in options))
        and (candidate.metric_source, candidate.patterns) == (objective.metric_source, {})
    ]

    request.notify("Checking the baseline, and that each parameter works...")
    with closing(DraftProber(workspace, observation, request.timeout_seconds)) as prober:
        layouts = _build_layouts(draft, observation, prober)
        prover = SpaceProver(draft, prober, layouts, effect_seconds=2 * request.timeout_seconds)
        baseline = prover.prove_search_space()
        other_options = list_requestable_options(draft.options, prover.reasons)
        if not baseline and other_options and request.ask:
            answers = list(map(describe_option, other_options))
            chosen = other_options[request.ask(f"{_NO_USUAL_PARAMETER} Which one is to be searched?", answers)]
            draft.options[draft.options.index(chosen)] = replace(chosen, is_requested=True)
            baseline = prover.prove_search_space()
    searched_names = {option.normalized_name for option in draft.search_space}
    rejections = [
        f"{option.manifest_key} is not searched: {reason}"
        for option, reason in prover.reasons.items()
        if option.normalized_name not in searched_names
    ]
    if not baseline:
        advice = format_search_arguments(other_options)
        problem = _NO_USUAL_PARAMETER if advice else _describe_missing_parameter(draft, observation)
        raise HpoError("\n".join([*dict.fromkeys(rejections), problem, *advice]))
    if prober.is_objective_constant():
        raise HpoError(
            f"No parameter changes {objective.name}, which is the same in every probe. "
            "Give a command that trains for longer, or another --metric."
        )
    notes += dict.fromkeys([*rejections, *prover.notes])

    report_seconds = prober.estimate_report_seconds()
    trial_seconds = prober.estimate_trial_seconds() or extrapolate_trial_seconds(draft, observation, report_seconds)
    return ProvenDraft(draft, observation, trial_seconds, notes)


def _try_command(invocation: Invocation, request: InitRequest, workspace: TemporaryWorkspace) -> Observation:
    """Observe `invocation`. Raise HpoError if it fails, or reports nothing."""
    observation = observe_command(invocation, workspace, request.timeout_seconds, request.metric)
    log_tail = textwrap.indent(read_log_tail(observation.log_path) or "", "  ")
    if observation.exit_code:
        raise HpoError(
            f"The script exited with code {observation.exit_code}; give a command that runs by itself:\n{log_tail}"
        )
    metrics = [candidate.metric for candidate in observation.candidates]
    has_reported = any(
        is_quality_metric(metric) or metric.name == request.metric or len(set(metric.values)) > 1 for metric in metrics
    )
    if observation.exit_code is None and not has_reported:
        raise HpoError(
            f"No metric was recognized in the script's first {request.timeout_seconds:g} s. If it evaluates later, "
            f"raise --patience. Otherwise print one, as in `val_loss=0.31`. Its last output was:\n{log_tail}"
        )
    if not observation.candidates:
        raise HpoError(f"The script reported no metric. Make it print one, as in `val_loss=0.31`:\n{log_tail}")
    return observation


def _choose_objective(observation: Observation, request: InitRequest) -> ObjectiveCandidate:
    try:
        return choose_objective(observation.candidates, request.metric, request.goal, request.ask)
    except HpoError as error:
        if observation.exit_code is not None:
            raise
        raise HpoError(
            f"{error}\nThe try was ended after {observation.seconds:.0f} s. If it evaluates later, raise --patience."
        ) from None


def _list_options(invocation: Invocation, observation: Observation) -> list[ScriptOption]:
    options = discover_options(invocation, observation.trace, observation.read_paths, observation.written_paths)
    wandb_options = _read_wandb_options(observation)
    if wandb_options and not any(option.channel is not Channel.GLOBALS and suggest_range(option) for option in options):
        observation.prefer_metric_source(metric_files.WANDB)  # Only that source passes parameters to `wandb.config`.
        options = wandb_options + options
    return assign_roles(options, observation.trace)


def _read_wandb_options(observation: Observation) -> list[ScriptOption]:
    """Return the entries of the script's `wandb.config`, if it logs metrics to W&B."""
    if not any(metric_files.is_wandb(metric.metric_source) for metric in observation.metrics):
        return []
    from hpo_cli.worker.metrics.formats import WandbParser

    pattern = metric_files.WANDB_FILE_PATTERN.removeprefix("{trial_dir}/")
    config = WandbParser(None).parse_config(next(Path(observation.directory).glob(pattern)).read_bytes())
    return [ScriptOption(name, value, metric_files.WANDB, Channel.WANDB) for name, value in config.items()]


def _name_wrapper(invocation: Invocation) -> str:
    return next(filter(os.path.isfile, invocation.command), invocation.command[0])


def _find_inner_invocation(invocation: Invocation, observation: Observation) -> Invocation | None:
    """Return the Python command that the wrapper of `invocation` ran, if it parses options and is the only one."""
    processes = {fields["pid"]: fields for _, fields in parse_records(observation.trace, "process")}
    outermost_processes = [fields for fields in processes.values() if fields["parent"] not in processes]
    parser_sources = {source for source, _ in parse_records(observation.trace, "options")}
    if len(outermost_processes) != 1 or parser_sources <= {"constants", "literals", "environment", "argv"}:
        return None
    if not outermost_processes[0]["command"]:  # Python records it from 3.10 on.
        return None
    inner_invocation = unwrap_invocation(invocation, outermost_processes[0], observation.environment)
    new_variables = inner_invocation.environment.items() - invocation.environment.items()
    has_secret = any(is_credential(*variable) and find_variable_secrets(*variable) for variable in new_variables)
    return None if has_secret else inner_invocation


def _build_layouts(
    draft: ManifestDraft, observation: Observation, prober: DraftProber
) -> list[Callable[[ManifestDraft], None]]:
    """Return the ways to pass the seed, the output paths and the config of `draft`, in order of preference."""
    finder = OutputFinder(draft.invocation.cwd, observation.read_paths, observation.written_paths)
    outputs = finder.find_outputs(draft.options)
    if any(option.source == "hydra" for option in draft.options):
        given_directories = [option for option in draft.options if option.name == "hydra.run.dir" and option.is_given]
        outputs += given_directories or [ScriptOption("hydra.run.dir", "")]
    seed = next(filter(_is_settable_seed, draft.options), None)
    has_own_seed = seed is not None and is_number(seed.default) and 0 <= seed.default < SEED_LIMIT
    prober.compares_reports = (not seed or has_own_seed) and not any(map(finder.has_read_earlier_output, outputs))

    def apply_layout(passes_seed: bool, directory: str | None, passes_config_path: bool, target: ManifestDraft) -> None:
        target.fixed_values = {seed: "{seed}"} if seed and passes_seed else {}
        target.extra_trial_keys = {"baseline_seed": int(seed.default)} if seed and passes_seed and has_own_seed else {}
        if directory:
            target.fixed_values |= {option: finder.build_trial_path(option, directory) for option in outputs}
        target.passes_config_path = passes_config_path
        target.objective = replace(target.objective, metric_source=target.objective.metric.metric_source)

    return [
        partial(apply_layout, passes_seed, directory, passes_config_path)
        for passes_seed in (True, False)
        for directory in _OUTPUT_DIRECTORIES
        for passes_config_path in (True, False)
    ]


def _is_settable_seed(option: ScriptOption) -> bool:
    """A seed in a config or in the code stays, as does `random_state`, since it often selects the validation split."""
    is_argument = option.channel is Channel.ARGUMENT and option.syntax is not Syntax.POSITIONAL
    is_top_level = not re.search(r"data|split|state", option.name)
    return option.is_seed and is_argument and is_top_level and not option.is_given and not option.takes_multiple_values


def _describe_missing_parameter(draft: ManifestDraft, observation: Observation) -> str:
    """Name the one thing that would give `draft` a parameter to search."""
    invocation = draft.invocation
    if not invocation.forwards_arguments:
        return f'No parameter can be passed. Add "$@" to the training command in {_name_wrapper(invocation)}.'
    if not parse_records(observation.trace, "process"):
        return (
            "No parameter was found. Give each one in the command, as in `--lr 0.01`. A Python script's own options "
            "are found only if PYTHONPATH reaches it, so a wrapper must extend that variable and not replace it."
        )
    return (
        "No parameter can be searched. Give the script a setting with a usual name that it trains with: "
        "an option such as --lr, a key in its config, or a constant such as `LEARNING_RATE = 0.01`."
    )
