"""`hpo validate`: check a manifest, print its run plan, and optionally perform a dry run."""

import textwrap
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from hpo_cli.cli.run_plan import format_run_plan
from hpo_cli.cli.terminal import print_error, print_output, print_warning
from hpo_cli.core import formatting
from hpo_cli.core.errors import UsageError
from hpo_cli.manifest.loading import LoadedManifest, load_manifest_file

_LEVEL_COLUMN_WIDTH = 11


def execute_validate(manifest_path: Path, overrides: Sequence[str], dry_run_timeout_seconds: float | None) -> int:
    """Validate `manifest_path` and return the exit code. There is no dry run if `dry_run_timeout_seconds` is None."""
    try:
        loaded = load_manifest_file(manifest_path, overrides)
        warm_start_lines = _describe_source_tasks(loaded) if loaded.manifest.warm_start else []
    except UsageError as error:
        print_error(str(error))
        return error.exit_code
    for warning in loaded.warnings:
        print_warning(f"warning: {warning}")
    print_output(f"{manifest_path} is valid.", bold=True)
    print_output("\n".join(format_run_plan(loaded.manifest, warm_start_lines)))
    if dry_run_timeout_seconds is None:
        return 0
    return _report_dry_run(loaded, dry_run_timeout_seconds)


def _report_dry_run(loaded: LoadedManifest, timeout_seconds: float) -> int:
    """Perform a dry run, printing each finding as it arrives. Return 1 if any is an error, and 0 otherwise."""
    from hpo_cli.running.dry_run.sequence import run_dry_run

    print_output("Dry run:", bold=True)
    exit_code = 0

    def format_line(level: str, message: str) -> str:
        return f"  {level}".ljust(_LEVEL_COLUMN_WIDTH) + textwrap.indent(message, " " * _LEVEL_COLUMN_WIDTH).lstrip()

    findings = run_dry_run(loaded, timeout_seconds, lambda message: print_output(format_line("warning", message)))
    with closing(findings):
        for finding in findings:
            if finding.level == "error":
                print_error(format_line(finding.level, finding.message))
                exit_code = 1
            else:
                print_output(format_line(finding.level, finding.message))
    return exit_code


def _describe_source_tasks(loaded: LoadedManifest) -> list[str]:
    """Import each source task in `warm_start`, and return a line with its result count."""
    from hpo_cli.running.warm_start_import import import_source_tasks

    return [
        f"{formatting.format_count(len(imported.results), 'result')} from {imported.source_task}"
        for imported in import_source_tasks(loaded.manifest, loaded.base_directory)
    ]
