"""Loads the hook into a command's Python processes, and checks what it records about their options."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from hpo_cli.runtime import patches
from hpo_cli.worker.errors import ManifestMismatchError
from hpo_cli.worker.indirect_params import check_indirect_params
from hpo_cli.worker.job import Job, JobSpec

_TRACE_NAME = ".hpo-trace"
_CONFIG_SUFFIXES = (".py", ".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".conf", ".gin", ".jsonnet")


def build_hook_environment(spec: JobSpec, trial_directory: str) -> dict[str, str]:
    """Return the variables that make a command's Python processes load the hook."""
    settings = f"{os.path.join(trial_directory, _TRACE_NAME)}\n{spec.run_dir}"
    return {"PYTHONPATH": build_hook_search_path(), patches.TRACE_VARIABLE: settings}


def build_hook_search_path() -> str:
    """Return PYTHONPATH with the directory of the runtime's `sitecustomize` module first."""
    site_directory = os.path.join(os.path.dirname(patches.__file__), "site")
    return os.pathsep.join(filter(None, [site_directory, os.environ.get("PYTHONPATH")]))


def read_trace(trial_directory: str) -> list[tuple[str, str, str]]:
    """Return the hook's records so far, each as `(kind, subject, detail)`."""
    fields = []
    with contextlib.suppress(FileNotFoundError):
        fields = os.fsdecode(Path(trial_directory, _TRACE_NAME).read_bytes()).split("\0")[:-1]
    return list(zip(fields[0::3], fields[1::3], fields[2::3], strict=False))


def check_options_parsed(job: Job, read_paths: Iterable[str], has_reported: bool) -> None:
    """Delete the trace of the ended `job`. Raise ManifestMismatchError if its script misread or ignored a parameter."""
    records = read_trace(job.directory)
    if patches.DESCRIBE_VARIABLE not in job.spec.env:  # `hpo init` reads its probes' traces.
        Path(job.directory, _TRACE_NAME).unlink(missing_ok=True)
    if has_reported:
        check_indirect_params(job, records)
    parsed_options = {option for kind, option, _ in records if kind == "parsed"}
    for kind, option, _ in records:
        if kind == "bool":
            raise ManifestMismatchError(
                f"the script declares {option} with argparse's type=bool, which reads `False` as true. Only empty text "
                "is false there, so write `values: [true, '']`, or `''` for a constant, and start a new run."
            )
        is_dropped = kind == "unread" and option[2:] in job.spec.searched_names and option not in parsed_options
        if has_reported and is_dropped and not _is_named_in_files(option, read_paths):
            raise ManifestMismatchError(
                f"the script ignores {option}: its parser has no such option. Give the parameter the script's own "
                "name for it, and start a new run."
            )


def _is_named_in_files(option: str, paths: Iterable[str]) -> bool:
    """A script may pass its unparsed options to a config library, and then its code or config names the key."""
    key = option[2:].rpartition(".")[2].replace("-", "_")
    with contextlib.suppress(OSError):
        texts = (Path(path).read_text(errors="replace") for path in paths if path.endswith(_CONFIG_SUFFIXES))
        return any(key in re.findall(r"\w+", text.replace("-", "_")) for text in texts)
    return True
