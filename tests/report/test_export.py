"""The JSON, CSV and pandas exports."""

import csv
import io
import json

import pytest

from helpers.project import PBT_MANIFEST, SEARCH_MANIFEST, TRAINER_SOURCE
from helpers.simulation import LOSS_AND_SIZE_OBJECTIVES

TRADE_OFF_SOURCE = 'def objective(params):\n    return {"loss": abs(params["x"] - 4), "size": params["x"]}'
GRID_MANIFEST = SEARCH_MANIFEST | {"engine": "grid", "search_space": {"x": {"values": [1, 2, 3, 4, 5, 6]}}}
BEST_KEYS = {"trial", "value", "values", "params", "metrics", "dir", "checkpoint", "schedule", "test", "confirm"}
SEARCH_TRIAL_KEYS = {"trial", "status", "params", "value", "metrics", "steps", "seconds", "dir", "error"}
PBT_TRIAL_KEYS = {"member", "generation", "parent", "origin"}


def export_csv_rows(project, *options):
    return list(csv.DictReader(io.StringIO(project.run_cli("report", "run", "--csv", *options).stdout)))


@pytest.mark.slow
def test_json_has_documented_fields(project):
    project.run_experiment(TRAINER_SOURCE, PBT_MANIFEST)
    report = json.loads(project.run_cli("report", "run", "--json").stdout, parse_constant=pytest.fail)
    assert report["name"] == "hpo"
    assert report["engine"] == "pbt"
    assert report["status"] == "finished"
    assert report["baseline"] is None
    assert report["best"].keys() == BEST_KEYS
    assert [trial["trial"] for trial in report["trials"]] == list(range(20))
    for trial in report["trials"]:
        assert trial.keys() >= SEARCH_TRIAL_KEYS | PBT_TRIAL_KEYS
        assert trial["generation"] == trial["trial"] // 4
        assert trial["member"] == trial["trial"] % 4
    assert not (project.path / "run/report.html").exists()


@pytest.mark.slow
def test_user_text_is_escaped_in_terminal_and_csv(project):
    source = r"""
        def objective(params):
            assert params["=A1"] != "=1+1", "\x1b[2J[/red]"
            return {"loss": -1, "@x": 2}
    """
    space = {"=A1": {"values": ["[bold]", "=1+1", "-cmd"]}}
    project.run_experiment(source, engine="grid", name="[/red]", search_space=space)
    output = project.last_process.stderr + project.run_cli("report", "run").stdout
    assert "[/red] (grid)" in output
    assert '"[bold]"' in output
    assert "\\x1b[2J[/red]" in output
    assert "\x1b" not in output
    header, *rows = csv.reader(io.StringIO(project.run_cli("report", "run", "--csv").stdout))
    assert [row[header.index("params.=A1")] for row in rows] == ["[bold]", "'=1+1", "'-cmd"]
    assert [row[header.index("value")] for row in rows] == ["-1.0", "", "-1.0"]
    assert not any(cell.startswith(("=", "@")) for row in (header, *rows) for cell in row)


@pytest.mark.slow
def test_curves_include_every_report_and_repeat(project):
    source = """
        def objective(params):
            for step in range(1, 601 if params["x"] > 1 else 2):
                yield {"loss": 1 / step, "other": float("nan")}
    """
    trial = SEARCH_MANIFEST["trial"] | {"repeats": 2}
    result = project.run_experiment(source, engine="grid", search_space={"x": {"values": [1, 2]}}, trial=trial)
    expected = [(repeat, step, {"loss": 1 / step, "other": None}) for repeat in (0, 1) for step in range(1, 601)]
    assert [(report.repeat, report.step, report.metrics) for report in result.curves[1]] == expected

    json_curves = json.loads(project.run_cli("report", "run", "--json", "--curves").stdout)["curves"]
    assert json_curves == {str(number): list(map(vars, curve)) for number, curve in result.curves.items()}
    assert len(json_curves["0"]) == 2

    rows = export_csv_rows(project, "--curves")
    assert len(rows) == 1202
    assert float(rows[-1]["metrics.loss"]) == 1 / 600

    pytest.importorskip("pandas")
    assert list(result.to_pandas(curves=True).columns) == list(rows[0])
    assert result.to_pandas().set_index("params.x")["value"].to_dict() == {1: 1, 2: result.best.value}


@pytest.mark.slow
def test_outputs_include_pareto_front_and_feasibility(project):
    result = project.run_experiment(
        TRADE_OFF_SOURCE, GRID_MANIFEST, objective=LOSS_AND_SIZE_OBJECTIVES, constraints=["size >= 2"]
    )
    assert result.front == [3, 2, 1]
    assert result.best.trial == 2
    assert result.best.values == [1, 3]
    assert [trial.values for trial in result.trials[:2]] == [[3, 1], [2, 2]]
    assert [trial.feasible for trial in result.trials[:2]] == [False, True]
    assert "trial 0: loss 3, size 1 (infeasible)" in project.last_process.stderr
    assert "trial 1: loss 2, size 2 (on the Pareto front)" in project.last_process.stderr

    rows = export_csv_rows(project)[::4]
    assert [row["feasible"] for row in rows] == ["False", "True"]
    assert [row["front"] for row in rows] == ["False", "False"]
    assert [row["values.size"] for row in rows] == ["1.0", "5.0"]

    process = project.run_cli("best", "run", "--format", "value")
    assert process.stdout == "1.0 3.0\n"
    assert "3, 2, 1" in process.stderr
    assert "violates size >= 2" in project.run_cli("best", "run", "--trial", 0).stderr


@pytest.mark.slow
def test_infeasible_run_exports_no_best_trial(project):
    project.write_experiment(TRADE_OFF_SOURCE, GRID_MANIFEST, constraints=["size >= 9"])
    process = project.run_cli("run", "hpo.yaml", "--run-dir", "run", "--json", "--quiet", exit_code=1)
    report = json.loads(process.stdout)
    assert report["best"] is None
    assert report["front"] == []
    assert "trial 5" in process.stderr
    assert "trial 5" in project.run_cli("best", "run", exit_code=1).stderr
    assert project.load_result().best is None
