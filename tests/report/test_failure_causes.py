"""Grouping failed trials by cause."""

import pytest

from hpo_cli.report.failure_causes import group_failures
from hpo_cli.store.run_dir import RunDirectory


@pytest.mark.slow
def test_grouping_ignores_sizes_but_not_codes(project):
    source = r"""
        import os, sys
        case, detail = sys.argv[1].split("-")
        if "confirm" in os.environ["HPO_TRIAL_DIR"]:
            sys.exit("only on a fresh seed")
        outputs = {"success": "loss=1", "cuda": f"CUDA error {detail}", "launch": f"{detail}Error: no\nlauncher failed"}
        print(outputs.get(case, detail))
        sys.exit({"success": 0, "other": 2}.get(case, 1))
    """
    cases = ["success-0", "memory-512", "memory-1024", "other-512", "cuda-2", "cuda-700", "launch-Key", "launch-Value"]
    project.run_experiment(
        source,
        engine="grid",
        trial={"command": "python -S train.py {case}"},
        search_space={"case": {"values": cases}},
        training={},
        confirm={"top": 1, "repeats": 2},
    )
    history = RunDirectory(project.path / "run").read_run().history
    groups = [[trial.name for trial in cause.trials] for cause in group_failures(history)]
    assert groups == [["1", "2"], ["confirm/0-0", "confirm/0-1"], ["3"], ["4"], ["5"], ["6"], ["7"]]
    assert "and 4 more, with 4 other causes" in project.last_process.stdout
