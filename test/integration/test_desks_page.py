"""Desks on the dashboard's page, in Chromium at a phone's size."""

from dataclasses import replace

import pytest
from support.dashboards import SINGLE_CAMERA_YAML, DashboardHarness
from support.pages import PHONE, expect, open_page

from fisheye_perception.types import DeskState, Status


def test_installer_adds_renames_moves_and_deletes_desks(browser, tmp_path):
    with (
        DashboardHarness(tmp_path) as dashboard,
        open_page(browser, dashboard, PHONE) as page,
    ):

        def tap_plan(*x_pixels):
            for x in x_pixels:
                page.locator("#plan").tap(position={"x": x, "y": 150})

        page.tap("#edit")
        page.tap("#tools [value=desk]")
        tap_plan(60, 110)
        page.tap("#discard-drawing")
        tap_plan(110)
        page.fill("#name", "B-08")
        page.tap("#tools [value=desk]")
        tap_plan(160, 160, 210, 260)  # a double tap adds one
        page.tap("#undo-desk")
        page.tap("#discard-drawing")
        page.select_option("#desk-menu", label="desk 1")
        page.tap("#delete")
        tap_plan(160)
        page.locator("[data-vertex]").press("Shift+ArrowDown")
        page.tap("#save")
        expect(page.locator("#desk-legend")).to_contain_text("3 unknown")

        page.tap("#desk-settings summary")
        page.fill("#desk-hold", "2 min")
        page.press("#desk-hold", "Enter")
        expect(page.locator("#desk-hold-status")).to_have_text("Saved: 2 min.")
        room = dashboard.load_room()
    assert (list(room.desks), room.desk_hold) == (["B-08", "B-09", "B-10"], "2 min")
    (_, first_y), (_, moved_y), _ = (desk.image[0] for desk in room.desks.values())
    assert moved_y - first_y == pytest.approx(0.05, abs=0.005)


def test_viewer_sees_200_separate_markers_and_the_free_total(browser, tmp_path):
    entries = [f"  d{i}: {{floor: [{i % 20 - 10}, {i // 20 - 5}]}}\n" for i in range(200)]
    with DashboardHarness(tmp_path, f"{SINGLE_CAMERA_YAML}desks:\n{''.join(entries)}") as dashboard:
        states = [False] * 120 + [True] * 70 + [None] * 10
        desks = tuple(DeskState(f"d{index}", state) for index, state in enumerate(states))
        dashboard.occupancy = replace(dashboard.occupancy, status=Status.OK, count=70, desks=desks)
        with open_page(browser, dashboard, PHONE, token="") as page:
            expect(page.locator("#desks .count-row")).to_have_text("120 or more, of 200")
            expect(page.locator("#desk-markers .free")).to_have_count(120)
            expect(page.locator("#desk-settings")).to_be_hidden()
            first, second = page.locator("#desk-markers path:first-of-type").evaluate_all(
                "(paths) => paths.slice(0, 2).map((path) => path.getBoundingClientRect().toJSON())"
            )
            assert first["width"] > 8
            assert first["right"] < second["left"]

            dashboard.occupancy = dashboard.occupancy.as_unknown(1.0)

            expect(page.locator("#free-desk-count")).to_have_text("Unknown")
            expect(page.locator("#desk-markers .unknown")).to_have_count(200)
