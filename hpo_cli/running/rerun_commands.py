"""Builds the shell command with which a user can retrain a trial."""

import os
import re
import shlex
from dataclasses import replace
from pathlib import Path

from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.core.formatting import format_command
from hpo_cli.core.secrets import mask_secrets
from hpo_cli.core.trial import Trial
from hpo_cli.running.jobs import build_spec
from hpo_cli.running.sources import find_base
from hpo_cli.store.run_dir import Run
from hpo_cli.worker import template
from hpo_cli.worker.job import Job
from hpo_cli.worker.metrics.metric_files import is_wandb

_HPO_VARIABLE_PATTERN = re.compile(rb"HPO_(?:SEED|TRIAL_DIR|TRIAL|REPEAT|PARAMS_FILE)")
_MAX_SCANNED_BYTES = 1 << 20


class RerunCommandBuilder:
    """Builds commands for the trials of `run`, to be run in the manifest's directory. Secrets are masked."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._spec = build_spec(run.manifest, Path())
        is_command = run.manifest.trial.kind == "command"
        self._referenced_variables = _find_referenced_variables(run) if is_command else set()
        self._is_standalone = is_command and not self._spec.resumable and self._can_pass_params()

    def _can_pass_params(self) -> bool:
        """Return whether a shell command can pass the parameters without pointing at the trial's directory."""
        spec = self._spec
        placeholders: set[str] = set()
        for text in (*spec.target, *spec.env.values()):
            placeholders.update(template.find_placeholders(text))
        is_notebook = any(argument.endswith(".ipynb") for argument in spec.target)
        if spec.replaces_globals or is_notebook or (spec.config_path and "config_file" not in placeholders):
            return False
        if "HPO_PARAMS_FILE" in self._referenced_variables or placeholders & {"params_file", "config_file"}:
            # The original trial's file is reused, and would hold that trial's directory.
            return "{trial_dir}" not in str(spec.args)
        parameter_placeholders = {
            *spec.searched_names,
            *template.ALL_PARAMS_PLACEHOLDERS,
            *template.SERIALIZED_PARAMS_PLACEHOLDERS,
        }
        return bool(placeholders & parameter_placeholders) and not is_wandb(spec.metrics_from)

    def build_command(self, trial: Trial) -> str:
        """Return the user's command for `trial`, or `hpo replay` if the trial cannot run without hpo.

        `{trial_dir}` is a new directory, so the files of `trial` are not overwritten.
        """
        spec = self._spec
        run_directory = self._run.directory
        if not self._is_standalone:
            return format_command("replay", run_directory.display_path, "--trial", str(trial.number))
        directory = f"{run_directory.path}/replays/trial-{trial.number}"
        job = Job(0, spec, trial.params, trial.seed, directory, number=trial.number, repeat=trial.repeat)
        original_paths = template.get_file_paths(run_directory.get_trial_directory(trial), spec.config_path)
        hpo_variables = {
            "HPO_SEED": str(trial.seed),
            "HPO_TRIAL": str(trial.number),
            "HPO_REPEAT": str(trial.repeat),
            "HPO_TRIAL_DIR": job.directory,
            "HPO_PARAMS_FILE": original_paths["params_file"],
        }
        variables = {name: value for name, value in hpo_variables.items() if name in self._referenced_variables}
        variables |= template.build_environment(job)
        arguments = template.build_command_line(job)
        if variables:
            arguments = ["env", *(f"{name}={value}" for name, value in variables.items()), *arguments]
        # Only a worker writes the parameter and config files, so refer to those of the original trial.
        for name, path in template.get_file_paths(job.directory, spec.config_path).items():
            arguments = [argument.replace(path, original_paths[name]) for argument in arguments]

        commands = []
        if any(job.directory in argument for argument in arguments):
            commands.append(["mkdir", "-p", job.directory])
        if spec.cwd != ".":
            commands.append(["cd", spec.cwd])
        commands.append(arguments)
        return mask_secrets(" && ".join(map(shlex.join, commands)), self._run.manifest.secrets)

    def format_arguments(self, trial: Trial) -> str:
        """Return the parameters of `trial` as `{args}` expands them, without the constants."""
        spec = replace(self._spec, target=["{args}"], args={}, first_args=())
        return shlex.join(template.build_command_line(Job(0, spec, trial.params, trial.seed, "")))


def _find_referenced_variables(run: Run) -> set[str]:
    """Return the `HPO_` environment variables whose names occur in the source files of `run`."""
    base_directory = find_base(run)
    variable_names: set[bytes] = set()
    for relative_path in run.history.source_digests:
        path = base_directory / relative_path
        if os.path.isfile(path):
            with suppress_and_log(OSError), open(path, "rb") as file:
                variable_names.update(_HPO_VARIABLE_PATTERN.findall(file.read(_MAX_SCANNED_BYTES)))
    return {name.decode() for name in variable_names}
