"""Guesses how a script can be made to save and to resume. `pbt_script.py` runs each guess to find one that works."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hpo_cli.core.parameter import is_number
from hpo_cli.manifest.resolve import DEFAULT_GENERATION_COUNT
from hpo_cli.scaffolding.options import Channel, ScriptOption, Syntax
from hpo_cli.scaffolding.yaml_formatting import escape_braces
from hpo_cli.tracking.locations import is_within
from hpo_cli.worker.checkpoint_files import generalize_numbers
from hpo_cli.worker.processes import is_log_file

_RESUME_NAME_PATTERNS = (
    r"(?:auto_)?resume(?:_from|_training)?(?:_(?:checkpoint|ckpt|model))?(?:_(?:path|file|dir))?",
    r"(?:ckpt|checkpoint)(?:_?(?:path|file))?|(?:restore|continue|reload)(?:_\w+)?",
    r"load(?:_from)?(?:_(?:checkpoint|ckpt|model))?(?:_(?:path|file|dir))?|init_from|from_checkpoint|snapshot(?:_path)?",
)
"""In order of preference."""
_RESUME_WORDS = ("resume", "auto", "latest", "last")
_SAVE_SWITCH_PATTERN = re.compile(r"always_save\w*|save(?:_(?:model|checkpoints?|ckpts?|last|state))?|checkpointing")
_SAVE_PERIOD_PATTERN = re.compile(r"(?:save|ckpt|checkpoint)_(?:every|freq|frequency|interval|period)(?:_epochs?)?")
_CHECKPOINT_NAME_PATTERN = re.compile(
    r"(?i)ckpt|checkpoint|snapshot|\.(?:pt|pth|tar|bin|safetensors|pkl|pickle|npz|h5|keras|msgpack|joblib)\Z"
)
_DATA_PATH_PATTERN = re.compile(r"(?i)data|cache|vocab|tokeniz")
_MAX_FILE_CANDIDATES = 2
_MIN_DIRECTORY_FILE_COUNT = 2
_MIN_EVALUATED_EPOCHS = 6


class ResumeMethod(NamedTuple):
    option: ScriptOption | None
    """None if the script resumes by itself."""
    text: str
    """The template of the option's value, or the flag that it is."""
    is_in_place: bool
    """Whether the script loads from its output directory, which must then start as a copy."""


def has_trainer_strategies(options: Iterable[ScriptOption]) -> bool:
    """Return whether `options` are those of a Transformers `Trainer`, which also saves after a partial last period."""
    return {"eval_strategy", "save_strategy", "save_steps"} <= {option.normalized_name for option in options}


def choose_saving_values(options: Sequence[ScriptOption]) -> dict[ScriptOption, str]:
    """Return the values of those `options` that make the script save a checkpoint after every evaluation."""
    arguments = [option for option in options if option.channel is Channel.ARGUMENT]
    if has_trainer_strategies(arguments):
        return _choose_trainer_values({option.normalized_name: option for option in arguments})
    values = {}
    for option in arguments:
        name = option.normalized_name
        if option.default is False and _SAVE_SWITCH_PATTERN.fullmatch(name):
            values[option] = option.true_flag or "True"
        elif name == "checkpointing_steps" and not option.default:  # The convention of Accelerate's scripts.
            values[option] = "epoch"
        elif _SAVE_PERIOD_PATTERN.fullmatch(name) and not option.default and not isinstance(option.default, bool):
            values[option] = "1"
    return values


def _choose_trainer_values(option_by_name: Mapping[str, ScriptOption]) -> dict[ScriptOption, str]:
    """Keep the evaluations that the command asks for, or else ask for about a dozen, and save at each."""
    given = {name: option.default for name, option in option_by_name.items()}
    strategy = str(given["eval_strategy"]).lower().rpartition(".")[2]
    period = given.get("eval_steps") or given.get("logging_steps")
    if strategy not in ("epoch", "steps"):
        max_steps = given.get("max_steps") or 0
        has_many_epochs = max_steps <= 0 and (given.get("num_train_epochs") or 0) >= _MIN_EVALUATED_EPOCHS
        strategy = "epoch" if has_many_epochs else "steps"
        period = math.ceil(max_steps / DEFAULT_GENERATION_COUNT) if max_steps > 0 else 0.1  # A fraction of all steps.
    values = {"eval_strategy": strategy, "save_strategy": strategy, "save_total_limit": "1"}
    if strategy == "steps" and period:
        values |= dict.fromkeys(("eval_steps", "save_steps"), f"{period:.10g}")
    return {option_by_name[name]: text for name, text in values.items() if name in option_by_name}


