"""`hpo report`: summarize one run, compare several, or export their results."""

from collections.abc import Sequence
from pathlib import Path

import typer

from hpo_cli.cli.terminal import print_output
from hpo_cli.core.formatting import format_resume_hint
from hpo_cli.report import export
from hpo_cli.report.analysis import analyze_run
from hpo_cli.report.comparison import compare_runs
from hpo_cli.report.python_commands import use_cli_commands
from hpo_cli.report.result import Result, summarize_run
from hpo_cli.report.terminal_summary import format_analysis, format_summary
from hpo_cli.store.run_dir import Run, RunDirectory


def execute_report(run_directories: Sequence[Path], as_json: bool, as_csv: bool, include_curves: bool) -> None:
    """Export the runs in `run_directories` as JSON or CSV, or else print a summary and write an HTML page."""
    runs = [RunDirectory(path).read_run() for path in run_directories]
    results = [summarize_run(run) for run in runs]
    if as_json:
        typer.echo(export.format_json(results, include_curves))
    elif as_csv:
        typer.echo(export.format_csv(results, include_curves), nl=False)
    elif len(runs) == 1:
        with use_cli_commands(runs[0]):
            _report_run(runs[0], results[0])
    else:
        _report_comparison(runs, results)


def _report_run(run: Run, result: Result) -> None:
    from hpo_cli.report.page.document import write_report

    print_output(format_summary(run, result))
    analysis = analyze_run(run)
    print_output(format_analysis(analysis))
    if result.status == "interrupted":
        print_output(format_resume_hint(run.directory.display_path))
    write_report(run, result, analysis)
    print_output(f"Full report: {run.directory.to_display_path(run.directory.report_path)}")


def _report_comparison(runs: list[Run], results: list[Result]) -> None:
    """Print the comparison of `runs`, and write its page into the first run's directory."""
    from hpo_cli.report.page.document import write_comparison

    comparison = compare_runs(runs, results)
    print_output(comparison.format_text())
    directory = runs[0].directory
    write_comparison(directory.comparison_path, runs, comparison)
    print_output(f"\nCharts: {directory.to_display_path(directory.comparison_path)}")
