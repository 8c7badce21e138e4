"""The drawing and the cameras' top-down views in Chromium, checked in screenshots."""

from dataclasses import replace

import numpy as np
import pytest
from support.common import wait_until
from support.dashboards import SINGLE_CAMERA_YAML, DashboardHarness
from support.drawings import (
    decode_image,
    encode_image,
    find_marker,
    make_camera_jpeg,
    make_drawing,
)
from support.pages import (
    DESKTOP,
    PHONE,
    click_buttons,
    expect,
    get_pixel,
    open_page,
    wait_for_background,
)

from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.types import Occupancy, Status

POSE = Pose((0.0, 0.0, 3.0), yaw=40, pitch=5)
ROOM_YAML = SINGLE_CAMERA_YAML + (
    "    lens: {size: [640, 640], centre: [320, 320], focal: [200, 200]}\n"
    "    pose: {position: [0, 0, 3], yaw: 40, pitch: 5}\n"
)
PERSON_POSITION = (-1.5, 2.0)


@pytest.fixture
def dashboard(tmp_path):
    with DashboardHarness(tmp_path, ROOM_YAML) as dashboard:
        dashboard.occupancy = Occupancy(1.0, Status.OK, count=1, live_cameras=("door",))
        dashboard.published_values["people", ""] = {"people": [(1, *PERSON_POSITION)]}
        yield dashboard


def is_marker_under_person(page):
    pixels = decode_image(page.screenshot())
    return np.hypot(*(find_marker(pixels) - get_pixel(page.locator(".person")))) < 3


def hide_overlay(page):
    page.evaluate("document.getElementById('plan').style.opacity = 0")


def drag_pointer(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=2)
    page.mouse.up()


def test_uploaded_drawing_is_scaled_turned_and_moved(browser, dashboard):
    file = {"name": "a.png", "mimeType": "image/png", "buffer": encode_image(make_drawing())}
    with open_page(browser, dashboard, DESKTOP) as page:
        wait_for_background(page)
        page.set_input_files("#drawing-file", file)
        expect(page.locator("#drawing-save")).to_be_disabled()
        expect(page.locator("#drawing-editor")).to_be_visible()
        page.fill("#drawing-distance", "5,0")
        for fraction in (0.25, 0.75):
            page.mouse.click(*get_pixel(page.locator("#drawing image"), fraction, 0.3))
        click_buttons(page, "Set scale")
        center = get_pixel(page.get_by_label("Move the drawing"))
        drag_pointer(page, get_pixel(page.get_by_label("Turn the drawing")), center - [100, 0])
        page.get_by_label("Move the drawing").press("Shift+ArrowRight")
        page.locator("#drawing-save").click()
        expect(page.locator("#drawing-editor")).to_be_hidden()

    config = dashboard.load_room().floor_plan
    assert config.width == pytest.approx(10, abs=0.05)
    assert config.yaw == pytest.approx(90, abs=1)
    assert config.position == pytest.approx((0.5, 0), abs=0.01)


def test_viewer_sees_the_drawing_aligned_and_no_controls(browser, dashboard):
    # The marker is 2.5 m left of the center and 1.5 m above it, before the quarter turn.
    make_drawing().save(dashboard.path.with_name("plan.png"))
    floor_plan = "floor_plan: {image: plan.png, width: 10, position: [0, 4.5], yaw: 90}\n"
    dashboard.path.write_text(ROOM_YAML + floor_plan)

    with open_page(browser, dashboard, PHONE, token="") as page:
        expect(page.locator("#drawing image")).to_be_visible()
        hide_overlay(page)

        wait_until(lambda: is_marker_under_person(page))
        expect(page.locator("#drawing-card")).to_be_hidden()


def test_view_is_aligned_and_is_discarded_when_hidden_or_paused(browser, dashboard):
    lens = Lens((640, 640), (320, 320), (200, 200))
    dashboard.published_values["image", "door"] = make_camera_jpeg(lens, POSE, PERSON_POSITION)
    dashboard.topic_cache.request_topic(("image", "door"), max_age=1)

    with open_page(browser, dashboard, DESKTOP) as page:
        view = page.locator("#floor-views image")
        expect(view).to_have_count(1)
        hide_overlay(page)
        wait_until(lambda: is_marker_under_person(page))
        click_buttons(page, "Hide image")
        expect(view).to_have_count(0)
        click_buttons(page, "Show image")
        expect(view).to_have_count(1)
        dashboard.occupancy = replace(dashboard.occupancy, paused=True)
        expect(view).to_have_count(0)
