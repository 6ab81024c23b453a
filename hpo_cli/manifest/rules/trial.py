"""Rules for the `trial` section and its backend. They never import or run the user's code."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from hpo_cli.manifest.built_in import load_builtin_plugin
from hpo_cli.manifest.diagnostics import Diagnostic, KeyPath, find_closest_match
from hpo_cli.manifest.rules.command import check_command
from hpo_cli.manifest.schema import Manifest, TrialConfig
from hpo_cli.runtime.target_import import is_file_reference
from hpo_cli.worker import template

_COMMAND_ONLY_KEYS = ("config", "globals", "patterns", "metrics_from", "first_args", "resume_args", "checkpoint_paths")
_MAX_CHECKED_PLACEHOLDERS = 20


def check_trial(manifest: Manifest, base_directory: Path) -> Iterator[Diagnostic]:
    """Check `manifest.trial`, resolving its paths against `base_directory`."""
    trial = manifest.trial
    kinds = [kind for kind in ("function", "trainer", "command") if trial.is_set(kind)]
    if len(kinds) > 1:
        message = f"a trial is one of function, trainer or command; remove this or {kinds[0]}"
        yield Diagnostic(("trial", kinds[1]), message)
        return
    working_directory = base_directory / trial.cwd
    if not os.path.isdir(working_directory):
        message = f"there is no directory {working_directory}; paths are relative to the manifest"
        yield Diagnostic(("trial", "cwd"), message)
    for index, pattern in enumerate(trial.outputs):
        if not os.path.basename(os.path.normpath(pattern)).strip(".*"):
            message = "covers a whole directory with your own files; name the file or directory that the trial writes"
            yield Diagnostic(("trial", "outputs", index), message)
    if trial.is_set("command"):
        yield from check_command(manifest, base_directory)
        if trial.python:
            yield Diagnostic(("trial", "python"), "a command names its own interpreter; remove this")
    else:
        if not (load_builtin_plugin(trial) or trial.is_pickled or trial.is_external):
            yield from _check_reference(trial.kind, trial.function or trial.trainer or "", base_directory)
        yield from _check_command_only_keys(manifest)
        yield from _check_interpreter(trial, base_directory)
    if trial.kind != "trainer" and manifest.training.report_steps:
        yield Diagnostic(("training", "report_steps"), f"a {trial.kind} reports when it chooses; remove this")
    if trial.resumable and (manifest.is_pbt or trial.kind == "trainer"):
        message = "applies only to a command or a function in a search, which saves in {trial_dir}; remove this"
        yield Diagnostic(("trial", "resumable"), message)
    if trial.baseline_seed is not None and manifest.is_pbt:
        yield Diagnostic(("trial", "baseline_seed"), "applies only to a search, since PBT has no baseline; remove this")
    if not manifest.searched_parameters:
        message = "name a parameter to tune, such as `lr: {min: 1e-5, max: 1e-1, log: true}`"
        yield Diagnostic(("search_space",), message, depends_on=((), ("search_space",)))
    for name, value in trial.env.items():
        if not name or "=" in name or "\0" in name + value:
            yield Diagnostic(("trial", "env", name), "cannot be an environment variable; write `NAME: value`")
    if trial.is_external:
        yield from _check_study_keys(manifest)
    yield from _check_constants(manifest)
    yield from _check_resources(manifest)


def resolve_interpreter(python: str, base_directory: Path) -> str:
    """Return `trial.python` as an absolute path, unless it is a bare name, which each worker looks up on its PATH."""
    return str(base_directory / os.path.expanduser(python)) if os.sep in python else python


def _check_interpreter(trial: TrialConfig, base_directory: Path) -> Iterator[Diagnostic]:
    """Check that `trial.python`, if it is set, names an executable for the user's own function or trainer."""
    if not trial.python:
        return
    interpreter = resolve_interpreter(trial.python, base_directory)
    if load_builtin_plugin(trial):
        yield Diagnostic(("trial", "python"), "a built-in trainer runs in hpo's own interpreter; remove this")
    elif not shutil.which(interpreter):
        advice = "paths are relative to the manifest" if os.sep in interpreter else "activate its environment"
        message = f"there is no executable {interpreter}; {advice}, or give a path such as .venv/bin/python"
        yield Diagnostic(("trial", "python"), message)


