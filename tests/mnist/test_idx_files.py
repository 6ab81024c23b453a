"""Downloading, decompressing and validating MNIST's IDX files."""

import functools
import gzip
import http.server
import threading

import pytest

from hpo_cli.core.errors import HpoError
from hpo_cli.mnist import idx_files
from hpo_cli.mnist.data import load_split, prepare_dataset

LABELS_FILE_NAME = "train-labels-idx1-ubyte"
CORRUPTION_BY_NAME = {
    "truncated": lambda content: content[:-1],
    "header": lambda content: b"<htm" + content[4:],
    "last-byte": lambda content: content[:-1] + b"\x63",
    "empty": lambda content: b"",
}


def compress_file(path):
    """Replace the file at `path` with a gzip file, and return the new path."""
    compressed_path = path.with_suffix(".gz")
    compressed_path.write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    return compressed_path


@pytest.mark.parametrize("corruption", CORRUPTION_BY_NAME)
@pytest.mark.parametrize("is_compressed", [False, True])
def test_corrupt_file_error_names_path(blank_mnist, is_compressed, corruption):
    path = blank_mnist / LABELS_FILE_NAME
    if is_compressed:
        path = compress_file(path)
    prepare_dataset("full", blank_mnist)
    path.write_bytes(CORRUPTION_BY_NAME[corruption](path.read_bytes()))
    with pytest.raises(HpoError, match=f"{path} is corrupt.*Replace it"):
        prepare_dataset("full", blank_mnist)


def test_corrupt_cache_entry_is_rebuilt(blank_mnist):
    compress_file(blank_mnist / LABELS_FILE_NAME)
    prepare_dataset("full", blank_mnist)
    (cached_path,) = idx_files.get_cache_directory().rglob(f"{LABELS_FILE_NAME}*")
    cached_path.write_bytes(b"torn")
    assert len(load_split("val", "full", blank_mnist).labels) == 5000


@pytest.mark.slow
def test_offline_error_lists_alternatives():
    with pytest.raises(HpoError, match=r"(?s)lacks train-images.*refused.*data_dir.*data: sample"):
        prepare_dataset("full")
    download_directory = idx_files.get_cache_directory() / idx_files.RAW_SUBDIRECTORY
    assert {path.name for path in download_directory.iterdir()} <= {".lock"}


def test_slow_download_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(idx_files, "DOWNLOAD_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(HpoError, match=r"more than 0\.1 s"):
        prepare_dataset("full", tmp_path)


@pytest.mark.slow
def test_missing_files_are_downloaded(real_mnist, tmp_path, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=real_mnist / idx_files.RAW_SUBDIRECTORY)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HPO_MNIST_MIRROR", f"http://127.0.0.1:{server.server_port}")
        try:
            prepare_dataset("full", tmp_path / "new")
        finally:
            server.shutdown()
    assert load_split("test", "full", tmp_path / "new").labels[:5].tolist() == [7, 2, 1, 0, 4]
