"""`--version`, `--help` and shell completion."""

import os
import re

import pytest


def test_version_prints_release_number(project):
    assert re.fullmatch(r"hpo \d+\.\d+\.\d+\n", project.run_cli("--version").stdout)


@pytest.mark.parametrize("command", ["run", "validate", "report", "replay", "init", "schema"])
def test_help_includes_examples(project, command):
    assert re.search(rf"Examples:\n +hpo {command}", project.run_cli(command, "--help").stdout)


def test_bash_completion_lists_commands(project):
    variables = {"_HPO_COMPLETE": "complete_bash", "COMP_WORDS": "hpo re", "COMP_CWORD": "1"}
    assert project.run_cli(env=os.environ | variables).stdout.split() == ["report", "replay"]
