"""The report page of each kind of run: PBT, multi-objective, compared, live, empty, large, and with unsafe text."""

import os
from datetime import UTC, datetime

import pytest

from helpers.browser import PHONE_DEVICE, find_figure, get_figure_titles, get_mark_positions
from helpers.project import PBT_MANIFEST, QUADRATIC_SOURCE, TRAINER_SOURCE, UNIT_RANGE, replace_text, wait_until
from helpers.simulation import ERROR_AND_SIZE_OBJECTIVES
from hpo_cli.report.analysis import analyze_run
from hpo_cli.report.page import document
from hpo_cli.report.result import summarize_run
from hpo_cli.store.run_dir import RunDirectory

MARKUP = "</script><!--<img src=x onerror=alert(1)><b>[/red]%{x}"


def generate_report(project):
    project.run_cli("report", "run")
    return project.path / "run/report.html"


@pytest.mark.slow
def test_pbt_page_shows_full_schedule(project, open_page):
    source = replace_text(
        TRAINER_SOURCE, 'self.state["w"] ** 2, "intervals"', 'random.random() - len(self.state["lrs"]), "intervals"'
    )
    result = project.run_experiment(
        source,
        PBT_MANIFEST,
        selection_strategy={"strategy": "multi_frequency", "evolution_frequency_ratios": [1, 2]},
        training={"pop_size": 8, "max_steps": 12, "evo_steps": 1},
    )
    page = open_page(generate_report(project), PHONE_DEVICE)
    expected_titles = {"Fitness of every member", "Final ranking", "Lineage", "lr", "Worker timeline"}
    assert expected_titles < set(get_figure_titles(page))

    legend = find_figure(page, "Lineage").inner_text()
    origins = {trial.origin for trial in result.trials} - {"sampled"}
    assert "clone" in origins
    for label in (*origins, "subpopulation 1", "winner's ancestry"):
        assert label in legend

    assert len(get_mark_positions(find_figure(page, "lr"), "winner's schedule")) == 12
    learning_rates = {f"{entry['params']['lr']:.4g}" for entry in result.best.schedule}
    assert set(page.locator(".winner td:last-child").all_inner_texts()) == learning_rates
    assert page.locator(".winner .sideways").evaluate("box => box.scrollHeight <= box.clientHeight")

    page.locator(".winner h2 button").click()
    page.locator("dialog .links button").last.click()
    assert page.inner_text("#trial-name") == f"Trial {result.trials[result.best.trial].parent}"


@pytest.mark.slow
def test_pareto_chart_marks_front_and_infeasible(project, open_page):
    result = project.run_experiment(
        "def objective(params): return {'error': 1 - params['x'] + params['y'], 'size': params['x']}",
        objective=ERROR_AND_SIZE_OBJECTIVES,
        constraints=["size <= 0.7"],
        search_space={"x": UNIT_RANGE, "y": UNIT_RANGE},
        training={"max_trials": 24},
    )
    infeasible_count = sum(trial.params["x"] > 0.7 for trial in result.trials)
    assert len(result.front) > 1
    assert infeasible_count > 0
    page = open_page(generate_report(project))
    chart = find_figure(page, "Pareto front")
    assert len(get_mark_positions(chart, "Pareto-optimal", "most balanced")) == len(result.front)
    assert len(get_mark_positions(chart, "infeasible")) == infeasible_count

    x, y = max(get_mark_positions(chart, "Pareto-optimal"))
    chart.locator(".chart").click(position={"x": x, "y": y})
    expected_number = max(set(result.front) - {result.best.trial}, key=lambda number: result.trials[number].params["x"])
    assert page.inner_text("#trial-name") == f"Trial {expected_number}"
    importance_titles = page.locator(".importance h3").all_inner_texts()
    assert importance_titles == ["Parameter importance for error", "Parameter importance for size"]


@pytest.mark.slow
def test_comparison_page_shows_verdict_and_budget(project, open_page):
    project.run_experiment(QUADRATIC_SOURCE)
    project.run_experiment(QUADRATIC_SOURCE, run_directory="other", seed=1, training={"max_trials": 12})
    project.run_cli("report", "run", "other")
    page = open_page(project.path / "run/comparison.html", PHONE_DEVICE)
    assert "too close to call" in page.inner_text(".verdict")
    assert "training.max_trials" in page.inner_text("main")
    assert page.locator("figure", has_text="common budget").count() == 3
    assert len(get_mark_positions(find_figure(page, "Best so far, by trials"), "run", "other")) == 2


