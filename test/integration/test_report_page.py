"""The HTML report in Chromium, at the width of a phone."""

import numpy as np
import pytest
from support.common import run_cli
from support.dashboards import launch_browser
from support.histories import (
    CENTRAL_EUROPEAN_TIME,
    LINE_NAME,
    ZONE_NAMES,
    to_timestamp,
    use_time_zone,
    write_weekend_room,
)
from support.labels import get_label_centers, list_label_defects

from fisheye_perception.history.charts import CHART_HEIGHT, CHART_WIDTH

VIEWPORT = {"width": 390, "height": 800}


@pytest.fixture(scope="module")
def room_path(tmp_path_factory):
    with use_time_zone(CENTRAL_EUROPEAN_TIME):
        yield write_weekend_room(tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="module")
def page(room_path):
    directory = room_path.parent
    with launch_browser() as browser:
        run_cli("report", room_path, "-o", directory / "report.html")
        page = browser.new_page(viewport=VIEWPORT)
        request_urls = []
        page.on("request", lambda request: request_urls.append(request.url))
        page.goto((directory / "report.html").as_uri())
        assert request_urls == [page.url], "the report must be self-contained"
        yield page


def get_texts(page, selector):
    return page.locator(selector).all_text_contents()


def is_filled(page, class_name, time_text, count):
    x = (to_timestamp(time_text) - to_timestamp("2025-10-25")) / (73 * 3600) * CHART_WIDTH
    y = (1 - count / 10) * CHART_HEIGHT  # the axis ends at the capacity
    script = "(element, [x, y]) => element.isPointInFill(new DOMPoint(x, y))"
    return page.locator(f".plot svg .{class_name}").evaluate(script, [x, y])


def test_page_fits_the_viewport(page):
    assert page.evaluate("document.documentElement.scrollWidth") == VIEWPORT["width"]


def test_summary_shows_working_hours_and_the_occupied_range_of_other_hours(page):
    expected = ["38%", "1.5", "15%", "4", "9\N{EN DASH}18%", "92%"]

    assert get_texts(page, ".metrics b") == expected


def test_chart_is_filled_up_to_the_mean(page):
    assert is_filled(page, "mean", "2025-10-27 10:00", 3.9)
    assert not is_filled(page, "mean", "2025-10-27 10:00", 4.1)


def test_chart_has_a_gap_for_unknown_time(page):
    assert not is_filled(page, "gap", "2025-10-25 17:00", 1)
    assert is_filled(page, "gap", "2025-10-25 19:00", 1)
    assert page.locator(".plot .mean-line").get_attribute("d").count("M") == 2


def test_week_grid_distinguishes_unknown_from_zero(page):
    saturday, sunday = (get_texts(page, f".week tr:nth-child({row}) td") for row in (7, 8))

    assert sunday[8:13] == ["0", "4.0", "4.0", "4.0", "0"]
    assert saturday[17:19] == ["0", ""]


def test_tables_show_each_zone_and_line(page):
    cells = get_texts(page, ".data-table td")
    zone_rows = {row[0]: row[1:7] for row in np.reshape(cells[:32], (4, 8)).tolist()}

    assert zone_rows.keys() == set(ZONE_NAMES)
    assert zone_rows[ZONE_NAMES[0]] == ["38%", "0.4", "1", "19% of 2", "30 s", "6.0 h occupied"]
    assert zone_rows[ZONE_NAMES[3]] == ["\N{EN DASH}"] * 6
    assert cells[32:35] == [LINE_NAME, "7", "5"]


def test_floor_map_labels_shapes_and_cameras(page):
    assert set(get_texts(page, ".floor .narrow .name")) == {*ZONE_NAMES, LINE_NAME, "top"}


def test_floor_map_has_y_up_and_omits_the_outlier(page):
    first, second = (cell.bounding_box() for cell in page.locator(".floor rect").all())

    assert first["x"] < second["x"]
    assert first["y"] < second["y"]
    assert first["width"] > 15


def test_dates_are_centered_on_their_days(page):
    plot = page.locator(".plot").bounding_box()

    centers = get_label_centers(page, ".plot .date")

    hours = [(x - plot["x"]) / plot["width"] * 73 for x in centers.values()]
    assert dict(zip(centers, hours, strict=True)) == pytest.approx(
        {"25 Oct": 12, "26 Oct": 24 + 12.5, "27 Oct": 49 + 12}, abs=0.3
    )


@pytest.mark.parametrize("since", ["2025-10-26 23:00", "2025-10-21", "2024-10-28"])
def test_labels_are_legible_and_clear_of_each_other(page, room_path, tmp_path, since):
    run_cli("report", room_path, "-o", tmp_path / "report.html", "--since", since)

    with page.context.browser.new_page() as range_page:
        range_page.goto((tmp_path / "report.html").as_uri())
        for width in (320, 621, 921):  # the least for each set of labels
            range_page.set_viewport_size({"width": width, "height": 800})
            assert list_label_defects(range_page, ".labels text, .week th") == [], width
            assert get_label_centers(range_page, ".plot .date"), width
