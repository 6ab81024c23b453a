"""Query and operate a report page in Playwright. The fixtures that open one are in tests/report/conftest.py."""

import re

DESKTOP_DEVICE = {"viewport": {"width": 1280, "height": 900}}
PHONE_DEVICE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


def wait_for_render(page):
    """Wait until the scripts of `page` have drawn every chart, and return `page`."""
    page.wait_for_selector("body[data-drawn]", timeout=120_000)
    return page


def get_figure_titles(page):
    return page.locator("main figure h3").all_inner_texts()


def find_figure(page, title):
    heading = page.get_by_role("heading", name=title, exact=True)
    return wait_for_render(page).locator("figure").filter(has=heading)


def get_mark_positions(chart, *series_names):
    """Return the pixel coordinates in `chart` at which each point or line of `series_names` starts."""
    positions = []
    for name in series_names:
        for path in chart.locator(f'.chart [data-name="{name}"]').all():
            move_commands = re.findall(r"M(\S+) ([-\d.]+)", path.get_attribute("d"))
            positions += [(float(x), float(y)) for x, y in move_commands]
    return positions


def get_listed_trial_numbers(page):
    """Return the trial numbers on the current page of the trial table."""
    return [int(text) for text in page.locator("#trials tbody td:first-child button").all_inner_texts()]


def add_filter(page, column):
    """Add a filter on `column`, and return the locator of its controls."""
    page.select_option("#filter-by", column)
    page.click("#add-filter")
    return page.get_by_role("group", name=column, exact=True)


def drag_mouse(page, element, start, end):
    """Drag from `start` to `end`, which are (x, y) fractions of the width and height of `element`."""
    element.evaluate("element => element.scrollIntoView({ block: 'center' })")
    box = element.bounding_box()

    def move_mouse(x_fraction, y_fraction):
        page.mouse.move(box["x"] + x_fraction * box["width"], box["y"] + y_fraction * box["height"], steps=3)

    move_mouse(*start)
    page.mouse.down()
    move_mouse(*end)
    page.mouse.up()
