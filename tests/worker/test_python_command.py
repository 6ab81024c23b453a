"""Only a command line that a fork server can run exactly is recognized."""

import pytest

from hpo_cli.worker.python_command import PythonCommand, parse_python_command

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def script_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"train.py": "", "tool": "#!/env/bin/python3 -s\n", "job.sh": "#!/bin/sh\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("python3.12 -u -X dev train.py -m 1", (("python3.12", "-u", "-X", "dev"), "train.py", None, ["-m", "1"])),
        ("env/bin/python -m a.b c", (("env/bin/python",), None, "a.b", ["c"])),
        ("./tool fit", (("/env/bin/python3", "-s"), "./tool", None, ["fit"])),
    ],
)
def test_python_command_is_split(command_line, expected):
    assert parse_python_command(command_line.split(), "") == PythonCommand(*expected)


@pytest.mark.parametrize(
    "command_line",
    [
        "python",
        "python -c 1",
        "python -i train.py",
        "python -m",
        "python missing.py",
        "python .",
        "./job.sh",
        "./train.py",
    ],
)
def test_other_command_starts_cold(command_line):
    assert parse_python_command(command_line.split(), "") is None
