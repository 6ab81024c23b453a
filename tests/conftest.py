"""Fixtures and Hypothesis settings for the whole test suite."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from helpers.project import REPOSITORY_ROOT, Project
from hpo_cli.core import secrets

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])


@pytest.fixture(scope="session", autouse=True)
def isolated_signing_key(tmp_path_factory):
    """Keep the key that signs run directories out of the user's real state directory."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def isolated_secret_registry(monkeypatch):
    """Keep one test's secrets from being masked in another's output."""
    monkeypatch.setattr(secrets, "_registry", secrets.SecretRegistry())


@pytest.fixture
def project(tmp_path):
    """Provide an empty project directory, and kill the processes that the test started in it."""
    project = Project(tmp_path)
    yield project
    project.kill_processes()


@pytest.fixture
def find_reference_data():
    """Provide a function that returns a path under `HPO_SHARED`, or skips the test if it is missing."""

    def find_path(name):
        path = Path(os.environ.get("HPO_SHARED", REPOSITORY_ROOT.parent / "shared")) / name
        if not path.exists():
            pytest.skip(f"needs {path}; set HPO_SHARED to the directory that contains {name}")
        return path

    return find_path
