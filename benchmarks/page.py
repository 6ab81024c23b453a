"""Measure the size of a large run's HTML report, and the time that Chromium takes to render and filter it."""

import shutil
import statistics
from pathlib import Path

from harness import HPO, get_report_megabytes, measure_command, measure_new_run, run_checks, write_manifest
from playwright.sync_api import sync_playwright

# Returns the seconds from an input event to the frame that shows its result.
MEASURE_INPUT_LATENCY_SCRIPT = """async ([selector, value]) => {
    const input = Object.assign(document.querySelector(selector), { value });
    const startTime = performance.now();
    input.dispatchEvent(new Event("input"));
    await new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)));
    return (performance.now() - startTime) / 1000;
}"""
SECTION_SELECTORS = ("#main-charts", ".parallel", "#each-parameter")
FILTER_INPUTS = (["#chips input", "0"], ["#chips input", ""], ["#search", "completed"], ["#search", ""])


def measure_slowest_filter(page):
    """Return the longest latency, in seconds, of `FILTER_INPUTS` with each section scrolled into view."""
    page.select_option("#filter-by", "x0")
    page.click("#add-filter")
    latencies = []
    for selector in SECTION_SELECTORS:
        page.eval_on_selector(selector, "element => element.scrollIntoView()")
        for filter_input in FILTER_INPUTS:
            page.wait_for_selector("body[data-drawn]")
            latencies.append(page.evaluate(MEASURE_INPUT_LATENCY_SCRIPT, filter_input))
    return max(latencies)


def measure_report(label, repeat_count):
    """Write the report of the directory `run`, and print its size and its median timings."""
    write_seconds = measure_command(HPO, "report", "run").seconds
    render_seconds = []
    filter_seconds = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for _ in range(repeat_count):
            page = browser.new_page(viewport={"width": 1280, "height": 900})
            page.goto(Path("run/report.html").resolve().as_uri())
            page.wait_for_selector("body[data-drawn]")
            render_seconds.append(page.evaluate("performance.now()") / 1000)
            filter_seconds.append(measure_slowest_filter(page))
            page.close()
    print(
        f"{label}: {get_report_megabytes():.1f} MB, written in {write_seconds:.1f} s; "
        f"every chart rendered in {statistics.median(render_seconds):.2f} s; "
        f"the slowest of 12 filters in {statistics.median(filter_seconds):.3f} s"
    )


def measure_search_report(options):
    measure_new_run(write_manifest("yield_logged_metrics", engine="random", training={"max_trials": 10_000}))
    measure_report("10,000 trials of 10 parameters, each with 3 curves and a log", options.repeats)


def measure_pbt_report(options):
    measure_new_run(write_manifest("IdleTrainer", training={"pop_size": 50, "max_steps": 200, "evo_steps": 1}))
    measure_report("PBT with 50 members, 200 generations and 10 parameters", options.repeats)


if __name__ == "__main__":
    run_checks(__doc__, {"search": measure_search_report, "population": measure_pbt_report})
