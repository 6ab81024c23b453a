"""Finds the options that say where a script writes, and gives each a path inside `{trial_dir}`."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import PurePath

from hpo_cli.scaffolding.options import Channel, ScriptOption, Syntax
from hpo_cli.tracking.locations import is_within

_OUTPUT_NAME_PATTERN = re.compile(
    r"(?:(?:out|output|outputs|save|saving|log|logs|logging|ckpt|chkpt|checkpoint|checkpoints|result|results|exp|experiment"
    r"|work|run|runs|tb|tensorboard|default_root|artifact|artifacts|metrics|history|export)"
    r"_?(?:dir|directory|path|folder|file|root|to)"
    r"|out|output|logdir|tensorboard_log|save|save_as|model_out|project)"
)
_POSSIBLE_INPUT_PATTERN = re.compile(r"(?:ch?kpt|checkpoint)s?_?(?:path|file)|project")
"""These may name a checkpoint to load, or an experiment tracker's project. They are outputs only if written."""
_PATH_SECTIONS = ("path", "paths", "dir", "dirs", "directories")
_PATH_NAME_PATTERN = re.compile(r"dir|path|folder|file|root|out|save|log|ckpt|checkpoint|model")
_SHARED_NAME_PATTERN = re.compile(r"data|cache|download|corpus|vocab|tokenizer|pretrained|resume|load")
"""Trials share what a script downloads or preprocesses."""


def _has_suffix(path: str) -> bool:
    return bool(re.search(r"\.[A-Za-z]\w{0,10}\Z", path))


class OutputFinder:
    """Classifies options by what the script did under them: the `read_paths` and `written_paths` of a try in `cwd`."""

    def __init__(self, cwd: str, read_paths: Collection[str], written_paths: Collection[str]) -> None:
        self._cwd = os.path.realpath(cwd)
        self._written_paths = written_paths
        self._input_paths = set(read_paths) - set(written_paths)

    def find_outputs(self, options: Iterable[ScriptOption]) -> list[ScriptOption]:
        """Return the `options` that are output paths. Of several with one name, the first overrides the others."""
        outputs: list[ScriptOption] = []
        for option in filter(self._is_output, options):
            is_shadowed = any(
                other.normalized_name == option.normalized_name
                and other.channel is not option.channel
                and other.default is not None
                for other in outputs
            )
            if not is_shadowed:
                outputs.append(option)
        return outputs

    def has_read_earlier_output(self, option: ScriptOption) -> bool:
        """Return whether the script read a file that was under the output `option` before, as when it resumes."""
        path = self._resolve_path(option)
        return bool(path) and path != self._cwd and any(is_within(other, path) for other in self._input_paths)

    def build_trial_path(self, option: ScriptOption, directory: str) -> str:
        """Return the path in `directory` that replaces the value of the output `option`."""
        text = option.default or ""
        name = option.normalized_name
        path = self._resolve_path(option)
        is_directory = name.endswith(("dir", "directory", "folder", "root")) or text.endswith("/")
        is_directory &= not (path in self._written_paths and _has_suffix(text))
        is_directory |= any(other.startswith(f"{path}/") for other in self._written_paths if path)
        is_file = _has_suffix(text) or name.endswith("file") or os.path.isfile(path)
        if is_file and not is_directory:
            return f"{{trial_dir}}/{PurePath(text).name or name}"
        return f"{directory}/" if text.endswith("/") else directory

    def _resolve_path(self, option: ScriptOption) -> str:
        if not option.default:
            return ""
        return os.path.realpath(os.path.join(self._cwd, os.path.expanduser(option.default)))

    def _is_output(self, option: ScriptOption) -> bool:
        name = option.normalized_name
        if any(section in _PATH_SECTIONS for section in option.name_components[-2:-1]) and "_" not in name:
            name += "_dir"  # As in `paths.log`.
        text = option.default
        if option.true_flag or option.choices or not isinstance(text, str | None) or option.source == "literals":
            return False
        if re.search(r"[\0<>{}%]|://", text or "") or (option.syntax is Syntax.POSITIONAL and not option.is_given):
            return False
        path = self._resolve_path(option)
        is_written = bool(path) and any(is_within(other, path) for other in self._written_paths)
        if _OUTPUT_NAME_PATTERN.fullmatch(name) and not _POSSIBLE_INPUT_PATTERN.fullmatch(name):
            # An unset option in a config is seldom meant to be set, and would turn on saving or logging.
            return option.channel is Channel.ARGUMENT or is_written or (option.channel is Channel.CONFIG and bool(text))
        is_own_path = is_written and not is_within(self._cwd, path) and not self.has_read_earlier_output(option)
        is_path_name = _PATH_NAME_PATTERN.search(name) or name == "project"
        return is_own_path and bool(is_path_name) and not _SHARED_NAME_PATTERN.search(name)