def find_fixed_paths(written_paths: Iterable[str], read_paths: Iterable[str], cwd: str) -> list[str]:
    """Return `trial.checkpoint_paths` for the checkpoints among `written_paths`: their topmost paths with no input."""
    written = set(written_paths)
    input_paths = set(read_paths) - written
    fixed_paths = []
    for path in sorted(written):
        relative_path = os.path.relpath(path, cwd)
        if is_log_file(path) or "__pycache__" in path or not is_within(path, cwd):
            continue
        if _DATA_PATH_PATTERN.search(relative_path) or not _CHECKPOINT_NAME_PATTERN.search(relative_path):
            continue
        components = relative_path.split(os.sep)
        for length in range(1, len(components) + 1):
            if not any(is_within(other, os.path.join(cwd, *components[:length])) for other in input_paths):
                fixed_paths.append(os.path.join(*components[: length - 1], generalize_numbers(components[length - 1])))
                break
    return list(dict.fromkeys(fixed_paths))


def iter_resume_methods(options: Sequence[ScriptOption], file_sizes: Mapping[str, int]) -> Iterator[ResumeMethod]:
    """Yield ways to resume, most likely first. `file_sizes` has the files of the newest save, by relative path."""
    paths = [f"/{escape_braces(path)}".rstrip("/") for path in _rank_checkpoint_paths(file_sizes)]
    resume_options = [
        option
        for channel in (Channel.ARGUMENT, Channel.CONFIG, Channel.GLOBALS)
        for pattern in _RESUME_NAME_PATTERNS
        for option in options
        if re.fullmatch(pattern, option.normalized_name)
        and option.channel is channel
        and option.syntax is not Syntax.POSITIONAL
        and not is_number(option.default)
    ]
    for option in resume_options:
        for text in _list_switch_values(option):
            yield ResumeMethod(option, text, is_in_place=True)
        for path in paths if _takes_path(option) else ():
            yield ResumeMethod(option, "{load_dir}" + path, is_in_place=False)
    yield ResumeMethod(None, "", is_in_place=True)
    for option in resume_options[:1]:  # The script may save beside the file that it resumes from.
        if paths and _takes_path(option) and option.channel is Channel.ARGUMENT:
            yield ResumeMethod(option, "{checkpoint_dir}" + paths[0], is_in_place=True)


def _takes_path(option: ScriptOption) -> bool:
    return not (option.true_flag or option.choices or isinstance(option.default, bool))


def _list_switch_values(option: ScriptOption) -> list[str]:
    """Return the values of `option` that may make the script resume from its output directory."""
    is_boolean = option.true_flag or isinstance(option.default, bool)
    if option.channel is not Channel.ARGUMENT:
        return ["{load_dir}"] if is_boolean else []  # A constant that is empty, and so false, in a first interval.
    if is_boolean:
        return [option.true_flag or "True"]
    if option.choices:
        return [word for word in _RESUME_WORDS if word in option.choices]
    is_word = option.default and not re.search(r"[./]", str(option.default))  # Such as `scratch`.
    return ["resume"] if is_word else []


def _rank_checkpoint_paths(file_sizes: Mapping[str, int]) -> list[str]:
    """Return patterns for the files and directories that a resume option may take. The empty one is the root."""

    def get_sort_key(path: str) -> tuple[bool, bool, bool, int]:
        name = os.path.basename(path).lower()
        is_last = bool(re.search(r"last|latest", name))
        return not _CHECKPOINT_NAME_PATTERN.search(name), "best" in name, not is_last, -file_sizes[path]

    files = sorted(file_sizes, key=get_sort_key)[:_MAX_FILE_CANDIDATES]
    if not files:
        return []
    directory = os.path.dirname(files[0])
    sibling_count = sum(os.path.dirname(path) == directory for path in file_sizes)
    is_named_by_step = re.search(r"(?i)(?:checkpoint|ckpt|step|epoch|iter)\D?\d+\Z", directory)
    is_directory_first = is_named_by_step and sibling_count >= _MIN_DIRECTORY_FILE_COUNT
    paths = [directory, *files] if is_directory_first else [files[0], directory, *files[1:]]
    return list(dict.fromkeys(map(generalize_numbers, [*paths, ""])))
