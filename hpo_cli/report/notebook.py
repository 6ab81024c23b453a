"""Renders a result as the output of a notebook's cell."""

import html
import os

from hpo_cli.report.analysis import analyze_run
from hpo_cli.report.page.document import render_report
from hpo_cli.report.python_commands import use_python_commands
from hpo_cli.report.result import summarize_run
from hpo_cli.report.terminal_summary import format_analysis, format_summary
from hpo_cli.store.run_dir import RunDirectory

_FRAME_STYLE = "width: 100%; height: 640px; border: 0; resize: vertical"


def render_mime_bundle(run_path: str) -> dict[str, str]:
    """Return the summary and the report page of the run at the absolute `run_path`, by MIME type.

    The page is in a sandboxed frame, so that its styles and scripts cannot affect the notebook.
    """
    relative_path = os.path.relpath(run_path)
    run = RunDirectory(run_path if relative_path.startswith(os.pardir) else relative_path).read_run()
    result = summarize_run(run)
    with use_python_commands(run):
        analysis = analyze_run(run)
        summary = f"{format_summary(run, result)}\n{format_analysis(analysis)}".rstrip()
        page = render_report(run, result, analysis)
    frame_attributes = f'sandbox="allow-scripts allow-downloads" style="{_FRAME_STYLE}" title="hpo report"'
    return {"text/plain": summary, "text/html": f'<iframe {frame_attributes} srcdoc="{html.escape(page)}"></iframe>'}