@pytest.mark.slow
def test_live_page_shows_progress(project, open_page):
    source = """
        import time
        def objective(params):
            for loss, seconds in ((9, 0.2), (8, 0.2), (7.25, 600)):
                yield loss
                time.sleep(seconds)
    """
    project.write_experiment(source)
    project.start_cli()
    journal_path = project.path / "run/journal.jsonl"
    wait_until(lambda: journal_path.exists() and b",7.25]" in journal_path.read_bytes())
    start_time = datetime.now(UTC).replace(microsecond=0)
    assert "7.25" in project.run_cli("report", "run").stdout
    page = open_page(project.path / "run/report.html")
    assert start_time <= datetime.fromisoformat(page.get_attribute("time", "datetime")) <= datetime.now(UTC)
    assert "0 of 6 trials" in page.inner_text("#progress")
    assert "at step 3, with loss 7.25" in page.inner_text("#progress")
    running_curve = find_figure(page, "Learning curves").locator('.chart [data-name="running"]')
    assert running_curve.get_attribute("d").count("L") == 2


@pytest.mark.slow
def test_page_handles_single_empty_and_failed_runs(project, open_page):
    project.run_experiment(QUADRATIC_SOURCE, training={"max_trials": 1})
    assert "Too little data" in open_page(generate_report(project), PHONE_DEVICE).inner_text("main")

    journal_path = project.path / "run/journal.jsonl"
    journal_path.write_bytes(journal_path.read_bytes().splitlines(keepends=True)[0])
    assert "No trial has succeeded" in open_page(generate_report(project)).inner_text("main")

    project.run_experiment("def objective(params): raise KeyError(params['x'])", exit_code=1)
    assert "6 trials KeyError" in open_page(generate_report(project)).inner_text("#failures summary")


@pytest.mark.slow
def test_page_handles_many_parameters_and_extreme_values(project, open_page):
    source = "import sys\ndef objective(params): return sys.float_info.max * (2 * params['p0'] - 1)"
    project.run_experiment(source, search_space={f"p{index}": UNIT_RANGE for index in range(50)})
    page = open_page(generate_report(project))
    assert len(get_figure_titles(page)) == 54
    assert "Leaves out 40 parameters" in find_figure(page, "Parallel coordinates").inner_text()
    assert len(get_mark_positions(find_figure(page, "p0"), "completed", "winner")) == 6


@pytest.mark.slow
def test_page_truncates_to_data_budget(project, open_page, monkeypatch):
    source = r"""
        def objective(params):
            print("line\n" * 99)
            yield from (params["x"] + 1 / step for step in range(1, 60))
    """
    project.run_experiment(source, training={"max_trials": 300})
    monkeypatch.setattr(document, "_DATA_BUDGET_BYTES", 150_000)
    run = RunDirectory(project.path / "run").read_run()
    document.write_report(run, summarize_run(run), analyze_run(run))
    page = open_page(run.directory.report_path)
    assert len(page.text_content("#data").encode()) < 151_000
    assert "Shows 200 of 300 trials" in find_figure(page, "Learning curves").inner_text()
    for rank, is_truncated in ((0, False), (60, True)):
        page.fill("#search", f"#{run.history.get_top_trials(300)[rank].number}")
        page.locator("#trials tbody button").click()
        assert ("only some of this trial's reports" in page.inner_text("dialog")) == is_truncated
        page.keyboard.press("Escape")


@pytest.mark.extended
def test_page_escapes_user_text(project, open_page):
    source = f"""
        def objective(params):
            print({MARKUP!r})
            assert params['x'] < 0.7, {MARKUP!r}
            yield from [{{{MARKUP!r}: params['x'], '__proto__': 1}}] * 2
    """
    project.run_experiment(
        source,
        name=MARKUP,
        search_space={"x": UNIT_RANGE, MARKUP: {"values": [MARKUP, "<b>b</b>"]}},
        objective={"metric": MARKUP, "goal": "minimize"},
        training={"max_trials": 20},
    )
    page = open_page(generate_report(project))
    for selector in ("h1", "#failures summary", "#trials thead", ".axis-name"):
        assert MARKUP in page.inner_text(selector), selector
    assert "<b>b</b>" in page.locator(".chart text").all_text_contents()
    page.locator("#trials tbody button").first.click()
    assert page.inner_text(".log") == MARKUP
    assert page.locator("dialog h3", has_text="__proto__").count() == 1
    assert page.locator("img").count() == 0


@pytest.mark.extended
def test_page_masks_secrets_in_logs(project, open_page):
    source = """
        import os, sys
        print(sys.argv[2], os.environ["TRIAL_TOKEN"], os.environ["INHERITED_API_KEY"], "password=hunter2hunter2")
        print("." * 395, sys.argv[2])
        print("loss=1")
    """
    trial = {"command": "python -S train.py --api-key SECRET111 {args}", "env": {"TRIAL_TOKEN": "SECRET222"}}
    project.write_experiment(source, trial=trial, training={"max_trials": 1})
    environment = os.environ | {"INHERITED_API_KEY": "SECRET333"}
    project.run_cli("run", "hpo.yaml", "--run-dir", "run", env=environment)
    project.run_cli("report", "run", env=environment)
    report_path = project.path / "run/report.html"
    assert "SECR" not in report_path.read_text()
    assert "hunter2" not in report_path.read_text()
    page = open_page(report_path)
    page.locator("#trials tbody button").click()
    assert page.inner_text(".log").startswith("*** *** *** password=***")
