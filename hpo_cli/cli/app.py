"""Declares the commands and their options. Each handler's docstring is its `--help` text.

A handler imports its implementation when it is called, so that `--help` and `validate` start quickly.
"""

import shlex
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer

from hpo_cli.cli.terminal import print_output, print_status
from hpo_cli.core.diagnostic_log import create_log_file, log_diagnostic
from hpo_cli.core.errors import UsageError


def _format_examples(*commands: str) -> str:
    # The leading `\b` stops click from rewrapping the paragraph.
    return "\b\nExamples:\n" + "\n".join(f"  {command}" for command in commands)


def _enable_diagnostic_log(is_requested: bool) -> None:
    if is_requested:
        print_status(f"Diagnostic log: {create_log_file()}")
        log_diagnostic(f"Python {sys.version}: {shlex.join(sys.argv)}")


app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=_format_examples(
        "hpo init -- python train.py", "hpo validate hpo.yaml --dry-run", "hpo run hpo.yaml", "hpo report runs/hpo-1"
    ),
)

RunDirectoryArgument = Annotated[Path, typer.Argument(metavar="DIR")]
OverridesOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a manifest key. May be repeated.")
]
TrialNumberOption = Annotated[
    int | None, typer.Option("--trial", metavar="N", min=0, help="This trial, not the winner.")
]
CurvesOption = Annotated[bool, typer.Option("--curves", help="Also give every report of every trial.")]
AssumeYesOption = Annotated[
    bool, typer.Option("--yes", "-y", help="Run the code of someone else's run directory without asking.")
]
VerboseOption = Annotated[
    bool, typer.Option("--verbose", callback=_enable_diagnostic_log, help="Write a diagnostic log, and print its path.")
]


class OutputFormat(StrEnum):
    """The choices of `hpo best --format`."""

    JSON = "json"
    YAML = "yaml"
    ARGS = "args"
    COMMAND = "command"
    VALUE = "value"


class Tracker(StrEnum):
    """The choices of `hpo export --to`. Each is also the name of a package and of an extra."""

    MLFLOW = "mlflow"
    TENSORBOARD = "tensorboard"


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_output(f"hpo {version('hpo-cli')}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
    verbose: VerboseOption = False,
) -> None:
    """Tune any training script with TPE, GP-BO or Population Based Training."""


