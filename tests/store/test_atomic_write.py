"""Atomic replacement of a file."""

import pytest

from hpo_cli.store.atomic_write import write_atomically

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("is_durable", [False, True])
def test_open_reader_keeps_old_contents(tmp_path, is_durable):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with path.open("rb") as reader:
        write_atomically(path, b"new", is_durable=is_durable)
        assert reader.read() == b"old"
    assert path.read_bytes() == b"new"


def test_mode_is_applied(tmp_path):
    write_atomically(tmp_path / "file", b"secret", mode=0o600)
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_failed_write_removes_temporary_file(tmp_path):
    (tmp_path / "directory").mkdir()
    with pytest.raises(IsADirectoryError):
        write_atomically(tmp_path / "directory", b"data")
    assert [path.name for path in tmp_path.iterdir()] == ["directory"]
