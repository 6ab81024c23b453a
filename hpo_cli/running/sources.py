"""The user's files behind a run: where they are now, and whether they have changed."""

import os
from pathlib import Path

from hpo_cli.core.trial import Trial
from hpo_cli.manifest.schema import Manifest
from hpo_cli.runtime.target_import import is_file_reference
from hpo_cli.store.run_dir import Run
from hpo_cli.tracking.fingerprints import MAX_HASHED_BYTES, are_equivalent, compute_fingerprint
from hpo_cli.worker import template


def fingerprint_named_files(manifest: Manifest, base_directory: Path) -> dict[str, str]:
    """Return the fingerprint of each small file that `manifest` names, by its path from `base_directory`."""
    fingerprints = {}
    for name in _list_named_files(manifest, base_directory):
        path = base_directory / name
        if path.stat().st_size <= MAX_HASHED_BYTES and (fingerprint := compute_fingerprint(str(path))):
            fingerprints[name] = fingerprint
    return fingerprints


def _list_named_files(manifest: Manifest, base_directory: Path) -> list[str]:
    trial = manifest.trial
    module = (trial.function or trial.trainer or "").rpartition(":")[0]
    names = [module if is_file_reference(module) else module.replace(".", "/") + ".py", trial.config or ""]
    names += [os.path.join(trial.cwd, argument) for argument in template.split_command(trial.command or [])]
    return [name for name in map(os.path.normpath, names) if os.path.isfile(base_directory / name)]


def find_base(run: Run) -> Path:
    """Return the manifest's directory. It either moved with `run` or stayed behind, and its files tell which."""
    launch = run.history.launches[-1]
    location = launch.manifest_location
    moved_directory = Path(os.path.normpath(run.directory.path / location["relative"]))
    original_directory = Path(location["absolute"])

    def score_directory(directory: Path) -> tuple[int, bool]:
        matching_files = launch.source_digests.keys() & _list_named_files(run.manifest, directory)
        return len(matching_files), os.path.isfile(directory / (location["file"] or ""))

    if max(score_directory(moved_directory), score_directory(original_directory)) == (0, False):
        return original_directory if original_directory.is_dir() else moved_directory
    # A tie is a copied project, which runs its own code.
    return max(moved_directory, original_directory, key=score_directory)


def list_changed_inputs(run: Run, trial: Trial, base_directory: Path) -> list[str]:
    """Return the inputs of `trial` that have changed since it read them."""
    changed_names = []
    for name, recorded in run.history.source_versions[trial.source_version_id].items():
        current = compute_fingerprint(str(base_directory / name))
        if current and not are_equivalent(current, recorded):
            changed_names.append(name)
    return changed_names
