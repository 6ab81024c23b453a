"""Finds, copies and inspects the files of a command's PBT checkpoint."""

import glob
import os
import re
import shutil
import struct
import zipfile
from collections.abc import Collection, Iterator, Mapping

from hpo_cli.worker.errors import ManifestMismatchError
from hpo_cli.worker.processes import is_log_file

_SCANNED_BYTES = 1 << 20
"""How much is searched of each end of a file, and of each member of an archive."""
_MAX_SCANNED_FILES = 64
_TEXT_DIGITS = 10


def read_mtimes(directory: str) -> dict[str, int]:
    """Return the modification time of each file under `directory`, by its path."""
    mtimes = {}
    for root, _, names in os.walk(directory):
        for name in names:
            path = os.path.join(root, name)
            try:
                mtimes[path] = os.lstat(path).st_mtime_ns
            except FileNotFoundError:  # A background thread has renamed it.
                continue
    return mtimes


def list_saved_files(mtimes: Mapping[str, int], earlier_mtimes: Mapping[str, int]) -> list[str]:
    """Return the files, other than logs, that are new or changed in `mtimes`."""
    return sorted(path for path, _ in mtimes.items() - earlier_mtimes.items() if not is_log_file(path))


def generalize_numbers(path: str) -> str:
    """Return `path` with `*` for each number, so that it matches the same file of any step."""
    return re.sub(r"\*(?:[-_.]?\*)+", "*", re.sub(r"\d+", "*", path))


def expand_newest_match(argument: str, directory: str) -> str:
    """If `argument` ends with a path in `directory` that holds `*`, replace the path by its newest match."""
    prefix, separator, pattern = argument.partition(directory + os.sep)
    if "*" not in pattern:
        return argument
    closing_quote = "'" if prefix.endswith("'") and pattern.endswith("'") else ""  # As in an override for Hydra.
    pattern = pattern.removesuffix(closing_quote)
    escaped_pattern = "*".join(map(glob.escape, pattern.split("*")))
    matches = glob.glob(glob.escape(separator) + escaped_pattern)
    if not matches:
        raise ManifestMismatchError(
            f"nothing in the checkpoint matches {pattern}; it holds {describe_files(directory)}. "
            "Correct the path in trial.resume_args"
        )

    def get_sort_key(path: str) -> tuple[int, list[int]]:
        mtimes = read_mtimes(path).values() if os.path.isdir(path) else [os.lstat(path).st_mtime_ns]
        return max(mtimes, default=0), [int(number) for number in re.findall(r"\d+", path)]

    return prefix + max(matches, key=get_sort_key) + closing_quote


def describe_files(directory: str, max_count: int = 6) -> str:
    names = sorted(os.path.relpath(path, directory) for path in read_mtimes(directory))
    names.sort(key=is_log_file)
    return ", ".join(names[:max_count]) + (", ..." if len(names) > max_count else "")


def copy_checkpoint(source: str, destination: str, newest_files: Collection[str]) -> None:
    """Copy the directory `source`, without the earlier checkpoints that `newest_files` supersede.

    `newest_files` are relative to `source`. An entry is superseded if its path differs from one of theirs, or from one
    of their directories, only in its numbers.
    """
    newest_paths = set()
    for path in newest_files:
        while path:
            newest_paths.add(path)
            path = os.path.dirname(path)
    patterns = set(map(generalize_numbers, newest_paths))

    def list_superseded_names(directory: str, names: list[str]) -> list[str]:
        path_by_name = {name: os.path.relpath(os.path.join(directory, name), source) for name in names}
        return [
            name
            for name, path in path_by_name.items()
            if path not in newest_paths and generalize_numbers(path) in patterns
        ]

    shutil.copytree(source, destination, symlinks=True, ignore=list_superseded_names)


def find_stored_values(paths: Collection[str], values: Mapping[str, float]) -> set[str]:
    """Return the names of those `values` that the files at `paths` hold, as 64-bit floats or as text."""
    encodings = {name: _list_encodings(value) for name, value in values.items()}
    names = set()
    for chunk in _iter_chunks(sorted(paths)[:_MAX_SCANNED_FILES]) if values else ():
        names |= {name for name in encodings if any(encoding in chunk for encoding in encodings[name])}
    return names


def _list_encodings(value: float) -> list[bytes]:
    """Return the byte strings that reveal `value`, also after it has been rounded to 32 bits."""
    encodings = []
    for number in (value, *(struct.unpack("f", struct.pack("f", value)) if abs(value) < 1e38 else ())):
        encodings += [struct.pack("<d", number), struct.pack(">d", number)]
        digits = repr(abs(number)).partition("e")[0].lstrip("0.")
        if len(digits) >= _TEXT_DIGITS:
            encodings.append(digits[:_TEXT_DIGITS].encode())
    return encodings


def _iter_chunks(paths: Collection[str]) -> Iterator[bytes]:
    for path in filter(os.path.isfile, paths):
        try:
            with zipfile.ZipFile(path) as archive:
                members = [member for member in archive.infolist() if not member.filename.rpartition("/")[2].isdigit()]
                for member in members[:_MAX_SCANNED_FILES]:  # The members that torch numbers are its tensors.
                    with archive.open(member) as member_file:
                        yield member_file.read(_SCANNED_BYTES)
        except zipfile.BadZipFile, RuntimeError:
            with open(path, "rb") as file:
                yield file.read(_SCANNED_BYTES)
                file.seek(max(0, os.path.getsize(path) - _SCANNED_BYTES))
                yield file.read()
