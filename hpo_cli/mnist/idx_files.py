"""Find, download, decompress and verify the four IDX files of MNIST, without importing torch."""

import gzip
import hashlib
import math
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hpo_cli.core.errors import HpoError

SHAPE_BY_FILE_NAME = {
    "train-images-idx3-ubyte": (60_000, 28, 28),
    "train-labels-idx1-ubyte": (60_000,),
    "t10k-images-idx3-ubyte": (10_000, 28, 28),
    "t10k-labels-idx1-ubyte": (10_000,),
}
RAW_SUBDIRECTORY = Path("MNIST", "raw")  # torchvision's layout
DOWNLOAD_TIMEOUT_SECONDS = 300.0

_IDX_UINT8_MAGIC = 0x800  # The magic number's low byte holds the number of dimensions.
_DOWNLOAD_SCRIPT = """
import os, socket, sys
from torchvision.datasets import MNIST

socket.setdefaulttimeout(20)
if mirror := os.environ.get("HPO_MNIST_MIRROR"):
    MNIST.mirrors = [mirror.rstrip("/") + "/"]
try:
    MNIST(sys.argv[1], download=True)
except Exception as error:
    sys.exit("\\n" + " ".join(str(error).split()))
"""


class _CorruptFileError(Exception):
    """An IDX file has the wrong size, header or labels."""


def get_cache_directory() -> Path:
    """Return the directory for decompressed copies, and for downloads if no `data_dir` is given."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hpo" / "mnist"


def open_full_dataset(data_dir: str | Path | None) -> list[NDArray[np.uint8]]:
    """Return read-only memory maps of the training images and labels, then the test images and labels.

    Each file may be in `data_dir` or in its MNIST/raw, gzipped or not. Only missing files are
    downloaded, from the URL in HPO_MNIST_MIRROR if that is set, and nothing else is written to
    `data_dir`. Raises HpoError with instructions.
    """
    root = Path(data_dir) if data_dir else get_cache_directory()
    arrays = []
    for file_name, shape in SHAPE_BY_FILE_NAME.items():
        path = _find_file(root, file_name) or _download_missing_files(root, file_name)
        arrays.append(_open_file(path, shape))
    return arrays


def _find_file(root: Path, file_name: str) -> Path | None:
    """Return the path of `file_name` under `root`, preferring an uncompressed file."""
    for suffix in ("", ".gz"):
        for directory in (root / RAW_SUBDIRECTORY, root):
            path = directory / (file_name + suffix)
            if os.path.isfile(path):
                return path
    return None


def _list_missing_files(root: Path) -> list[str]:
    return [file_name for file_name in SHAPE_BY_FILE_NAME if _find_file(root, file_name) is None]


def _open_file(path: Path, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    try:
        return _map_gzipped_file(path, shape) if path.suffix == ".gz" else _map_idx_file(path, shape)
    except (_CorruptFileError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise HpoError(
            f"The MNIST file {path} is corrupt: {error}. Replace it, or delete it to have it downloaded again."
        ) from None
    except OSError as error:
        raise HpoError(
            f"Cannot open the MNIST file {path}: {error}. It must be readable, and a compressed file needs "
            f"disk space in {get_cache_directory()}; set XDG_CACHE_HOME to use another directory."
        ) from None


def _map_idx_file(path: Path, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Verify that `path` is an IDX file of `shape`, and memory-map its data."""
    header = struct.pack(f">{1 + len(shape)}I", _IDX_UINT8_MAGIC + len(shape), *shape)
    actual_size = path.stat().st_size
    expected_size = len(header) + math.prod(shape)
    if actual_size != expected_size:
        raise _CorruptFileError(f"it holds {actual_size:,} bytes instead of {expected_size:,}")
    with path.open("rb") as file:
        if file.read(len(header)) != header:
            raise _CorruptFileError("its header is wrong")
    array = np.asarray(np.memmap(path, np.uint8, "r", offset=len(header), shape=shape))
    if array.ndim == 1 and array.max() > 9:
        raise _CorruptFileError("it has labels above 9")
    return array


def _map_gzipped_file(path: Path, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Decompress `path` into the cache unless it is already there, and memory-map that copy."""
    # The cache is content-addressed, so a copy is never used for a different or since corrupted file.
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    cached_path = get_cache_directory() / "unpacked" / f"{path.stem}-{digest}"
    with suppress(FileNotFoundError, _CorruptFileError):
        return _map_idx_file(cached_path, shape)
    with _open_staging_directory(cached_path.parent) as staging_directory:
        with suppress(FileNotFoundError, _CorruptFileError):
            return _map_idx_file(cached_path, shape)  # Another process created it while holding the lock.
        staged_path = staging_directory / cached_path.name
        with gzip.open(path) as compressed_file, staged_path.open("wb") as staged_file:
            shutil.copyfileobj(compressed_file, staged_file)
        _map_idx_file(staged_path, shape)  # Verify the copy before publishing it.
        staged_path.replace(cached_path)
    return _map_idx_file(cached_path, shape)


def _download_missing_files(root: Path, file_name: str) -> Path:
    """Download every file that `root` lacks, and return the path of `file_name`."""
    raw_directory = root / RAW_SUBDIRECTORY
    try:
        with _open_staging_directory(raw_directory) as staging_directory:
            if existing_path := _find_file(root, file_name):
                return existing_path
            # A subprocess keeps torch out of this process, and provides the timeout that torchvision lacks.
            command = [sys.executable, "-P", "-c", _DOWNLOAD_SCRIPT, str(staging_directory)]
            process = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=DOWNLOAD_TIMEOUT_SECONDS
            )
            if process.returncode == 0:
                for missing_name in _list_missing_files(root):
                    (staging_directory / RAW_SUBDIRECTORY / missing_name).replace(raw_directory / missing_name)
                return raw_directory / file_name
            last_error_line = process.stderr.strip().rpartition("\n")[2]
            reason = last_error_line or f"exit status {process.returncode}"
    except subprocess.TimeoutExpired:
        reason = f"it took more than {DOWNLOAD_TIMEOUT_SECONDS:g} s"
    except OSError as error:
        reason = str(error)
    missing_names = ", ".join(_list_missing_files(root))
    raise HpoError(
        f"data: full needs the MNIST files, but {root} lacks {missing_names} and the download failed ({reason}).\n"
        "Put the files there, as they are or as .gz, or set trial.args.data_dir to a directory that has them, "
        "or connect to the network. Or set data: sample to use the 5,000 digits that come with hpo."
    )


@contextmanager
def _open_staging_directory(directory: Path) -> Iterator[Path]:
    """Lock `directory`, and yield a temporary subdirectory from which files can be renamed atomically."""
    from filelock import FileLock  # This is slow to import, and not needed once the files exist.

    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(directory / ".lock"), tempfile.TemporaryDirectory(dir=directory, prefix=".partial-") as path:
        yield Path(path)
