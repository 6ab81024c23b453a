"""Resolves `trial.metrics_from` to files and their formats."""

import glob
import json
import os
import re

from hpo_cli.worker import template
from hpo_cli.worker.job import Job

WANDB = "wandb"
WANDB_FILE_PATTERN = "{trial_dir}/wandb/*run-*-*/run-*.wandb"
REQUIRED_LIBRARIES = {"tensorboard": "tensorboard", WANDB: "wandb"}
"""The library that each format needs. Its name is both the module and hpo's optional extra."""

_DATE_OR_VERSION_PATTERN = re.compile(r"(?<![A-Za-z])\d[\d_.:-]*")
_PER_TRIAL_PLACEHOLDERS = frozenset({"trial_dir", "seed", "save_dir", "checkpoint_dir"})
_WANDB_DEFAULT_VARIABLES = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_TRANSACTION_LOG_FLUSH_INTERVAL": "0.2",
}


def is_wandb(metric_source: str | None) -> bool:
    return (metric_source or "").lower() == WANDB


def detect_format(path: str) -> str | None:
    """Return the format of the file or glob pattern `path`. Without an extension, it is taken to be TensorBoard's."""
    name = os.path.basename(path).lower()
    if is_wandb(path) or name.endswith(".wandb"):
        return WANDB
    if name.endswith((".csv", ".tsv")):
        return "csv"
    if name.endswith((".jsonl", ".ndjson", ".json")):
        return "json"
    if "tfevents" in name or name.startswith("events") or "." not in name:
        return "tensorboard"
    return None


def is_per_trial(metric_source: str | None) -> bool:
    """Return whether `metric_source` resolves to different files for different trials. None is printed output."""
    if metric_source is None or is_wandb(metric_source):
        return True
    return not _PER_TRIAL_PLACEHOLDERS.isdisjoint(template.find_placeholders(metric_source))


def find_metric_files(job: Job) -> list[str]:
    """Return the sorted paths that match `metrics_from` for `job`. TensorBoard directories are searched recursively."""
    metric_source = job.spec.metrics_from or ""
    cwd = job.spec.cwd
    pattern_template = WANDB_FILE_PATTERN if is_wandb(metric_source) else metric_source
    pattern = template.fill_placeholders(job, pattern_template, glob.escape)
    paths = [os.path.join(cwd, path) for path in glob.glob(pattern, root_dir=cwd, recursive=True)]
    if detect_format(metric_source) == "tensorboard":
        for directory in list(paths):
            paths += glob.glob(f"{glob.escape(directory)}/**/*tfevents*", recursive=True)
        paths = [path for path in paths if "tfevents" in os.path.basename(path)]
    return sorted({os.path.normpath(path) for path in paths if os.path.isfile(path)})


def infer_metric_source(path: str, trial_directory: str, cwd: str, has_wildcards: bool = True) -> str:
    """Return a `trial.metrics_from` pattern for `path`. `has_wildcards` generalizes its dates and version numbers."""
    if detect_format(path) == WANDB:
        return WANDB
    is_in_trial_directory = path.startswith(os.path.join(trial_directory, ""))
    parent, file_name = os.path.split(os.path.relpath(path, trial_directory if is_in_trial_directory else cwd))
    components = ["{trial_dir}"] if is_in_trial_directory else []
    if not has_wildcards:
        return os.path.join(*components, parent, file_name)
    components += ["*" if _DATE_OR_VERSION_PATTERN.search(name) else name for name in parent.split(os.sep) if name]
    if "tfevents" in file_name:
        components.append("events.out.tfevents.*")
    else:
        stem = file_name.rpartition(".")[0]
        components.append(_DATE_OR_VERSION_PATTERN.sub("*", stem) + os.path.splitext(file_name)[1])
    return "/".join(components)


def prepare_wandb_environment(job: Job, params: dict[str, object]) -> dict[str, str]:
    """Write `params` to a file that sets `wandb.config`, as a sweep agent does, and return the variables for wandb.

    They put wandb's files in the directory of `job`, and keep it offline unless `trial.env` overrides that.
    """
    import yaml

    config = _add_nested_keys(params)
    config_path = os.path.join(job.directory, "wandb-config.yaml")
    with open(config_path, "w", encoding="utf-8") as file:
        yaml.safe_dump({name: {"value": json.loads(json.dumps(value))} for name, value in config.items()}, file)
    variables = {name: value for name, value in _WANDB_DEFAULT_VARIABLES.items() if name not in job.spec.env}
    return variables | {"WANDB_DIR": job.directory, "WANDB_SWEEP_PARAM_PATH": config_path}


def _add_nested_keys(params: dict[str, object]) -> dict[str, object]:
    """Return `params` with each dotted name also stored in nested form, since a script may read either."""
    config = dict(params)
    for name, value in params.items():
        *parent_keys, leaf_key = name.split(".")
        parent: object = config
        for key in parent_keys:
            parent = parent.setdefault(key, {}) if isinstance(parent, dict) else None
        if isinstance(parent, dict):
            parent[leaf_key] = value
    return config
