"""Fingerprints of inputs. An input is one file, or a group of data files written as `DIR/*.EXT` or `DIR/**/*.EXT`."""

import hashlib
import os
import re
import warnings
from collections.abc import Callable, Iterator

type ContentLocator = Callable[[str], str | None]
"""Returns where the user's version of a path is now, or None for a path that trials created."""

MAX_HASHED_BYTES = 5_000_000
"""A larger file is compared by its size and modification time."""
MAX_HASHED_GROUP_SIZE = 50
"""So are the files of a larger group."""
_GROUP = re.compile(r"(?P<directory>.*?)(?P<recursive>/\*\*)?/\*(?P<suffix>\.[^/*]*)?\Z", re.DOTALL)
_SUFFIX = re.compile(r"(?<=.)\.[A-Za-z]\w*\Z")


def get_suffix(name: str) -> str:
    """Return the extension of the file `name`, or nothing if it is a number, as in `part.00017`."""
    match = _SUFFIX.search(name)
    return match[0] if match else ""


def format_group(directory: str, suffix: str, is_recursive: bool = False) -> str:
    return f"{directory}/**/*{suffix}" if is_recursive else f"{directory}/*{suffix}"


def is_group(path: str) -> bool:
    return "*" in path and _GROUP.match(path) is not None and not os.path.lexists(path)


def compute_fingerprint(path: str, locate_content: ContentLocator = str) -> str | None:
    """Return the fingerprint of the input at the absolute `path`, or None if it does not exist."""
    if is_group(path):
        return _compute_group_fingerprint(path, locate_content)
    content_path = locate_content(path)
    if content_path is None or not os.path.isfile(content_path):
        return None
    try:
        status = os.stat(content_path)
        if status.st_size > MAX_HASHED_BYTES:
            return _hash_bytes(b"%d %d" % (status.st_size, status.st_mtime_ns))
        with open(content_path, "rb") as file:
            return compute_content_fingerprint(path, file.read())
    except OSError:
        return None


def compute_content_fingerprint(path: str, content: bytes) -> str:
    """Return the hash of `content`. For Python source, add a slash and the hash of its syntax tree."""
    if path.endswith(".py") and (normalized := _normalize_python(content)) is not None:
        return f"{_hash_bytes(content)}/{_hash_bytes(normalized)}"
    return _hash_bytes(content)


def are_equivalent(first_fingerprint: str, second_fingerprint: str) -> bool:
    """Return whether two versions of an input have the same bytes, or the same syntax tree."""
    return not set(first_fingerprint.split("/")).isdisjoint(second_fingerprint.split("/"))


def _hash_bytes(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _normalize_python(source: bytes) -> bytes | None:
    """Return `source` without its comments and layout, or None if it does not parse.

    Docstrings count as comments, unless the file uses `__doc__`, as a docopt script does.
    """
    import ast

    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
        for node in ast.walk(tree) if b"__doc__" not in source else ():
            is_definition = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
            if is_definition and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
                del node.body[0]  # type: ignore[attr-defined]
        return ast.unparse(tree).encode(errors="surrogatepass")
    except SyntaxError, ValueError, RecursionError:
        return None


def _compute_group_fingerprint(group: str, locate_content: ContentLocator) -> str | None:
    match = _GROUP.match(group)
    assert match
    directory = os.path.realpath(match["directory"])
    members = sorted(_iter_files(directory, match["suffix"] or "", bool(match["recursive"])))
    content_paths = {path: content_path for path in members if (content_path := locate_content(path))}
    if not content_paths:
        return None
    digest = hashlib.sha256()
    for path, content_path in content_paths.items():
        if len(content_paths) <= MAX_HASHED_GROUP_SIZE:
            member_fingerprint = compute_fingerprint(content_path)
        else:
            try:
                status = os.stat(content_path)
            except OSError:
                continue
            member_fingerprint = f"{status.st_size} {status.st_mtime_ns}"
        digest.update(os.fsencode(f"{path[len(directory) :]}\0{member_fingerprint}\0"))
    return digest.hexdigest()[:16]


def _iter_files(root: str, suffix: str, is_recursive: bool) -> Iterator[str]:
    for directory, _, names in os.walk(root, followlinks=True):
        yield from (f"{directory}/{name}" for name in names if get_suffix(name) == suffix)
        if not is_recursive:
            return
