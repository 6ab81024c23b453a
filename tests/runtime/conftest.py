import functools

import pytest

from helpers.forking import install_libraries


@pytest.fixture
def install(tmp_path_factory, monkeypatch):
    """Provide a function that installs libraries, given their sources by name. `a___b` is the file `a/b.py`."""
    return functools.partial(install_libraries, tmp_path_factory, monkeypatch)
