"""Passes parameters to a script that takes no arguments for them: in a copy of its config, or as its constants."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hpo_cli.runtime.patches import CONFIG_VARIABLE, GLOBALS_VARIABLE
from hpo_cli.worker.errors import ManifestMismatchError
from hpo_cli.worker.job import Job, JobSpec
from hpo_cli.worker.template import find_placeholders, get_file_paths


def prepare_indirect_params(job: Job, params: Mapping[str, Any]) -> dict[str, str]:
    """Write the config copy of `job` with `params`, and return the variables that the runtime needs to pass them."""
    spec = job.spec
    variables = {}
    if spec.config_path:
        from hpo_cli.worker.config_file import merge_config

        copy_path = get_file_paths(job.directory, spec.config_path)["config_file"]
        optional_names = params.keys() if spec.replaces_globals else _list_placeholders(spec)
        Path(copy_path).touch(0o600)  # The original, or its directory, may be private.
        Path(copy_path).write_text(merge_config(Path(spec.config_path), params, optional_names), encoding="utf-8")
        if _is_config_redirected(spec):
            variables[CONFIG_VARIABLE] = f"{spec.config_path}\n{copy_path}"
    if spec.replaces_globals:
        placeholders = _list_placeholders(spec)
        variables[GLOBALS_VARIABLE] = json.dumps({name: params[name] for name in params if name not in placeholders})
    elif any(argument.endswith(".ipynb") for argument in spec.target):
        variables[GLOBALS_VARIABLE] = "{}"
    return variables


def check_indirect_params(job: Job, records: Sequence[tuple[str, str, str]]) -> None:
    """Raise ManifestMismatchError unless the runtime's `records` show that the script of `job` got its parameters."""
    spec = job.spec
    if spec.config_path and _is_config_redirected(spec) and not any(kind == "config" for kind, _, _ in records):
        raise ManifestMismatchError(
            f"no Python code of the trial opened {Path(spec.config_path).name} (trial.config), so the parameters "
            "have no effect. Pass {config_file} in the command, or correct the path, and start a new run."
        )
    replaced_names = {name for kind, name, _ in records if kind == "global"}
    if missing_names := sorted(spec.required_globals.intersection([*job.params, *spec.args]) - replaced_names):
        raise ManifestMismatchError(
            f"the script defines no constant {', '.join(missing_names)} for trial.globals to replace. Names are "
            "case-sensitive, and one in a class, a dict or a module is dotted, as in `Config.lr`. Correct it, and "
            "start a new run."
        )


def _list_placeholders(spec: JobSpec) -> set[str]:
    texts = (*spec.target, *spec.first_args, *spec.resume_args, *spec.env.values())
    return {name for text in texts for name in find_placeholders(text)}


def _is_config_redirected(spec: JobSpec) -> bool:
    return "config_file" not in _list_placeholders(spec)
