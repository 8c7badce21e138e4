"""Placing cameras on the dashboard's plan, in Chromium."""

import numpy as np
import pytest
from support.dashboards import DashboardHarness
from support.pages import DESKTOP, PHONE, click_buttons, expect, open_page, wait_for_background

from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.io.image_codec import encode_jpeg

ROOM_YAML = """\
cameras:
  west: {source: west.mp4}  # above the door
  east: {source: east.mp4}
"""
LENS = Lens.from_image_size((160, 120))


@pytest.fixture
def dashboard(tmp_path):
    with DashboardHarness(tmp_path, ROOM_YAML) as dashboard:
        yield dashboard


def get_handle_center(page, label):
    """Return a handle's page pixel, read atomically, as each change replaces the element."""
    expect(page.get_by_label(label)).to_be_visible()
    script = """(label) => {
      const handle = document.querySelector(`[aria-label="${label}"]`);
      const { x, y, width, height } = handle.getBoundingClientRect();
      return [x + scrollX + width / 2, y + scrollY + height / 2];
    }"""
    return np.array(page.evaluate(script, label))


def get_scroll_offset(page):
    return np.array(page.evaluate("[scrollX, scrollY]"))


def drag_mouse(page, start, end):
    offset = get_scroll_offset(page)
    page.mouse.move(*(start - offset))
    page.mouse.down()
    page.mouse.move(*(end - offset), steps=2)
    page.mouse.up()


def drag_touch(page, start, end):
    session = page.context.new_cdp_session(page)
    offset = get_scroll_offset(page)
    for event_type, pixels in (("touchStart", [start]), ("touchMove", [end]), ("touchEnd", [])):
        points = [dict(zip("xy", (pixel - offset).tolist(), strict=True)) for pixel in pixels]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})


def save_poses(page, dashboard):
    click_buttons(page, "Save")
    expect(page.locator("#placement-tool")).to_be_hidden()
    return dashboard.load_room().poses


def test_camera_is_placed_by_mouse_and_keyboard(browser, dashboard):
    with open_page(browser, dashboard, DESKTOP) as page:
        expect(page.get_by_text("Not counted until placed: east.")).to_be_visible()
        wait_for_background(page)
        click_buttons(page, "Place cameras")
        page.get_by_label("Height (m)").fill("2.6")
        expect(page.locator("#placement-save")).to_be_disabled()
        west, east = (get_handle_center(page, f"Move {name}") for name in ("west", "east"))
        drag_mouse(page, east, (west + east) / 2)
        center = get_handle_center(page, "Move east")
        drag_mouse(page, get_handle_center(page, "Turn east"), center - [64, 0])
        page.get_by_label("Move east").press("Shift+ArrowUp")

        poses = save_poses(page, dashboard)

    assert poses["east"].position == pytest.approx((4, 0.5, 2.6), abs=0.05)
    assert poses["east"].yaw == pytest.approx(90, abs=2)
    assert poses["west"] == Pose((0, 0, 3))
    assert "# above the door" in dashboard.path.read_text()


def test_camera_without_a_lens_is_placed_by_matching_points_on_a_phone(browser, dashboard):
    dashboard.published_values["image", "east"] = encode_jpeg(np.full((120, 160, 3), 99, np.uint8))
    pose = Pose((5, 0.5, 2.5), yaw=40)
    with open_page(browser, dashboard, PHONE) as page:
        wait_for_background(page)
        click_buttons(page, "Place cameras")
        west, east = (get_handle_center(page, f"Move {name}") for name in ("west", "east"))
        pixels_per_meter = (east - west)[0] / 8 * np.array([1, -1])
        click_buttons(page, "Match points")
        for number, point in enumerate([(3, -1), (7, -1), (6, 2)], 1):
            expect(page.locator("#camera-image")).to_be_visible()
            box = page.locator("#camera-image").bounding_box()
            fractions = LENS.project(pose.to_optical(np.array([*point, 0]))) / LENS.size
            page.touchscreen.tap(
                *(fractions * [box["width"], box["height"]] + [box["x"], box["y"]])
            )
            expect(page.get_by_text(f"Point {number}: click or tap the same spot")).to_be_visible()
            page.touchscreen.tap(*(west + pixels_per_meter * point - get_scroll_offset(page)))
        expect(page.locator("#placement-residual")).to_contain_text("fit within 0.0")

        poses = save_poses(page, dashboard)

    assert poses["east"].position == pytest.approx(pose.position, abs=0.15)
    assert poses["east"].yaw == pytest.approx(pose.yaw, abs=3)


def test_pose_dragged_by_touch_survives_an_unconfirmed_cancel(browser, dashboard):
    with open_page(browser, dashboard, PHONE) as page:
        wait_for_background(page)
        click_buttons(page, "Place cameras")
        west, east = (get_handle_center(page, f"Move {name}") for name in ("west", "east"))
        drag_touch(page, east, (west + east) / 2)
        click_buttons(page, "Cancel")  # the confirmation is dismissed by default

        poses = save_poses(page, dashboard)

        expect(page.locator("#canvas")).to_be_in_viewport(ratio=0.9)
    assert poses["east"].position == pytest.approx((4, 0, 3), abs=0.1)
