"""Searching, linking, and the marks for the baseline and divergence, on a search with many failures, in Chromium."""

import html
import math
import re
from itertools import pairwise, product

import pytest

from helpers.browser import (
    add_filter,
    drag_mouse,
    find_figure,
    get_listed_trial_numbers,
    get_mark_positions,
    wait_for_render,
)
from helpers.project import Project

# A trial with a high rate fails at a step that its width determines, after logging every earlier step.
SOURCE = """
FAILURE_STEP_BY_WIDTH = {64: 2, 512: 28, 5120: 30}

def objective(params):
    for step in range(1, 41):
        if params["lr"] > 0.1 and step == FAILURE_STEP_BY_WIDTH[params["width"]]:
            yield {"loss": float("nan"), "size": params["width"]}
            raise ValueError(f"NaN at step {step}")
        print("step", step, "of batch", params["model.batch"])
        yield {"loss": 1 + params["lr"] + 1 / step, "size": params["width"]}
"""
TRIAL_COUNT = 24


@pytest.fixture(scope="module")
def search_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("failures"))
    space = {
        "lr": {"min": 0.011, "max": 0.9, "log": True, "default": 0.05},
        "width": {"values": [64, 512, 5120], "default": 512},
        "model.batch": {"type": "int", "min": 100, "max": 999, "default": 512},
    }
    trial = {"function": "train.py:objective", "retries": 0}
    result = project.run_experiment(SOURCE, trial=trial, search_space=space, training={"max_trials": TRIAL_COUNT})
    assert result.trials[-1].status == "failed", "the last trial must have no value"
    project.run_cli("report", "run")
    return project


@pytest.fixture(scope="module")
def trials(search_project):
    return search_project.load_result().trials


@pytest.fixture
def page(search_project, open_page):
    return open_page(search_project.path / "run/report.html")


def get_url(page):
    return page.evaluate("location.href")  # `page.url` is updated asynchronously.


def assert_listed(page, trials, predicate):
    expected = [trial.trial for trial in trials if predicate(trial)]
    assert 0 < len(expected) < TRIAL_COUNT, "the predicate must select some trials, but not all"
    assert sorted(get_listed_trial_numbers(page)) == expected


@pytest.mark.slow
def test_search_matches_own_error_and_values(page, trials):
    rate = trials[3].params["lr"]
    predicate_by_query = {
        "NaN at step 28": lambda trial: (trial.error or "").endswith("step 28"),
        "nan at step 2": lambda trial: (trial.error or "").endswith("step 2"),
        "30 NaN at": lambda trial: (trial.error or "").endswith("step 30"),
        "width=512": lambda trial: trial.params["width"] == 512,
        "width != 512 failed": lambda trial: trial.params["width"] != 512 and trial.error,
        "batch=512": lambda trial: trial.params["model.batch"] == 512,
        "5120": lambda trial: trial.params["width"] == 5120,
        "lr<0.04 width>=512": lambda trial: trial.params["lr"] < 0.04 and trial.params["width"] >= 512,
        f"{rate:.5g}": lambda trial: trial.trial == 3,
        f"lr={rate:.3e}": lambda trial: trial.trial == 3,
        "status=fail": lambda trial: trial.error,
    }
    for query, predicate in predicate_by_query.items():
        page.fill("#search", query)
        assert_listed(page, trials, predicate)
    for query in ("NaN at step 29", "width=51", "[(", "lr>many"):
        page.fill("#search", query)
        assert get_listed_trial_numbers(page) == [], query


@pytest.mark.slow
def test_box_keeps_enclosed_failed_trials(page, trials):
    chart = find_figure(page, "Best so far").locator(".chart")
    drag_mouse(page, chart, (0.3, 0.01), (0.9, 0.97))
    low, high = (float(page.get_by_label(f"trial {bound}").input_value()) for bound in ("from", "to"))
    assert_listed(page, trials, lambda trial: low <= trial.trial <= high)
    page.get_by_label("or failed").uncheck()
    assert_listed(page, trials, lambda trial: low <= trial.trial <= high and not trial.error)

    page.click("#clear")
    drag_mouse(page, chart, (0.3, 0.05), (0.9, 0.97))
    assert_listed(page, trials, lambda trial: low <= trial.trial <= high and not trial.error)


@pytest.mark.slow
def test_showing_column_keeps_sort(page, trials):
    header = page.locator("#trials th").filter(has_text=re.compile("^lr$"))
    header.click()
    header.click()
    page.locator("#trials").get_by_text("Columns", exact=True).click()
    page.locator("#trials").get_by_label("size").check()
    expected = sorted(trials, key=lambda trial: -trial.params["lr"])
    assert get_listed_trial_numbers(page) == [trial.trial for trial in expected]
    assert header.get_attribute("aria-sort") == "descending"


