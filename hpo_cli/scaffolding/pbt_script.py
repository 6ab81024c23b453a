"""`hpo init --pbt -- COMMAND`: turns a proven search draft into a PBT manifest, and proves that too.

A first interval must save a checkpoint, a second must resume from it, and each mutable parameter must take effect in
it. The worker verifies those intervals as it does a run's.
"""

import math
import os
import re
import textwrap
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from hpo_cli.backends.base import Backend
from hpo_cli.core.errors import HpoError
from hpo_cli.core.formatting import format_count
from hpo_cli.core.parameter import Params
from hpo_cli.core.trial import Trial, TrialState
from hpo_cli.engines.pbt.probes import MutationEffect, describe_reverted_mutation
from hpo_cli.manifest.resolve import DEFAULT_GENERATION_COUNT, DEFAULT_POPULATION_SIZE
from hpo_cli.running.dry_run.checkpoint_checks import get_resume_options, probe_parameters
from hpo_cli.running.dry_run.probe import ProbeFailedError, ProbeRunner
from hpo_cli.running.jobs import build_spec, open_single_worker
from hpo_cli.running.temporary_workspace import TemporaryWorkspace, open_temporary_workspace
from hpo_cli.scaffolding import resume_options
from hpo_cli.scaffolding.default_ranges import LEARNING_RATE_RANK, suggest_range
from hpo_cli.scaffolding.draft import format_assignment
from hpo_cli.scaffolding.option_discovery import parse_records
from hpo_cli.scaffolding.options import Channel, ScriptOption
from hpo_cli.scaffolding.pbt_length import (
    TrainingLength,
    depends_on_batch_size,
    estimate_full_steps,
    find_length_option,
    find_report_period,
)
from hpo_cli.scaffolding.script import InitRequest, ProvenDraft, draft_search
from hpo_cli.worker.checkpoint_files import read_mtimes
from hpo_cli.worker.interval_record import IntervalRecord
from hpo_cli.worker.job import Job
from hpo_cli.worker.processes import is_log_file

_MAX_REPORTS_PER_SAVE = 12
_MAX_RESUME_ATTEMPTS = 8
_PROBE_TIMEOUT_MULTIPLIER = 10
_UNROUNDING_FACTOR = 0.9876543
"""A value with many digits identifies its parameter in an optimizer or a checkpoint."""
_UNKNOWN_FINAL_STEP = 1_000_000
_PROBE_ENVIRONMENT = {"PYTHONDONTWRITEBYTECODE": "1", "WANDB_MODE": "offline"}
_FIXED_NAME_PATTERN = re.compile(r"warm_?up|width|mult|expansion|mlp_ratio|lora_alpha")
"""Floats that shape the weights or the script's own schedule."""
_BATCH_PATTERN = re.compile(r"batch|accum|\Abs\Z")
_RESUME_LINES = """\
parser.add_argument("--resume")  # Beside the other options.
parser.add_argument("--output-dir", default=".")

start_epoch = 0  # Before the training loop, which becomes `for epoch in range(start_epoch, ...)`.
if args.resume:
    state = torch.load(args.resume)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])  # And the scheduler's, if there is one.
    start_epoch = state["epoch"]

# At the end of each epoch, after its evaluation:
state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch + 1}
torch.save(state, f"{args.output_dir}/last.pt")"""
_WEIGHTS_ONLY_ERROR = "Weights only load failed"
_WEIGHTS_ONLY_ADVICE = (
    "The script cannot load its own checkpoint, since torch.load has refused Python objects from torch 2.6 on. Pass "
    "weights_only=False there, or, if you trust every file that the script loads, put "
    "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 before the command, after the `--`."
)
_LIGHTNING_SAVE_ADVICE = (
    "Lightning saves after every epoch if it has a ModelCheckpoint without `monitor`. With LightningCLI, add "
    "--trainer.callbacks+=ModelCheckpoint to the command."
)
_OTHER_FRAMEWORK_ADVICE = (
    "Use your framework's own calls in place of torch's, and set the hyperparameters from the options after loading."
)


def generate_pbt_manifest(request: InitRequest) -> tuple[str, list[str]]:
    """Return the text of a proven PBT manifest for `request`, and notes about it. Raise HpoError if there is none."""
    with open_temporary_workspace(os.getcwd(), request.notify) as workspace:
        proven = draft_search(request, workspace)
        with closing(_PbtProver(proven, workspace, request.timeout_seconds)) as prover:
            request.notify("Checking that it saves a checkpoint...")
            saved = prover.prove_save()
            request.notify("Checking that it resumes, and that each mutation takes effect...")
            prover.prove_resume(saved)
            prover.prove_mutations(saved)
    return proven.draft.render(), [*proven.notes, *prover.notes]


@dataclass
class _SavedInterval:
    job: Job
    trial: Trial
    record: IntervalRecord


