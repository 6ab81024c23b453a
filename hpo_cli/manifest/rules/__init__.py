"""Validation rules that span several keys. Each yields diagnostics, so that all errors are reported together."""

from collections.abc import Iterator
from pathlib import Path

from hpo_cli.manifest.built_in import load_builtin_plugin
from hpo_cli.manifest.diagnostics import Diagnostic, KeyPath
from hpo_cli.manifest.rules.engine import check_engine
from hpo_cli.manifest.rules.fidelity import check_fidelity
from hpo_cli.manifest.rules.objectives import check_objectives
from hpo_cli.manifest.rules.parameters import check_parameters
from hpo_cli.manifest.rules.relations import check_relations
from hpo_cli.manifest.rules.trial import check_trial
from hpo_cli.manifest.schema import Manifest


def check_rules(
    unresolved: Manifest, manifest: Manifest, base_directory: Path, invalid_paths: list[KeyPath]
) -> Iterator[Diagnostic]:
    """Run all rules, and yield the diagnostics that are not side effects of a schema error.

    Args:
        unresolved: The manifest as written.
        manifest: The same, with the defaults of a built-in trainer applied.
        base_directory: The directory that the manifest's paths are relative to.
        invalid_paths: The keys that failed schema validation and were removed.
    """
    invalid_sections = {path[0] for path in invalid_paths}
    has_invalid_top_level_key = any(len(path) == 1 for path in invalid_paths)

    diagnostics = list(check_parameters(manifest))
    has_parameter_errors = not all(diagnostic.is_warning for diagnostic in diagnostics)
    is_space_valid = not has_parameter_errors and invalid_sections.isdisjoint(("search_space", "trial"))
    diagnostics += check_relations(manifest, is_space_valid)
    diagnostics += check_fidelity(manifest, is_space_valid)

    # If schema validation removed the trial's target, assuming the default trainer would cause spurious errors.
    has_target = unresolved.trial.function or unresolved.trial.command or unresolved.trial.trainer
    if has_target or not ("trial" in invalid_sections or has_invalid_top_level_key):
        diagnostics += check_trial(manifest, base_directory)
        diagnostics += check_objectives(manifest)
        if plugin := load_builtin_plugin(unresolved.trial):
            diagnostics += plugin.check_manifest(unresolved)
    if ("engine",) not in invalid_paths and ("engine", "name") not in invalid_paths:
        diagnostics += check_engine(manifest)

    incomplete_paths = {path[:length] for path in invalid_paths for length in range(1, len(path) + 1)}
    if has_invalid_top_level_key:
        incomplete_paths.add(())
    for diagnostic in diagnostics:
        if incomplete_paths.isdisjoint(diagnostic.depends_on):
            yield diagnostic
