"""The dashboard's hand counts, report links and chart labels, in Chromium."""

import pytest
from support.dashboards import DashboardHarness
from support.histories import (
    CENTRAL_EUROPEAN_TIME,
    get_office_count,
    make_occupancy,
    to_timestamp,
    use_time_zone,
    write_counts,
)
from support.labels import get_label_centers, list_label_defects
from support.pages import DESKTOP, PHONE, expect, open_page

from fisheye_perception.history.hand_counts import add_hand_count

LOCALE = {"locale": "en-US", "timezone_id": "Europe/Berlin"}


@pytest.fixture
def dashboard(tmp_path):
    with use_time_zone(CENTRAL_EUROPEAN_TIME), DashboardHarness(tmp_path) as dashboard:
        dashboard.occupancy = make_occupancy(9)
        yield dashboard


def test_installer_enters_and_deletes_a_hand_count(browser, dashboard):
    with open_page(browser, dashboard, PHONE) as page:
        page.click("#hand-counts summary")
        page.click("#hand-count-save")
        expect(page.locator("#hand-count-error")).to_contain_text("Enter a whole number")
        page.fill("#hand-count", "10")
        page.press("#hand-count", "Enter")
        expect(page.locator("#accuracy dd")).to_have_text(["1", "1.0", "\N{MINUS SIGN}1.0", "10%"])

        page.on("dialog", lambda dialog: dialog.accept())
        page.click("#hand-count-list button")

        expect(page.locator("#accuracy dd, #hand-count-list li")).to_have_count(0)


def test_viewer_sees_the_accuracy_without_controls(browser, dashboard, tmp_path):
    add_hand_count(tmp_path / "room.history.sqlite", 7, dashboard.occupancy, 0)

    with open_page(browser, dashboard, DESKTOP | LOCALE, token=None) as page:
        expect(page.locator("#accuracy-summary")).to_have_text("Mean error 2.0")
        page.click("#hand-counts summary")

        expect(page.locator("#hand-counts :is(input, button):visible")).to_have_count(0)


def test_viewer_opens_the_report_and_downloads_its_table(browser, dashboard, tmp_path):
    write_counts(tmp_path / "room.history.sqlite", "2025-10-06", "2025-10-08", get_office_count)

    with open_page(browser, dashboard, DESKTOP | LOCALE, token=None) as page:
        page.click("#reports summary")
        expect(page.locator("#report-note")).to_contain_text("has no counts in that time range")
        page.select_option("#report-period", label="Other dates")
        page.fill("#report-since", "2025-10-07")
        expect(page.locator("#report-note")).to_contain_text("Oct 7, 2025. Working hours")
        with page.context.expect_page() as report:
            page.click("#report-html")
        with page.expect_download() as download:
            page.click("#report-csv")

        expect(report.value.locator(".metrics b").first).to_have_text("100%")
        expect(report.value.locator("h1")).to_have_css("font-size", "28px")
        assert download.value.suggested_filename == "room-2025-10-07-to-2025-10-07.csv"


@pytest.mark.parametrize("options", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_chart_labels_are_clear_and_dates_are_centered(browser, dashboard, options):
    end = to_timestamp("2025-10-28 14:00")  # two days after DST ends

    with open_page(browser, dashboard, options | LOCALE) as page:
        for range_name, duration in [("hour", 3600), ("day", 86400), ("week", 7 * 86400)]:
            series = {"start": end - duration, "end": end, "step": 60, "samples": [], "marks": []}
            series["unavailable_reason"] = range_name
            url = f"**/api/history?range={range_name}"
            page.route(url, lambda route, _, series=series: route.fulfill(json=series))
            page.click(f"#time-ranges [value={range_name}]")
            expect(page.locator("#chart-caption")).to_have_text(f"{range_name.title()}.")
            assert list_label_defects(page, "#chart text") == []
            centers = get_label_centers(page, "#chart .time-label")
            assert len(centers) >= 2

        axis = page.locator("#chart").bounding_box()
        [x] = [x for text, x in centers.items() if "Mon" in text]
        fraction = (x - axis["x"] - 30) / (axis["width"] - 32)
        assert (1 - fraction) * 7 * 24 == pytest.approx(26, abs=1)  # hours from Monday's noon