@pytest.mark.slow
def test_link_restores_filters_and_trial(page, trials):
    drag_mouse(page, find_figure(page, "Best so far").locator(".chart"), (0.2, 0.01), (0.95, 0.97))
    add_filter(page, "width").get_by_label("64").uncheck()
    page.fill("#search", "lr>0.02")
    selected_numbers = get_listed_trial_numbers(page)
    page.locator("#trials tbody button").last.click()
    link = get_url(page)

    page.goto("about:blank")
    page.goto(link)
    assert get_listed_trial_numbers(wait_for_render(page)) == selected_numbers
    assert page.inner_text("#trial-name") == f"Trial {selected_numbers[-1]}"
    page.click("#close")
    page.wait_for_function("!location.hash.includes('trial=')")
    assert get_listed_trial_numbers(page) == selected_numbers


@pytest.mark.slow
def test_back_closes_trial(page):
    page.fill("#search", "width=512")
    filtered_url = get_url(page)
    page.locator("#trials tbody button").first.click()
    page.click("#next")
    title = page.inner_text("#trial-name")
    page.go_back()
    page.wait_for_selector("dialog", state="hidden")
    assert get_url(page) == filtered_url
    page.go_forward()
    page.wait_for_selector("dialog")
    assert page.inner_text("#trial-name") == title

    page.keyboard.press("Escape")
    page.wait_for_function("url => location.href === url", arg=filtered_url)
    assert page.evaluate("navigation.currentEntry.index") == 0, "closing must leave no history entry behind"


@pytest.mark.slow
def test_invalid_link_shows_all_trials(page):
    page.goto(f"{get_url(page)}#trial=<b>99&lr.from=x&unknown.is=1&%")
    assert page.inner_text("#selected") == f"All {TRIAL_COUNT} trials"
    assert not page.is_visible("dialog")


@pytest.mark.slow
def test_embedded_page_opens_trial(search_project, open_page):
    content = html.escape((search_project.path / "run/report.html").read_text())
    frame_tag = f'<body data-drawn><iframe sandbox="allow-scripts" height=800 width=900 srcdoc="{content}"></iframe>'
    host_path = search_project.path / "notebook.html"
    host_path.write_text(f'<link rel="icon" href="data:,">{frame_tag}')
    frame = open_page(host_path).frame_locator("iframe")
    frame.locator(".winner h2 button").click()
    assert "★" in frame.locator("#trial-name").inner_text()


@pytest.mark.slow
def test_baseline_is_marked(page):
    for title in ("Best so far", "Learning curves", "Parallel coordinates", "lr"):
        assert len(get_mark_positions(find_figure(page, title), "baseline")) == 1, title
    chart = find_figure(page, "lr")
    ((x, y),) = get_mark_positions(chart, "baseline")
    chart.locator(".chart").click(position={"x": x, "y": y})
    assert page.inner_text("#trial-name") == "Trial 0 (baseline)"
    assert page.locator("#trials tr", has_text="baseline").get_attribute("data-trial") == "0"


@pytest.mark.slow
def test_curve_that_turns_nan_is_marked(page, trials):
    trial = next(trial for trial in trials if (trial.error or "").endswith("step 28"))
    page.fill("#search", f"#{trial.trial}")
    chart = find_figure(page, "Learning curves")
    ((x, y),) = get_mark_positions(chart, "turns NaN or infinite")
    chart.locator(".chart").click(position={"x": x, "y": y})
    assert page.locator("dialog figcaption").all_inner_texts()[0] == "It turns NaN or infinite at step 28."


@pytest.mark.slow
def test_best_so_far_reaches_last_trial(page):
    chart = find_figure(page, "Best so far")
    line = chart.locator('.chart [data-name="best so far"]').get_attribute("d")
    assert float(line.rpartition("L")[2].split()[0]) == max(get_mark_positions(chart, "failed"))[0]


@pytest.mark.slow
def test_log_axis_is_labeled_along_its_length(page):
    lows = [10 ** (start / 7 - 5) for start in range(7)]
    decade_counts = [0.05 * 1.2**power for power in range(40)]
    cases = [[low, low * 10**count, tick_count] for low, count, tick_count in product(lows, decade_counts, (4, 6, 13))]
    script = """(cases) =>
        cases.map(([low, high, count]) => createScale({ scale: "log", domain: [low, high] }, []).computeTicks(count))"""
    for (low, high, tick_count), ticks in zip(cases, page.evaluate(script, cases), strict=True):
        positions = [0, *sorted(position for position, _ in ticks), 1]
        assert max(right - left for left, right in pairwise(positions)) < 0.5, (low, high, ticks)
        assert len(ticks) <= math.ceil(1.6 * tick_count), (low, high, ticks)
