"""`hpo list`."""

import json
import os
import re
import subprocess

import pytest

from helpers.blocked_run import kill_runner, start_blocked_run
from helpers.project import QUADRATIC_SOURCE
from helpers.saved_runs import copy_saved_runs
from hpo_cli.core.formatting import format_byte_size


def list_runs(project, *arguments):
    """Return the cells that `hpo list` prints, by column name and by run."""
    header, *rows = (re.split(r"  +", line) for line in project.run_cli("list", *arguments).stdout.splitlines())
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def test_row_describes_run(project):
    result = project.run_experiment(QUADRATIC_SOURCE, run_directory="runs/a")
    model_path = project.path / "runs/a/trials/0/model.bin"
    model_path.write_bytes(os.urandom(2_000_000))
    os.link(model_path, model_path.with_name("copy.bin"))
    (project.path / "data.bin").write_bytes(os.urandom(2_000_000))
    model_path.with_name("data.bin").symlink_to(project.path / "data.bin")

    row = list_runs(project)["runs/a"]
    assert row["status"] == "finished"
    assert row["trials"] == "6"
    assert row["best"] == f"loss {result.best.value:.5g}"
    assert re.fullmatch(r"\d+ (s|min)", row["age"])
    du_output = subprocess.check_output(["du", "-csB1", *(project.path / "runs/a").iterdir()])
    assert row["disk"] == format_byte_size(int(du_output.split()[-2]))


@pytest.mark.parametrize("format_name", ["format-1", "format-2"])
def test_saved_runs_list_as_they_report(project, format_name):
    copy_saved_runs(project, format_name)
    rows = list_runs(project, ".")
    reports = {
        path.name.partition(".")[0]: json.loads(path.read_text()) for path in project.path.glob("*.expected.json")
    }
    assert rows.keys() == reports.keys()
    for name, report in reports.items():
        assert rows[name]["status"] == report["status"], name
        assert (f"{report['best']['value']:.5g}" if report["best"] else "-") in rows[name]["best"], name


def test_corrupt_run_does_not_hide_others(project):
    copy_saved_runs(project, "format-2")
    journal_path = project.path / "search/journal.jsonl"
    journal_path.write_bytes(journal_path.read_bytes().replace(b'"worker":0', b'"worker":7', 1))
    rows = list_runs(project, ".")
    assert rows["search"]["status"] == "unreadable"
    assert rows["pbt"]["status"] == "finished"


@pytest.mark.slow
def test_nested_and_linked_runs_are_found(project):
    project.run_experiment(QUADRATIC_SOURCE, run_directory="runs/group/a")
    (project.path / "runs/latest").symlink_to("group/a")
    (project.path / "runs/cycle").symlink_to(".")
    assert list_runs(project).keys() == {"runs/group/a", "runs/latest"}
    assert list_runs(project, "runs/group/a").keys() == {"runs/group/a"}


@pytest.mark.slow
def test_status_follows_runner(project):
    runner = start_blocked_run(project, "2")
    assert list_runs(project, ".")["run"]["status"] == "running"
    kill_runner(runner)
    assert list_runs(project, ".")["run"]["status"] == "interrupted"


def test_missing_directory_is_an_error_only_if_named(project):
    assert "no runs under runs" in project.run_cli("list").stderr
    assert "typo is not a directory" in project.run_cli("list", "typo", exit_code=2).stderr
