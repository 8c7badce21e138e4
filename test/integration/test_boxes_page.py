"""The boxes over the dashboard's camera image, in Chromium."""

from contextlib import contextmanager
from dataclasses import replace

from support.counted_frames import make_result, store_frame
from support.dashboards import SINGLE_CAMERA_YAML, DashboardHarness
from support.pages import DESKTOP, PHONE, click_buttons, expect, open_page


@contextmanager
def open_camera_view(browser, directory, options, room_yaml=SINGLE_CAMERA_YAML):
    dashboard = DashboardHarness(directory, room_yaml)
    dashboard.occupancy = make_result(1.0).occupancy
    store_frame(dashboard.topic_cache, 1.0)
    with dashboard, open_page(browser, dashboard, options) as page:
        click_buttons(page, "door")
        expect(page.locator("#boxes .box")).to_have_count(3)
        yield page, dashboard


def test_tapped_box_stays_selected_as_it_moves(browser, tmp_path):
    options = PHONE | {"viewport": {"width": 360, "height": 640}}
    with open_camera_view(browser, tmp_path, options) as (page, dashboard):
        expect(page.locator("#box-legend span")).to_have_text(["1 counted", "2 rejected"])
        image = page.locator("#camera-image").bounding_box()
        page.touchscreen.tap(image["x"] + image["width"] / 8, image["y"] + image["height"] / 2)
        expect(page.get_by_role("button", name="Not a person")).to_be_in_viewport(ratio=0.9)
        outline = page.locator("#boxes .counted[aria-pressed=true] path").first
        initial_path = outline.get_attribute("d")

        store_frame(dashboard.topic_cache, 1.5, offset=100)

        expect(outline).not_to_have_attribute("d", initial_path)
        expect(page.locator("#box-description")).to_have_text("Selected: counted person")


def test_keyboard_selects_and_deselects_a_box(browser, tmp_path):
    with open_camera_view(browser, tmp_path, DESKTOP) as (page, _):
        page.get_by_role("button", name="Counted person 1").focus()
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.get_by_role("button", name="Rejected box 2", pressed=True)).to_be_focused()

        page.keyboard.press("Escape")

        expect(page.locator("#box-selection")).to_be_hidden()


def test_legend_explains_people_without_a_box(browser, tmp_path):
    room_yaml = SINGLE_CAMERA_YAML + "  back: {source: 'rtsp://back.example/main'}\n"
    with open_camera_view(browser, tmp_path, PHONE, room_yaml) as (page, dashboard):
        dashboard.occupancy = replace(dashboard.occupancy, count=3)

        expect(page.locator("#box-legend")).to_contain_text("+ 2 counted without a box here")
