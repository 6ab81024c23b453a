"""Interacting with the report page of a search in Chromium."""

import shlex
import subprocess

import pytest

from helpers.browser import (
    PHONE_DEVICE,
    add_filter,
    drag_mouse,
    find_figure,
    get_figure_titles,
    get_listed_trial_numbers,
    get_mark_positions,
)
from helpers.project import UNIT_RANGE, Project

DROPOUT = "model.encoder.attention_dropout"
HEADS = "model.encoder.attention_heads"
SCRIPT_SOURCE = """
import random, sys
options = dict(argument[2:].split("=") for argument in sys.argv[1:])
x = float(options["model.encoder.attention_dropout"])
kind = options["kind"]
if kind == "bad":
    print(f"aborted at {x}")
    sys.exit(3 if x < 0.5 else 4)
for epoch in range(1, 5):
    print(f"epoch {epoch} loss={(x - 0.3) ** 2 + 1 / epoch + 1000 * (x > 0.96)} size={100 * x + epoch}")
print("goodbye from", kind)
"""


@pytest.fixture(scope="module")
def search_project(tmp_path_factory):
    """Provide a project with a finished search of 32 trials and its report page."""
    project = Project(tmp_path_factory.mktemp("search"))
    space = {
        DROPOUT: UNIT_RANGE | {"default": 0.99},
        HEADS: {"values": [2, 4], "default": 2},
        "kind": {"values": ["plain", "fancy", "rare", "bad"], "default": "plain"},
    }
    trial = {"command": "python -S train.py {args} --out={trial_dir}"}
    project.run_experiment(
        SCRIPT_SOURCE, trial=trial, search_space=space, training={"max_trials": 32}, confirm={"top": 1}
    )
    project.run_cli("report", "run")
    return project


@pytest.fixture(scope="module")
def result(search_project):
    return search_project.load_result()


@pytest.fixture
def report_path(search_project):
    return search_project.path / "run/report.html"


@pytest.fixture
def page(report_path, open_page):
    return open_page(report_path)


def assert_selection(page, result, predicate):
    """Assert that the table and the charts of `page` show exactly the trials of `result` that satisfy `predicate`."""
    expected = [trial.trial for trial in result.trials if predicate(trial)]
    assert 0 < len(expected) <= 25, "the selection must fit on one page of the table"
    assert sorted(get_listed_trial_numbers(page)) == expected
    assert page.inner_text("#selected") == f"{len(expected)} of 32 trials"
    series_by_title = {
        "Worker timeline": ("completed", "failed", "winner"),
        "Parallel coordinates": ("failed", "worse half", "better half", "best tenth", "winner"),
        "Best so far": ("completed", "failed", "winner"),
    }
    for title, series_names in series_by_title.items():
        assert len(get_mark_positions(find_figure(page, title), *series_names)) == len(expected), title