@app.command(
    "run",
    epilog=_format_examples(
        "hpo run hpo.yaml --workers 4",
        "hpo run runs/hpo-1                                 # continue",
        "hpo run runs/hpo-1 --set training.max_trials=200   # extend",
    ),
)
def handle_run(
    target: Annotated[Path, typer.Argument(metavar="MANIFEST|DIR", help="A manifest, or a run directory to continue.")],
    run_directory: Annotated[
        Path | None, typer.Option("--run-dir", metavar="DIR", help="Create this run directory, or continue it.")
    ] = None,
    workers: Annotated[str | None, typer.Option("--workers", metavar="N", help="Concurrent trials, or auto.")] = None,
    overrides: OverridesOption = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON at the end.")] = False,
    include_curves: CurvesOption = False,
    rerun_failed: Annotated[bool, typer.Option("--rerun-failed", help="Retry failed trials.")] = False,
    require_target: Annotated[
        bool, typer.Option("--require-target", help="Exit with 1 unless the winner reaches objective.target.")
    ] = False,
    assume_yes: AssumeYesOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Start a run, or continue one."""
    from hpo_cli.cli.run_command import RunCommand

    if include_curves and not as_json:
        raise UsageError("--curves needs --json")
    overrides = list(overrides or [])
    if workers:
        overrides.append(f"resources.workers={workers}")
    command = RunCommand(
        quiet=quiet,
        assume_yes=assume_yes,
        as_json=as_json,
        include_curves=include_curves,
        rerun_failed=rerun_failed,
        require_target=require_target,
    )
    raise typer.Exit(command.execute_run(target, run_directory, overrides))


@app.command("watch", epilog=_format_examples("hpo watch runs/hpo-1"))
def handle_watch(run_directory: RunDirectoryArgument) -> None:
    """Follow a run from any terminal. Exiting does not affect it."""
    from hpo_cli.cli.watch_command import execute_watch

    execute_watch(run_directory)


@app.command("stop", epilog=_format_examples("hpo stop runs/hpo-1", "hpo stop runs/hpo-1 --trial 7"))
def handle_stop(
    run_directory: RunDirectoryArgument,
    trial_number: Annotated[
        int | None, typer.Option("--trial", metavar="N", min=0, help="Cancel only this trial, permanently.")
    ] = None,
) -> None:
    """End a run so that it can be continued, or end one trial."""
    from hpo_cli.cli.control_commands import execute_stop

    execute_stop(run_directory, trial_number)


@app.command("add", epilog=_format_examples("hpo add runs/hpo-1 lr=0.003 optimizer=adam"))
def handle_add(
    run_directory: RunDirectoryArgument, assignments: Annotated[list[str], typer.Argument(metavar="NAME=VALUE...")]
) -> None:
    """Try a configuration next. Omitted parameters are as in the best trial."""
    from hpo_cli.cli.control_commands import execute_add

    execute_add(run_directory, assignments)


@app.command(
    "best", epilog=_format_examples("hpo best runs/hpo-1 > params.json", "hpo best runs/hpo-1 --format command")
)
def handle_best(
    run_directory: RunDirectoryArgument,
    output_format: Annotated[OutputFormat, typer.Option("--format", help="What to print.")] = OutputFormat.JSON,
    trial_number: TrialNumberOption = None,
) -> None:
    """Print the winner's parameters, command or value."""
    from hpo_cli.cli.best_command import execute_best

    execute_best(run_directory, output_format.value, trial_number)


@app.command("validate", epilog=_format_examples("hpo validate manifests/*.yaml", "hpo validate hpo.yaml --dry-run"))
def handle_validate(
    manifest_paths: Annotated[list[Path], typer.Argument(metavar="MANIFEST...")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Also try the trial briefly.")] = False,
    timeout_seconds: Annotated[
        float, typer.Option("--patience", metavar="SECONDS", min=0.1, help="How long a dry run waits for a report.")
    ] = 20,
    overrides: OverridesOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Check manifests, and print what a run would do."""
    from hpo_cli.cli.validate_command import execute_validate

    dry_run_timeout_seconds = timeout_seconds if dry_run else None
    exit_codes = [execute_validate(path, overrides or [], dry_run_timeout_seconds) for path in manifest_paths]
    raise typer.Exit(max(exit_codes))


@app.command(
    "report",
    epilog=_format_examples(
        "hpo report runs/hpo-1", "hpo report runs/hpo-1 --csv > trials.csv", "hpo report runs/a runs/b"
    ),
)
def handle_report(
    run_directories: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="One run to explain, or several to compare.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON instead.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the trials as CSV instead.")] = False,
    include_curves: CurvesOption = False,
) -> None:
    """Print a summary with advice, and write DIR/report.html."""
    from hpo_cli.cli.report_command import execute_report

    if as_json and as_csv:
        raise UsageError("choose one of --json and --csv")
    if include_curves and not (as_json or as_csv):
        raise UsageError("--curves needs --json or --csv")
    execute_report(run_directories, as_json, as_csv, include_curves)


@app.command("list", epilog=_format_examples("hpo list", "hpo list /scratch/runs"))
def handle_list(
    root: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="Where to look. The default is runs.")] = None,
) -> None:
    """Print each run's status, trials, best value, age and disk use."""
    from hpo_cli.cli.list_command import execute_list

    execute_list(root)


@app.command("clean", epilog=_format_examples("hpo clean runs/hpo-1", "hpo clean runs/hpo-1 --keep 1 --yes"))
def handle_clean(
    run_directory: RunDirectoryArgument,
    keep_count: Annotated[
        int, typer.Option("--keep", metavar="N", min=0, help="Keep the files of this many of the best trials.")
    ] = 3,
    assume_yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")] = False,
) -> None:
    """Delete what losing trials saved. Results and logs stay."""
    from hpo_cli.cli.clean_command import execute_clean

    execute_clean(run_directory, keep_count, assume_yes)


@app.command(
    "export",
    epilog=_format_examples(
        "hpo export runs/hpo-1 --to tensorboard", "hpo export runs/hpo-1 --to mlflow --output mlflow.db"
    ),
)
def handle_export(
    run_directory: RunDirectoryArgument,
    tracker: Annotated[Tracker, typer.Option("--to", help="The tool whose format to write.")],
    output: Annotated[
        str | None,
        typer.Option("--output", metavar="PATH", help="A directory, or an MLflow database. The default is in DIR."),
    ] = None,
) -> None:
    """Write each trial's parameters and curves for MLflow or TensorBoard."""
    from hpo_cli.cli.export_command import execute_export

    execute_export(run_directory, tracker.value, output)


@app.command(
    "replay",
    epilog=_format_examples(
        "hpo replay runs/hpo-1 --seed 7", "hpo replay runs/hpo-1 --trial 12", "hpo replay runs/hpo-1 --set epochs=100"
    ),
)
def handle_replay(
    run_directory: RunDirectoryArgument,
    trial_number: TrialNumberOption = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Change a parameter, constant or manifest key. May be repeated."
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option("--seed", metavar="N", min=0, max=2**31 - 1, help="Not the recorded seeds.")
    ] = None,
    assume_yes: AssumeYesOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Train the winner, or another trial, again from scratch."""
    from hpo_cli.cli.replay_command import execute_replay

    execute_replay(run_directory, trial_number, assignments or [], seed, assume_yes)


@app.command("init", epilog=_format_examples("hpo init -- python train.py --epochs 5", "hpo init function"))
def handle_init(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND... | STARTER", help="Your command, or mnist, function, trainer or command."),
    ] = None,
    timeout_seconds: Annotated[
        float, typer.Option("--patience", metavar="SECONDS", min=0.1, help="How long to try the command for.")
    ] = 60,
    metric: Annotated[
        str | None, typer.Option("--metric", metavar="NAME", help="The objective, by the name that the script reports.")
    ] = None,
    goal: Annotated[
        Literal["minimize", "maximize"] | None,
        typer.Option("--goal", case_sensitive=False, help="Whether the objective is better low or high."),
    ] = None,
    searched_names: Annotated[
        list[str] | None, typer.Option("--search", metavar="NAME", help="Also search this parameter. Can be repeated.")
    ] = None,
    is_pbt: Annotated[
        bool, typer.Option("--pbt", help="Write it for Population Based Training. The script must be able to resume.")
    ] = False,
    verbose: VerboseOption = False,
) -> None:
    """Write hpo.yaml for your script, or write a starter. Nothing is overwritten."""
    from hpo_cli.cli.scaffold_commands import execute_init

    execute_init(arguments or ["mnist"], timeout_seconds, metric, goal, is_pbt, searched_names or ())


@app.command("import", epilog=_format_examples("hpo import sweep.yaml > hpo.yaml"))
def handle_import(sweep_path: Annotated[Path, typer.Argument(metavar="SWEEP.yaml")]) -> None:
    """Print the manifest for a W&B sweep file."""
    from hpo_cli.cli.scaffold_commands import execute_import

    execute_import(sweep_path)


@app.command("schema", epilog=_format_examples("hpo schema > hpo.schema.json"))
def handle_schema() -> None:
    """Print the manifest's JSON Schema, for editors."""
    from hpo_cli.manifest.json_schema import render_json_schema

    typer.echo(render_json_schema(), nl=False)