class _PbtProver:
    """Changes the draft of `proven` step by step, and runs it in `workspace`."""

    def __init__(self, proven: ProvenDraft, workspace: TemporaryWorkspace, timeout_seconds: float) -> None:
        self.notes: list[str] = []
        self._draft = draft = proven.draft
        self._observation = proven.observation
        self._workspace = workspace
        self._timeout_seconds = _PROBE_TIMEOUT_MULTIPLIER * timeout_seconds
        self._uses_torch = bool(parse_records(proven.observation.trace, "optimizer"))
        self._length_option = find_length_option(draft.options)
        self._backend: Backend | None = None
        self._exit_stack = ExitStack()
        self._runner_count = 0

        # A seed that differed between intervals could change the validation split, or the order that a resume expects.
        draft.fixed_values = {option: text for option, text in draft.fixed_values.items() if text != "{seed}"}
        draft.extra_trial_keys.pop("baseline_seed", None)
        draft.fixed_values |= resume_options.choose_saving_values(draft.options)
        self._replace_placeholder("{trial_dir}", "{save_dir}")
        self._set_length(TrainingLength(_UNKNOWN_FINAL_STEP, 1))
        for option, declaration in draft.search_space.items():
            if not _can_mutate(option, declaration.get("values") or [declaration["min"]]):
                declaration["mutable"] = False
        if not any(declaration.get("mutable", True) for declaration in draft.search_space.values()):
            raise self._build_immutable_error(proven.notes)

    def close(self) -> None:
        self._exit_stack.close()
        self._backend = None

    def prove_save(self) -> _SavedInterval:
        """Find where the script saves and how an interval can end, and return a first interval."""
        draft = self._draft
        cwd = os.path.realpath(draft.invocation.cwd)
        fixed_paths = resume_options.find_fixed_paths(
            self._observation.written_paths, self._observation.read_paths, cwd
        )
        has_output_option = any("{save_dir}" in text for text in draft.fixed_values.values())
        failure = "It has no option for its output directory, and saved no checkpoint while it was tried."
        for paths in [*([[]] if has_output_option else []), *([fixed_paths] if fixed_paths else [])]:
            if paths:
                self._redirect_paths(paths)
            for attempt_save in (self._save_at_full_length, self._save_at_given_length):
                try:
                    if saved := attempt_save():
                        return saved
                except ProbeFailedError as error:
                    failure = f"A first interval failed {error}"
        raise self._build_resume_error(failure)

    def prove_resume(self, saved: _SavedInterval) -> None:
        """Set `trial.resume_args` to the first way in which an interval continues `saved`."""
        draft = self._draft
        assert saved.job.save_dir
        paths = [os.path.join(saved.job.save_dir, name) for name in saved.record.newest_files]
        paths = paths or [path for path in read_mtimes(saved.job.save_dir) if not is_log_file(path)]
        file_sizes = {os.path.relpath(path, saved.job.save_dir): os.lstat(path).st_size for path in paths}
        if file_sizes and all("best" in os.path.basename(path) for path in file_sizes):
            raise self._build_resume_error(f"It saves only its best model ({min(file_sizes)}), and not its latest.")
        failures = []
        fixed_values, objective = dict(draft.fixed_values), draft.objective
        for method in islice(resume_options.iter_resume_methods(draft.options, file_sizes), _MAX_RESUME_ATTEMPTS):
            self._apply_resume_method(method)
            failure = self._try_resume(saved)
            if failure and "{steps}" in failure and self._length_option in draft.fixed_values:
                draft.fixed_values[self._length_option] = "{steps}"
                failure = self._try_resume(saved)
                draft.fixed_values[self._length_option] = "{end_step}" if failure else "{steps}"
            if not failure:
                return
            if _WEIGHTS_ONLY_ERROR in failure:  # The path is right, and no other would load.
                raise HpoError(_WEIGHTS_ONLY_ADVICE)
            setting = (
                f"{method.option.name} {method.text}" if method.option else "the checkpoint in its output directory"
            )
            failures.append(f"With {setting}: {failure}")
            draft.fixed_values = dict(fixed_values)
            draft.objective = objective
        # A failure after the checkpoint was read says more than one of a guess that the script ignored.
        failure = min(failures, key=lambda text: not re.search("started again from its|did not resume", text))
        raise self._build_resume_error(failure)

    def prove_mutations(self, saved: _SavedInterval) -> None:
        """Make each parameter immutable whose mutation after `saved` fails. Raise HpoError for a learning rate."""
        search_space = self._draft.search_space
        options = [option for option, declaration in search_space.items() if declaration.get("mutable", True)]
        failures = self._probe_options(saved, options)
        for option, reason in failures.items():
            suggestion = suggest_range(option)
            if suggestion and suggestion.rank == LEARNING_RATE_RANK:
                raise HpoError(f"PBT cannot change {option.manifest_key}: {reason}")
            self.notes.append(f"{option.manifest_key} is not mutated: {reason.splitlines()[0].partition('; ')[0]}.")
        for option, declaration in search_space.items():
            declaration.pop("mutable", None)
            if option in failures or option not in options:
                declaration["mutable"] = False
        if len(failures) == len(options):
            raise self._build_immutable_error(self.notes)

    def _probe_options(self, saved: _SavedInterval, options: list[ScriptOption]) -> dict[ScriptOption, str]:
        """Return why each of `options` cannot be mutated."""
        for option, declaration in self._draft.search_space.items():
            declaration["mutable"] = option in options
        try:
            effects = probe_parameters(self._create_runner(), saved.job, saved.trial)
        except ProbeFailedError as error:  # The worker's verification failed, for any one of `options`.
            if len(options) == 1:
                return {options[0]: str(error).partition("after load: ")[2]}
            return dict(item for option in options for item in self._probe_options(saved, [option]).items())
        failures = {}
        for option in options:
            effect = effects.get(option.manifest_key, MutationEffect.UNKNOWN)
            if effect is MutationEffect.LOAD_FAILED:
                failures[option] = "with another value, the checkpoint does not load"
            elif reason := describe_reverted_mutation(option.manifest_key, effect):
                failures[option] = reason
        return failures

    def _save_at_full_length(self) -> _SavedInterval | None:
        """Return a first interval that hpo ends after a checkpoint, or None if the script saves only at its end."""
        if not self._uses_torch:
            return None
        if self._length_option:
            self._draft.fixed_values.pop(self._length_option, None)
        self._set_length(TrainingLength(_UNKNOWN_FINAL_STEP, 1))
        runner = self._create_runner()
        params = self._get_probe_params()
        job, trial = runner.run_probe(params, 1, rungs=(_MAX_REPORTS_PER_SAVE + 1,))
        period = 1
        if trial.phase == "manifest" and len(trial.curve) > 1:  # Its first save came after more reports.
            period = len(trial.curve)
            job, trial = runner.run_probe(params, period)
        if trial.state is TrialState.FAILED:
            raise ProbeFailedError(runner.describe_failure(job, trial))
        record = IntervalRecord.read(str(job.save_dir))
        if not (record and record.saves_periodically):
            return None

        step_count = estimate_full_steps(self._draft, record, period)
        if self._observation.exit_code == 0 and not self._draft.objective.step_metric:  # It is short enough to count.
            _, full_trial = runner.run_probe(params, _UNKNOWN_FINAL_STEP)
            step_count = full_trial.steps if full_trial.phase == "run" else step_count
        if step_count is None:
            raise HpoError("The script's length is not known. Give it an option such as --epochs or --max-steps.")
        if depends_on_batch_size(self._draft, record):
            for option in [
                option for option in self._draft.search_space if _BATCH_PATTERN.search(option.normalized_name)
            ]:
                del self._draft.search_space[option]
                self.notes.append(f"{option.manifest_key} is not searched: it would change the number of steps.")
        length = TrainingLength(step_count - step_count % period, period)
        self._set_length(length)
        saved = self._run_first_interval()
        self.notes.append(
            f"The script keeps its full length of {format_count(length.final_step, 'step')}, where a step is one "
            f"report of {self._draft.objective.name}. hpo ends each interval after a checkpoint."
        )
        return saved

    def _save_at_given_length(self) -> _SavedInterval | None:
        """Return a first interval whose length the script is told, or None if it has no option for that."""
        option = self._length_option
        if not option:
            return None
        self._draft.fixed_values[option] = "{end_step}"
        self._draft.objective = replace(self._draft.objective, step_metric=None)
        length = TrainingLength(int(option.default), find_report_period(option, self._draft, self._observation))
        self._set_length(length)
        saved = self._run_first_interval()
        self.notes.append(
            f"Each interval sets {option.manifest_key}, as the script is not seen to save while it trains. If its "
            "learning rate decays over that length, give the decay a length of its own."
        )
        return saved

    def _run_first_interval(self) -> _SavedInterval:
        final_step, period = self._length
        steps = period * (2 if final_step >= 3 * period else 1)  # A restart shows only against two reports.
        job, trial = self._create_runner().run_required_probe(self._get_probe_params(), steps, keep_files=True)
        record = IntervalRecord.read(str(job.save_dir))
        assert record
        if all(map(is_log_file, read_mtimes(str(job.save_dir)))):
            raise ProbeFailedError("to save anything but logs.")
        return _SavedInterval(job, trial, record)

    def _apply_resume_method(self, method: resume_options.ResumeMethod) -> None:
        draft = self._draft
        if method.is_in_place:
            self._replace_placeholder("{save_dir}", "{checkpoint_dir}")
        arguments = []
        if method.option and method.option.channel is Channel.ARGUMENT:
            arguments = format_assignment(method.option, method.text)
        elif method.option:
            draft.fixed_values[method.option] = method.text
            self.close()  # A worker's first trial decides whether it replaces constants.
        needs_quotes = any(re.search(r"[\s'\"\\]", argument) for argument in arguments)
        draft.extra_trial_keys["resume_args"] = arguments if needs_quotes else " ".join(arguments) or None

    def _try_resume(self, saved: _SavedInterval) -> str | None:
        """Return why an interval does not continue `saved`, or None if it does."""
        runner = self._create_runner()
        try:
            runner.run_required_probe(saved.job.params, self._length.period, **get_resume_options(saved.job))
        except ProbeFailedError as error:
            return str(error).partition("after load: ")[2]
        return None

    def _create_runner(self) -> ProbeRunner:
        """Return a runner for the draft as it is now. All runners share one worker, and so its imports."""
        loaded = self._draft.load()
        workspace = self._workspace
        if not self._backend:
            self._backend = self._exit_stack.enter_context(closing(open_single_worker(loaded.manifest)))
        spec = build_spec(loaded.manifest, loaded.base_directory, workspace.scratch_directory, workspace.directory)
        spec = replace(spec, env=spec.env | _PROBE_ENVIRONMENT, timeout=self._timeout_seconds)
        self._runner_count += 1
        directory = Path(workspace.scratch_directory, f"pbt-{self._runner_count}")
        return ProbeRunner(loaded.manifest, spec, self._backend, directory)

    def _get_probe_params(self) -> Params:
        params = {}
        for option, declaration in self._draft.search_space.items():
            value = declaration["default"]
            is_continuous = "min" in declaration and declaration.get("type") != "int"
            if is_continuous and value * _UNROUNDING_FACTOR >= declaration["min"]:
                value *= _UNROUNDING_FACTOR
            params[option.manifest_key] = value
        return self._draft.load().manifest.normalize_partial_config(params)

    def _set_length(self, length: TrainingLength) -> None:
        if length.final_step < 2 * length.period:
            raise HpoError(
                "The script evaluates and saves too seldom for a selection. Give a command that trains for longer, "
                "or that evaluates and saves more often."
            )
        self._length = length
        interval_steps = length.period * math.ceil(length.final_step / length.period / DEFAULT_GENERATION_COUNT)
        section = f"pop_size: {DEFAULT_POPULATION_SIZE}, max_steps: {length.final_step}, evo_steps: {interval_steps}"
        self._draft.closing_lines = [f"training: {{{section}}}"]

    def _redirect_paths(self, paths: list[str]) -> None:
        """Declare `paths` as `trial.checkpoint_paths`, and follow a metric file that lies under one of them."""
        self.close()  # A worker's first trial decides whether it redirects paths.
        draft = self._draft
        draft.extra_trial_keys["checkpoint_paths"] = paths
        metric_source = draft.objective.metric_source or ""
        for path in paths:
            if metric_source.startswith(f"{path}/"):
                moved_source = f"{{save_dir}}/{os.path.basename(path)}{metric_source.removeprefix(path)}"
                draft.objective = replace(draft.objective, metric_source=moved_source)

    def _replace_placeholder(self, old: str, new: str) -> None:
        draft = self._draft
        draft.fixed_values = {option: text.replace(old, new) for option, text in draft.fixed_values.items()}
        if metric_source := draft.objective.metric_source:
            draft.objective = replace(draft.objective, metric_source=metric_source.replace(old, new))

    def _build_immutable_error(self, notes: list[str]) -> HpoError:
        names = ", ".join(option.manifest_key for option in self._draft.search_space)
        advice = (
            f"No parameter can change during training; `hpo init` found only these: {names}. Name a float "
            "option, such as the learning rate, with --search; or use a search, without --pbt."
        )
        return HpoError("\n".join([*notes, advice]))

    def _build_resume_error(self, reason: str) -> HpoError:
        advice = "" if self._uses_torch else f"\n\n{_OTHER_FRAMEWORK_ADVICE}"
        if any(option.normalized_name == "ckpt_path" for option in self._draft.options) and "best model" in reason:
            return HpoError(f"{reason}\n\n{_LIGHTNING_SAVE_ADVICE}")
        return HpoError(
            f"PBT needs a script that saves its state and resumes from it. {reason}\n\n"
            f"Add what is missing of these lines:\n\n{textwrap.indent(_RESUME_LINES, '    ')}{advice}"
        )


def _can_mutate(option: ScriptOption, values: list[object]) -> bool:
    """Integers and categories size the model or the batches, or select the optimizer, and a checkpoint needs those."""
    is_float = any(isinstance(value, float) for value in values)
    return is_float and not _FIXED_NAME_PATTERN.search(option.normalized_name)