def get_filter_range(page, column):
    return [float(page.get_by_label(f"{column} {bound}").input_value()) for bound in ("from", "to")]


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def swipe_up(session, element):
    """Swipe 150 pixels up from the middle of `element`, through the DevTools `session`."""
    box = element.bounding_box()
    start_y = box["y"] + box["height"] / 2
    session.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [{"x": 180, "y": start_y}]})
    for distance in range(30, 151, 30):
        touch_points = [{"x": 180, "y": start_y - distance}]
        session.send("Input.dispatchTouchEvent", {"type": "touchMove", "touchPoints": touch_points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


@pytest.mark.extended
def test_page_shows_winner_and_figures(page, result):
    assert f"Winner: trial {result.best.trial}" in page.inner_text(".winner")
    titles = get_figure_titles(page)
    assert titles[:4] == ["Best so far", "Learning curves", "Any two columns", "Parallel coordinates"]
    assert sorted(titles[4:]) == ["Worker timeline", "kind", DROPOUT, HEADS]
    assert {DROPOUT, HEADS} < set(page.locator(".axis b").all_inner_texts())


@pytest.mark.slow
def test_table_sorts_and_paginates(page):
    for expected_first_trial in (0, 31):
        page.locator("#trials th").first.click()
        assert get_listed_trial_numbers(page)[0] == expected_first_trial
    page.locator("#trials").get_by_text("Next").click()
    assert get_listed_trial_numbers(page) == [6, 5, 4, 3, 2, 1, 0]


@pytest.mark.slow
def test_row_opens_details_with_runnable_command(page, result, search_project):
    trial = result.trials[get_listed_trial_numbers(page)[3]]
    page.locator("#trials tbody tr").nth(3).locator("td").nth(2).click()
    dialog = page.locator("dialog")
    assert f"Trial {trial.trial}" in dialog.inner_text()
    assert repr(trial.params[DROPOUT]) in dialog.inner_text()
    assert dialog.locator("figure h3").all_inner_texts() == ["loss", "size"]
    assert dialog.locator(".series.dot").last.get_attribute("d").count("M") == 4
    assert dialog.locator(".log").inner_text().endswith(f"goodbye from {trial.params['kind']}")
    command = dialog.locator(".copyable pre").first.inner_text()
    assert f"loss={trial.value}" in subprocess.check_output(command, shell=True, cwd=search_project.path, text=True)
    assert shlex.split(dialog.locator(".copyable pre").last.inner_text())[-2:] == ["--trial", str(trial.trial)]


@pytest.mark.slow
def test_log_text_is_selectable(page):
    page.locator("#trials tbody button").first.click()
    drag_mouse(page, page.locator("dialog .log"), (0.05, 0.3), (0.9, 0.7))
    assert "loss=" in page.evaluate("getSelection().toString()")


@pytest.mark.slow
def test_point_opens_details_and_reruns(page, result):
    chart = find_figure(page, DROPOUT)
    ((x, y),) = get_mark_positions(chart, "winner")
    chart.locator(".chart").click(position={"x": x, "y": y})
    assert page.inner_text("#trial-name").startswith(f"Trial {result.best.trial} ")
    rerun_name = f"confirm/{result.best.trial}-2"
    page.get_by_role("button", name=rerun_name).click()
    assert "goodbye" in page.inner_text(".log")
    assert f"run/{rerun_name}" in page.inner_text("dialog")


@pytest.mark.slow
def test_filters_select_trials(page, result):
    page.fill("#search", "GOODBYE rare")
    assert_selection(page, result, lambda trial: trial.params["kind"] == "rare")
    page.fill("#search", "#1")
    assert get_listed_trial_numbers(page) == [1]

    page.click("#clear")
    page.get_by_label("completed").uncheck()
    assert_selection(page, result, lambda trial: trial.status == "failed")

    page.click("#clear")
    add_filter(page, "kind").get_by_label("plain").uncheck()
    add_filter(page, "size").get_by_label("size to").fill("60")
    assert_selection(
        page, result, lambda trial: trial.params["kind"] != "plain" and trial.metrics.get("size", 99) <= 60
    )

    page.fill("#search", "no such words")
    assert get_listed_trial_numbers(page) == []
    assert "Nothing to show" in find_figure(page, "Best so far").inner_text()


@pytest.mark.slow
def test_axis_brush_selects_and_click_clears(page, result):
    def find_axis_track(name):
        return page.locator(".axis").filter(has_text=name).locator(".track")

    drag_mouse(page, find_axis_track(DROPOUT), (0.5, 0.8), (0.5, 0.3))
    low, high = get_filter_range(page, DROPOUT)
    assert low == pytest.approx(0.2, abs=0.06)
    assert high == pytest.approx(0.7, abs=0.06)
    assert not page.is_visible("dialog")
    drag_mouse(page, find_axis_track(HEADS), (0.5, 0.1), (0.5, 0.45))
    assert_selection(page, result, lambda trial: low <= trial.params[DROPOUT] <= high and trial.params[HEADS] == 4)
    find_axis_track(DROPOUT).click()
    assert_selection(page, result, lambda trial: trial.params[HEADS] == 4)


@pytest.mark.slow
def test_box_brush_selects_enclosed_trials(page, result):
    drag_mouse(page, find_figure(page, "Best so far").locator(".chart"), (0.2, 0.045), (0.6, 0.97))
    low, high = get_filter_range(page, "trial")
    assert_selection(page, result, lambda trial: low <= trial.trial <= high and (trial.value or 9) < 9)


@pytest.mark.slow
def test_metric_is_selectable_as_column_or_axis(page, result):
    for selector, label in (("#trials", "Columns"), ("#wide-charts", "Axes")):
        page.locator(selector).get_by_text(label, exact=True).click()
        page.locator(selector).get_by_label("size").check()
    assert page.locator(".axis b").last.inner_text() == "size"
    assert page.locator("#trials tbody td:last-child").first.inner_text() == f"{result.best.metrics['size']:.5g}"
    for title, menu_label in (("Any two columns", "Y axis"), ("Learning curves", "Metric")):
        find_figure(page, title).get_by_label(menu_label, exact=True).select_option("size")
        assert find_figure(page, title).locator(".axis-name").first.inner_text() == "size"
        assert "100" in find_figure(page, title).locator("text").all_text_contents()


@pytest.mark.slow
def test_charts_disclose_omitted_trials(page, result):
    chart = find_figure(page, "Best so far")
    diverged_count = sum((trial.value or 0) > 9 for trial in result.trials)
    assert f"zoomed past the worst values, of {diverged_count} trial" in chart.inner_text()
    chart.get_by_text("Show all").click()
    assert "1000" in chart.locator("text").all_text_contents()
    assert "zoomed" not in chart.inner_text()
    failed_count = sum(trial.status == "failed" for trial in result.trials)
    assert f"Leaves out {failed_count} trials with no curve" in find_figure(page, "Learning curves").inner_text()


@pytest.mark.slow
def test_failure_cause_selects_its_trials(page, result):
    assert page.locator("#failures details").count() == 2
    cause = page.locator("#failures details").filter(has_text="code 4")
    cause.locator("summary").click()
    cause.get_by_text("Select these trials").click()
    assert_selection(page, result, lambda trial: "code 4" in (trial.error or ""))
    page.locator("#trials tbody button").first.click()
    assert "exited with code 4: aborted" in page.inner_text("dialog")


@pytest.mark.slow
def test_keyboard_opens_trials_and_copies_params(report_path, result, open_page):
    page = open_page(report_path, permissions=["clipboard-read", "clipboard-write"])
    press_keys(page, "Tab", "Enter")
    assert page.inner_text("#trial-name").startswith(f"Trial {result.best.trial} ")
    press_keys(page, "Escape", "Tab", "Enter")
    page.get_by_text("Copied").wait_for()
    assert f"{DROPOUT}: {result.best.params[DROPOUT]}" in page.evaluate("navigator.clipboard.readText()")
    find_figure(page, "Worker timeline").locator(".chart").focus()
    press_keys(page, "ArrowRight", "ArrowRight", "Enter")
    assert page.inner_text("#trial-name").split()[1] == "1"


@pytest.mark.slow
def test_phone_scrolls_on_swipe_without_overflow(report_path, open_page):
    page = open_page(report_path, PHONE_DEVICE)
    session = page.context.new_cdp_session(page)
    for element in (find_figure(page, "Best so far").locator(".chart"), page.locator(".track").first):
        element.evaluate("element => element.scrollIntoView({ block: 'center' })")
        initial_scroll = page.evaluate("scrollY")
        swipe_up(session, element)
        page.wait_for_function(f"scrollY > {initial_scroll} + 50")
    assert page.inner_text("#selected") == "All 32 trials"
    count_overflows = "elements => elements.filter((element) => element.scrollWidth > element.clientWidth + 1).length"
    assert page.locator(".winner, .winner pre, section:has(.finalists)").evaluate_all(count_overflows) == 0


@pytest.mark.parametrize(("color_scheme", "contrast_sign"), [("light", -1), ("dark", 1)])
@pytest.mark.slow
def test_page_follows_color_scheme(report_path, open_page, color_scheme, contrast_sign):
    page = open_page(report_path, color_scheme=color_scheme)
    colors = page.evaluate("({ color, backgroundColor } = getComputedStyle(document.body), [color, backgroundColor])")
    foreground_red, background_red = (int(color.removeprefix("rgb(").split(",")[0]) for color in colors)
    assert contrast_sign * (foreground_red - background_red) > 150
