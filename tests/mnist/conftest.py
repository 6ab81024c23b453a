"""Fixtures that isolate the MNIST tests from the network and the user's cache."""

import math
import socket
import struct

import pytest
import torch

from hpo_cli.mnist.idx_files import SHAPE_BY_FILE_NAME


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Use one thread, a private cache, and a mirror that refuses connections, so that no test reaches a real one."""
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with socket.socket() as refusing_socket:
        refusing_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HPO_MNIST_MIRROR", f"http://127.0.0.1:{refusing_socket.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield
    torch.set_num_threads(original_thread_count)


@pytest.fixture
def real_mnist(find_reference_data):
    """Provide the directory of the full MNIST files."""
    return find_reference_data("mnist")


@pytest.fixture
def blank_mnist(tmp_path):
    """Provide a directory that directly contains valid, uncompressed IDX files filled with zeros."""
    directory = tmp_path / "blank"
    directory.mkdir()
    for name, shape in SHAPE_BY_FILE_NAME.items():
        with (directory / name).open("wb") as file:
            file.write(struct.pack(f">{1 + len(shape)}I", 0x800 + len(shape), *shape))
            file.truncate(file.tell() + math.prod(shape))
    return directory
