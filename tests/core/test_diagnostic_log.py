"""The diagnostic log of `--verbose`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from helpers.project import QUADRATIC_SOURCE
from hpo_cli.core import diagnostic_log
from hpo_cli.core.diagnostic_log import LOG_PATH_VARIABLE, log_diagnostic, suppress_and_log
from hpo_cli.core.secrets import register_secrets


@pytest.fixture
def log_path(tmp_path, monkeypatch):
    path = tmp_path / "diagnostic.log"
    monkeypatch.setenv(LOG_PATH_VARIABLE, str(path))
    return path


def test_suppressed_error_is_logged_with_location(log_path):
    with suppress_and_log(OSError):
        raise PermissionError("read-only")
    assert re.search(r"test_diagnostic_log:\d+ ignored an error", log_path.read_text())
    assert "PermissionError: read-only" in log_path.read_text()


def test_unlisted_error_propagates(log_path):
    with pytest.raises(KeyError), suppress_and_log(OSError):
        raise KeyError("key")
    assert not log_path.exists()


def test_secrets_are_masked(log_path, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "inherited123")
    register_secrets(["registered123"])
    log_diagnostic("password=hunter2hunter2", OSError("inherited" + "123 registered" + "123"))
    assert log_path.read_text().endswith("password=***\nOSError: *** ***\n")


def test_unwritable_log_is_reported_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(LOG_PATH_VARIABLE, str(tmp_path / "missing/diagnostic.log"))
    log_diagnostic("first")
    log_diagnostic("second")
    assert capsys.readouterr().err.count("cannot open") == 1


def test_disabled_log_does_not_import_logging():
    script = f"import sys, {diagnostic_log.__name__} as log; log.log_diagnostic(''); print('logging' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.mark.extended
def test_verbose_run_logs_suppressed_errors(project, tmp_path_factory):
    project.run_experiment(QUADRATIC_SOURCE, training={"max_trials": 2})
    (project.path / "run/best.json").unlink()
    (project.path / "run/best.json").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path_factory.mktemp("logs"))}
    process = project.run_cli("run", "run", "--verbose", "--set", "training.max_trials=4", env=environment)
    log_text = Path(re.search(r"Diagnostic log: (.+)", process.stderr)[1]).read_text()
    assert "IsADirectoryError" in log_text
    assert "worker started" in log_text
