"""`hpo init` and `hpo import`: generate a manifest from a starter, a script or a W&B sweep file."""

import os
import shutil
import stat
import sys
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from hpo_cli.cli.terminal import print_output, print_status, print_warning
from hpo_cli.core.diagnostic_log import suppress_and_log
from hpo_cli.core.errors import UsageError
from hpo_cli.core.secrets import mask_secrets, register_manifest
from hpo_cli.manifest.json_schema import render_json_schema

if TYPE_CHECKING:
    from hpo_cli.scaffolding.metric_names import Goal

_SCHEMA_FILE_NAME = "hpo.schema.json"
_STARTER_NAMES = ("mnist", "function", "trainer", "command")


def execute_init(
    arguments: list[str],
    timeout_seconds: float,
    metric: str | None,
    goal: Goal | None,
    is_pbt: bool = False,
    searched_names: Sequence[str] = (),
) -> None:
    """Write `hpo.yaml` for `arguments`: a starter's name, or a command to try for up to `timeout_seconds`.

    `metric` and `goal` are the objective's, if the user has named them. `is_pbt` selects PBT over a search.
    `searched_names` are the options to search in addition to the usual ones.
    """
    _require_absent("hpo.yaml")
    if len(arguments) == 1 and arguments[0].lower() in _STARTER_NAMES:
        if is_pbt:
            raise UsageError("--pbt applies to your own command, as in `hpo init --pbt -- python train.py`")
        if metric or goal or searched_names:
            raise UsageError("--metric, --goal and --search apply to your own command, and not to a starter")
        _write_starter(arguments[0].lower())
        return
    from hpo_cli.scaffolding.pbt_script import generate_pbt_manifest
    from hpo_cli.scaffolding.script import InitRequest, generate_manifest

    is_program_file = arguments[0].endswith((".py", ".ipynb")) and os.path.isfile(arguments[0])
    if len(arguments) == 1 and not (is_program_file or shutil.which(arguments[0])):
        script = arguments[0] if arguments[0].endswith(".py") else "train.py"
        raise UsageError(
            f"give a command, as in `hpo init -- python {script}`, or one of the starters {', '.join(_STARTER_NAMES)}"
        )
    ask = _prompt_for_choice if sys.stdin.isatty() else None
    request = InitRequest(arguments, timeout_seconds, print_status, metric, goal, ask, searched_names)
    manifest_text, notes = generate_pbt_manifest(request) if is_pbt else generate_manifest(request)
    _create_files({"hpo.yaml": manifest_text}, 0o600 if _has_secret(manifest_text) else 0o666)
    print_output(f"\n{manifest_text}\nWrote hpo.yaml.")
    print_output("\n".join([*notes, "Next: hpo run hpo.yaml"]))


def _prompt_for_choice(question: str, answers: Sequence[str]) -> int:
    """Show `question` with its numbered `answers`, and return the index of the one that the user types."""
    print_warning(question)
    numbers = [str(number) for number in range(1, len(answers) + 1)]
    for number, answer in zip(numbers, answers, strict=True):
        print_status(f"  {number}. {answer}")
    while (reply := typer.prompt("Number", err=True).strip()) not in numbers:
        print_warning(f"Type a number from 1 to {len(answers)}.")
    return numbers.index(reply)


def execute_import(sweep_path: Path) -> None:
    """Print the manifest for the W&B sweep file at `sweep_path` to stdout, and conversion notes to stderr."""
    from hpo_cli.scaffolding.wandb_sweep import import_sweep

    manifest_text, notes = import_sweep(sweep_path)
    has_secret = _has_secret(manifest_text)
    if has_secret and _restrict_output_file():
        notes.append("the manifest has a secret, so only you can read its file")
    elif has_secret:
        manifest_text = mask_secrets(manifest_text)
        notes.append("a secret is masked; to keep it in the manifest, redirect the output to a file: `> hpo.yaml`")
    typer.echo(manifest_text, nl=False)
    for note in notes:
        print_warning(f"note: {note}")


def _has_secret(manifest_text: str) -> bool:
    """Return whether `manifest_text` has a secret. From now on, all of its secrets are masked."""
    import yaml

    register_manifest(yaml.safe_load(manifest_text))
    return mask_secrets(manifest_text) != manifest_text


def _restrict_output_file() -> bool:
    """If stdout is a file, make it accessible only to its owner. Return whether that has succeeded."""
    descriptor = sys.stdout.fileno()
    with suppress_and_log(OSError):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.fchmod(descriptor, 0o600)
            return True
    return False


def _write_starter(starter_name: str) -> None:
    """Copy the files of starter `starter_name`, and the JSON Schema, into the working directory."""
    directory = files("hpo_cli.cli") / "starters" / starter_name
    text_by_name = {file.name: file.read_text(encoding="utf-8") for file in directory.iterdir() if file.is_file()}
    # The working directory often has the user's own train.py.
    if "train.py" in text_by_name and os.path.lexists("train.py"):
        text_by_name["hpo_starter.py"] = text_by_name.pop("train.py")
        text_by_name["hpo.yaml"] = text_by_name["hpo.yaml"].replace("train.py", "hpo_starter.py")
    for file_name in text_by_name:
        _require_absent(file_name)
    if not os.path.lexists(_SCHEMA_FILE_NAME):
        text_by_name[_SCHEMA_FILE_NAME] = render_json_schema()
    _create_files(text_by_name)
    print_output(f"Wrote {', '.join(sorted(text_by_name))}.\nNext: hpo run hpo.yaml")


def _require_absent(file_name: str) -> None:
    if os.path.lexists(file_name):
        raise UsageError(f"{file_name} is already here, and nothing is overwritten; move it, or use an empty directory")


def _create_files(text_by_name: dict[str, str], mode: int = 0o666) -> None:
    try:
        for file_name, text in text_by_name.items():
            with open(file_name, "x", encoding="utf-8", opener=partial(os.open, mode=mode)) as file:
                file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}; use another directory") from None