def _check_reference(kind: str, reference: str, base_directory: Path) -> Iterator[Diagnostic]:
    """Check that `reference` has the form `file:name` or `module:name`, and that a file exists."""
    location, _, attribute = reference.rpartition(":")
    is_file = is_file_reference(location)
    identifiers = attribute.split(".")
    if not is_file:
        identifiers += location.split(".")
    if not all(identifier.isidentifier() for identifier in identifiers):
        example = "train.py:objective" if kind == "function" else "train.py:Trainer, or mnist"
        yield Diagnostic(("trial", kind), f"must be file:name or module:name, such as {example}")
    elif is_file and not os.path.isfile(base_directory / location):
        message = f"there is no file {base_directory / location}; paths are relative to the manifest"
        yield Diagnostic(("trial", kind), message)


def _check_command_only_keys(manifest: Manifest) -> Iterator[Diagnostic]:
    """Reject the keys that a function or a trainer would ignore."""
    trial = manifest.trial
    paths: list[KeyPath] = [("trial", key) for key in _COMMAND_ONLY_KEYS if trial.is_set(key)]
    paths += [("search_space", name, "flag") for name, config in manifest.search_space.items() if config.flag]
    paths += [("search_space", name, "words") for name, config in manifest.search_space.items() if config.words]
    for path in paths:
        yield Diagnostic(path, f"only a command reads this, not a {trial.kind}; remove it")


def _check_study_keys(manifest: Manifest) -> Iterator[Diagnostic]:
    """Reject the keys that need hpo to run the trials, which the caller of a `Study` does."""
    reason_by_key = {
        "early_stopping": "a Study is told only final values",
        "confirm": "a Study hands out each configuration once",
        "reproducible": "a Study's suggestions already depend only on its seed and the order of its calls",
    }
    for key, reason in reason_by_key.items():
        if getattr(manifest, key):
            yield Diagnostic((key,), f"{reason}; remove this")
    if manifest.is_pbt:
        yield Diagnostic(("engine",), "PBT copies checkpoints, which a Study has none of; use hpo_cli.run")
    if manifest.trial.model_fields_set != {"function"}:
        yield Diagnostic(("trial",), "a Study launches no trials; remove this")


def _check_constants(manifest: Manifest) -> Iterator[Diagnostic]:
    """Warn about placeholders in `trial.args` that resemble hpo's but are not substituted there.

    Other braces are accepted, since a constant may be a format string for the script itself.
    """
    substituted_names = template.COMMON_PLACEHOLDERS + (template.PBT_PLACEHOLDERS if manifest.is_pbt else ())
    reserved_names = substituted_names + template.PBT_PLACEHOLDERS
    for key, value in manifest.trial.args.items():
        if not isinstance(value, str):
            continue
        for name in template.find_placeholders(value)[:_MAX_CHECKED_PLACEHOLDERS]:
            if name in substituted_names:
                continue
            if name in manifest.search_space or find_closest_match(name, reserved_names):
                message = (
                    f"{{{name}}} is passed on as it stands; only {', '.join(substituted_names)} are filled in here"
                )
                yield Diagnostic(("trial", "args", key), message, is_warning=True)


def _check_resources(manifest: Manifest) -> Iterator[Diagnostic]:
    """Check `resources`, and reject the keys that its backend cannot honor."""
    resources = manifest.resources
    if resources.address and resources.backend != "ray":
        message = "only Ray reads this; add `backend: ray`"
        yield Diagnostic(("resources", "address"), message, depends_on=(("resources",),))
    gpu_count = resources.fixed_gpus_per_trial or 0
    if gpu_count > 1 and gpu_count != int(gpu_count):
        yield Diagnostic(("resources", "gpus_per_trial"), "must be a fraction below 1, or an integer")
    if resources.backend != "inline":
        return
    needs_process_by_path: dict[KeyPath, bool] = {
        ("trial", "timeout"): manifest.trial.timeout is not None,
        ("trial", "fresh_process"): manifest.trial.fresh_process,
        ("trial", "python"): manifest.trial.python is not None,
        ("resources", "workers"): resources.workers not in ("auto", 1),
        ("resources", "gpus_per_trial"): resources.fixed_gpus_per_trial is not None,
    }
    for path, needs_process in needs_process_by_path.items():
        if needs_process:
            yield Diagnostic(path, "needs worker processes; remove it, or use `backend: local`")
