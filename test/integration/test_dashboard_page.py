"""The dashboard's page in Chromium, which can only connect to loopback."""

import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import yaml
from support.common import read_demo_config
from support.dashboards import (
    SESSION_TOKEN,
    SINGLE_CAMERA_YAML,
    TRIANGLE,
    DashboardHarness,
    make_shape,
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

from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.history.recorder import HistoryRecorder
from fisheye_perception.io.image_codec import encode_jpeg
from fisheye_perception.types import Boxes, LineTotals, Occupancy, Status, ZoneState

JPEG = encode_jpeg(np.full((60, 80, 3), 128, np.uint8))
MAP_ORIGIN = np.array([500_000, 5_400_000])
ZONE_NAME = '<b>"é"</b>'
OCCUPANCY = Occupancy(
    1.0,
    Status.DEGRADED,
    count=2,
    live_cameras=("camera_1", "camera_2"),
    zones=(ZoneState(ZONE_NAME, 2, 1, True, 65, 3700),),
    lines=(LineTotals("door", 5, 3),),
    capacity=15,
)
CROSS_SITE_SCRIPT = """async ([baseUrl, body]) => {
  const tryEmbed = (tag, src) => new Promise((resolve) => document.body.append(Object.assign(
    document.createElement(tag),
    {src, onload: () => resolve(true), onerror: () => resolve(false)})));
  const tryFetch = (path, options) => fetch(baseUrl + path, {credentials: "include", ...options})
    .then((response) => response.ok, () => false);
  const post = {method: "POST", body: JSON.stringify(body)};
  await tryEmbed("iframe", baseUrl + "/");
  return [
    await tryFetch("/api/occupancy"),
    await tryEmbed("img", baseUrl + "/api/image?camera=door"),
    await tryFetch("/api/layout", {...post, mode: "no-cors"}),
    await tryFetch("/api/layout", {...post, headers: {"Content-Type": "application/json"}}),
  ];
}"""


@pytest.fixture
def dashboard(tmp_path):
    """The demo's cameras in map coordinates, with two people in a square zone of 4 m."""
    raw_config = read_demo_config() | {"rate": 1, "recordings_as_live": True}
    for camera in raw_config["cameras"].values():
        camera["pose"]["position"][:2] = (MAP_ORIGIN + camera["pose"]["position"][:2]).tolist()
    square = (MAP_ORIGIN + np.array([[0, 0], [4, 0], [4, 4], [0, 4]])).tolist()
    raw_config["zones"] = {ZONE_NAME: {"floor": square, "capacity": 1}}
    raw_config["lines"] = {"door": {"floor": square[:2]}}
    room_yaml = yaml.safe_dump(raw_config, default_flow_style=None)
    with DashboardHarness(tmp_path, room_yaml) as dashboard:
        dashboard.occupancy = OCCUPANCY
        people = [(1, *(MAP_ORIGIN + 1.0)), (2, *(MAP_ORIGIN + 3.0))]
        dashboard.published_values["people", ""] = {"people": people}
        yield dashboard


@pytest.fixture
def page(browser, dashboard):
    with open_page(browser, dashboard, DESKTOP) as page:
        expect(page.locator(".person")).to_have_count(2)
        wait_for_background(page)
        yield page


@pytest.fixture
def other_site_port():
    class BlankPageHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), BlankPageHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server.server_port
        server.shutdown()


def save_draft(page):
    click_buttons(page, "Save")
    expect(page.locator("#editor")).to_be_hidden()


def test_page_shows_the_occupancy_with_names_as_text(page):
    expect(page.locator("#count")).to_have_text("2")
    expect(page.locator("#capacity")).to_have_text("or more, of 15")
    expect(page.locator("#alert")).to_have_text(f"Over capacity: {ZONE_NAME}")
    expect(page.locator("#zones")).to_have_text(f"{ZONE_NAME}2 of 1Dwell 1 min, longest 1 h 1 min")
    expect(page.locator("#lines")).to_have_text("door5 in 3 out")
    expect(page.locator("#cameras .state")).to_have_text(["Live", "Live", "Down"])
    zone = page.locator(".zone .outline")
    person_pixel = get_pixel(page.locator(".person").first)
    assert person_pixel == pytest.approx(get_pixel(zone, 0.25, 0.75), abs=2)
    # The line points east, so inward is north.
    assert get_pixel(page.locator(".inward"))[1] < get_pixel(zone, y_fraction=1)[1]


def test_page_shows_no_stale_count_when_unknown_or_disconnected(page, dashboard):
    count = page.locator("#count")
    dashboard.occupancy = OCCUPANCY.as_unknown(2.0)
    expect(count).to_have_text("Unknown")
    expect(page.locator("#status")).to_have_text("Unknown")
    expect(page.locator(".person")).to_have_count(0)

    dashboard.occupancy = replace(OCCUPANCY, count=0)
    expect(count).to_have_text("0")

    dashboard.stop_server()
    expect(page.locator("#status")).to_have_text("No connection")
    assert (count.inner_text(), page.locator(".person").count()) == ("Unknown", 0)
    assert page.locator("#zones").text_content() == f"{ZONE_NAME}unknown"


def test_dark_empty_room_shows_zero_and_the_cause(page, dashboard):
    dashboard.occupancy = Occupancy(1.0, Status.DEGRADED, 0)
    faults = [Fault(FaultCode.IMAGE_DARK, "too dark", f"camera_{index}") for index in (1, 2, 3)]
    dashboard.app.before_request_funcs[None].append(
        lambda: dashboard.topic_cache.store_value(("diagnostics", ""), faults, "pipeline")
    )

    expect(page.locator("#cameras .state")).to_have_text(["Dark"] * 3)
    expect(page.locator("#count")).to_have_text("0")
    expect(page.locator("#count-note")).to_contain_text("empty when its lights went off")


def test_chart_has_gaps_and_marks(browser, dashboard):
    recorder = HistoryRecorder(dashboard.load_room())
    minute = time.time() // 60 * 60
    for age_minutes in (30, 29, 15):
        recorder.update(minute - 60 * age_minutes + 30, OCCUPANCY)
    recorder.close(time.time())

    with open_page(browser, dashboard, DESKTOP) as page:
        expect(page.locator("#chart .mean")).to_have_count(2)
        expect(page.locator("#chart .mark.degraded")).to_have_count(2)
        expect(page.locator("#chart-legend")).to_have_text("Partly or wholly unknownDegraded")


def test_image_is_requested_and_shown_only_in_the_camera_tab(page, dashboard):
    assert ("image", "camera_2") not in dashboard.topic_cache.expire_topics()
    click_buttons(page, "camera_2")
    expect(page.locator("#canvas-message")).to_have_text("Waiting for an image")
    dashboard.published_values["image", "camera_2"] = JPEG
    expect(page.locator("#camera-image")).to_be_visible()
    click_buttons(page, "Floor")
    expect(page.locator("#camera-image")).to_be_hidden()


def test_hidden_image_stays_hidden(page, dashboard):
    click_buttons(page, "camera_2", "Hide image", "Edit")
    assert page.locator("#image-toggle").inner_text() == "Show image"

    click_buttons(page, "camera_1")
    assert page.locator("#image-toggle").inner_text() == "Show image"


def test_token_is_required_and_leaves_the_address_bar(browser, dashboard):
    dashboard.published_values["image", "camera_2"] = JPEG
    with open_page(browser, dashboard, DESKTOP, token=None) as page:
        click_buttons(page, "camera_2")
        expect(page.locator("#canvas-message")).to_contain_text("need a token")
        expect(page.locator("#edit")).to_be_hidden()

        url = page.url
        page.goto(f"{url}#token={SESSION_TOKEN}")
        expect(page.locator("#edit")).to_be_visible()
        assert page.evaluate("location.href") == url

        page.reload()
        click_buttons(page, "camera_2")
        expect(page.locator("#camera-image")).to_be_visible()


def test_unclosed_drawings_survive_every_interruption(page, dashboard):
    page.on("dialog", lambda dialog: dialog.accept())
    interruptions = [
        lambda: click_buttons(page, "Add line"),
        lambda: page.keyboard.press("Escape"),
        lambda: click_buttons(page, "camera_1", "Floor"),
        page.reload,
    ]
    click_buttons(page, "Edit")
    for interrupt_drawing, vertex_count in zip(interruptions, [3, 2, 3, 3], strict=True):
        click_buttons(page, "Add zone")
        for x, y in TRIANGLE[:vertex_count]:
            page.mouse.click(*get_pixel(page.locator("#canvas"), x, y))
        interrupt_drawing()

    click_buttons(page, "Save")
    expect(page.locator("#save-error")).to_contain_text("“zone 2” needs 3 or more vertices")
    page.mouse.click(*get_pixel(page.locator("#canvas"), *TRIANGLE[2]))
    save_draft(page)

    assert [len(zone.points) for zone in dashboard.load_room().zones.values()] == [4, 3, 3, 3, 3]


def test_save_after_a_lost_response_applies_further_edits(page, dashboard):
    def drop_response(route):
        if route.request.method == "GET":
            return route.continue_()
        route.fetch()
        return route.abort()

    click_buttons(page, "Edit", "door", "Delete line", "Add zone", "Insert at center")
    page.route("**/api/layout*", drop_response)
    click_buttons(page, "Save")
    expect(page.locator("#save-error")).to_contain_text("not responding")
    page.unroute("**/api/layout*")
    zone_id = dashboard.load_room().zones["zone 1"].id

    page.get_by_label("Name").fill("desk")
    save_draft(page)

    room = dashboard.load_room()
    assert (list(room.zones), room.zones["desk"].id, room.lines) == (
        [ZONE_NAME, "desk"],
        zone_id,
        {},
    )


def test_conflict_selects_the_shape_and_keeps_the_draft(page, dashboard):
    click_buttons(page, "Edit", ZONE_NAME)
    page.get_by_label("Capacity").fill("7")
    click_buttons(page, "camera_1", "Add mask", "Insert at center")
    dashboard.path.write_text(dashboard.path.read_text().replace("capacity: 1\n", "capacity: 22\n"))

    click_buttons(page, "Save")
    expect(page.locator("#save-error")).to_contain_text("someone else has changed the zone")
    expect(page.get_by_label("Name")).to_have_value(ZONE_NAME)
    save_draft(page)

    room = dashboard.load_room()
    assert (room.zones[ZONE_NAME].capacity, list(room.cameras["camera_1"].exclude)) == (
        7,
        ["mask 1"],
    )


def test_refusal_selects_the_shape_in_its_tab(page):
    click_buttons(page, "Edit", ZONE_NAME)
    page.get_by_label("Capacity").fill("9999999")
    click_buttons(page, "camera_1", "Save")

    expect(page.locator("#save-error")).to_contain_text("whole number from 1 to 1,000,000")
    expect(page.get_by_label("Capacity")).to_have_value("9999999")
    expect(page.get_by_role("button", name="Floor")).to_have_attribute("aria-pressed", "true")


def test_mask_over_the_whole_image_shows_a_warning(page):
    click_buttons(page, "Edit", "camera_1", "Zoom out", "Add mask")
    for x, y in [(0.05, 0.05), (0.95, 0.05), (0.95, 0.85), (0.05, 0.85)]:
        page.mouse.click(*get_pixel(page.locator("#canvas"), x, y))

    expect(page.locator("#warnings")).to_contain_text("camera_1 cover its whole image")


def test_zone_drawn_with_the_mouse_is_validated_and_saved(page, dashboard):
    click_buttons(page, "Edit", "Add zone")
    zone = page.locator(".zone .outline").first
    for x, y in [(0.25, 0.25), (0.75, 0.25), (0.75, 0.75), (0.25, 0.25)]:
        page.mouse.click(*get_pixel(zone, x, y))
    page.get_by_label("Name").fill(ZONE_NAME)
    page.get_by_label("Capacity").fill("3")
    click_buttons(page, "Save")
    expect(page.locator("#save-error")).to_contain_text("already exists")

    page.get_by_label("Name").fill("constructor ")
    page.mouse.move(*get_pixel(page.locator("[data-vertex='2']")))
    page.mouse.down()
    page.mouse.move(*get_pixel(zone, 0.75, 0.5))
    page.mouse.up()
    save_draft(page)

    config = dashboard.load_room().zones["constructor"]
    assert config.floor - MAP_ORIGIN == pytest.approx(np.array([[1, 3], [3, 3], [3, 2]]), abs=0.04)
    assert config.capacity == 3


def test_vertices_are_moved_inserted_and_deleted_with_the_keyboard(page, dashboard):
    click_buttons(page, "Edit", ZONE_NAME)
    page.locator("[data-vertex='0']").focus()
    for key in ("Shift+ArrowUp", "Tab", "ArrowRight", "Tab", "Delete"):
        page.keyboard.press(key)
    page.locator("[data-edge='2']").press("Enter")
    save_draft(page)

    expected = np.array([[0, 0.5], [4.05, 0], [0, 4], [0, 2.25]])
    assert dashboard.load_room().zones[ZONE_NAME].floor - MAP_ORIGIN == pytest.approx(expected)


def test_draft_survives_a_rejected_save(page, dashboard):
    click_buttons(page, "Edit", "door", "Swap in and out", ZONE_NAME, "Delete zone")
    dashboard.path.chmod(0o444)
    click_buttons(page, "Save")
    expect(page.locator("#save-error")).to_contain_text("read-only")

    dashboard.path.chmod(0o644)
    save_draft(page)

    room = dashboard.load_room()
    assert not room.zones
    assert (room.lines["door"].floor - MAP_ORIGIN).tolist() == [[4, 0], [0, 0]]


def test_shapes_are_drawn_by_touch_on_a_single_camera_image(browser, tmp_path):
    dashboard = DashboardHarness(tmp_path, SINGLE_CAMERA_YAML + "history: false\n")
    dashboard.occupancy = Occupancy(1.0, Status.OK, 1, ("door",))
    boxes = replace(Boxes.from_arrays([[20, 30, 8, 8, 0]], [1], (80, 60)), ids=np.array([1]))
    dashboard.published_values = {("counted", "door"): boxes, ("image", "door"): JPEG}
    with dashboard, open_page(browser, dashboard, PHONE) as page:
        expect(page.locator(".person")).to_have_count(1)
        click_buttons(page, "Day")
        expect(page.locator("#chart-caption")).to_contain_text("disables the history")
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]
        assert ("image", "door") not in dashboard.topic_cache.expire_topics()

        click_buttons(page, "Edit")
        image = page.locator("#camera-image")
        for shape_type, points in (("mask", TRIANGLE + TRIANGLE[:1]), ("line", TRIANGLE[1:])):
            expect(image).to_be_visible()
            click_buttons(page, f"Add {shape_type}")
            for x, y in points:
                page.touchscreen.tap(*get_pixel(image, x, y))
        # The line points down, so inward is to the right.
        assert get_pixel(page.locator(".inward"))[0] > get_pixel(image)[0]

        click_buttons(page, "Add zone", "Insert at center")
        session = page.context.new_cdp_session(page)
        for event_type, pixels in [
            ("touchStart", [get_pixel(page.locator("[data-vertex='0']"))]),
            ("touchMove", [get_pixel(image, 0.2, 0.1)]),
            ("touchEnd", []),
        ]:
            event = {"type": event_type, "touchPoints": [{"x": x, "y": y} for x, y in pixels]}
            session.send("Input.dispatchTouchEvent", event)
        save_draft(page)

    room = dashboard.load_room()
    points = np.array(room.cameras["door"].exclude["mask 1"] + room.lines["line 1"].image)
    assert points == pytest.approx(np.array(TRIANGLE + TRIANGLE[1:]), abs=0.01)
    assert room.zones["zone 1"].image[0] == pytest.approx((0.2, 0.1), abs=0.01)


# Over plain HTTP, a browser sends Sec-Fetch-Site to 127.0.0.1 but not to a host name.
@pytest.mark.parametrize(
    ("host", "credentials", "config"),
    [
        ("127.0.0.1", "", "true"),
        ("room.test", "anyone:long-enough@", "{token: long-enough, share_pictures: true}"),
    ],
)
def test_other_site_can_link_to_the_page_but_not_read_or_save(
    browser, tmp_path, other_site_port, host, credentials, config
):
    room_yaml = f"{SINGLE_CAMERA_YAML}dashboard: {config}"
    body = {"changes": [{"after": make_shape("new")}]}
    with DashboardHarness(tmp_path, room_yaml) as dashboard, browser.new_context() as context:
        dashboard.published_values["image", "door"] = JPEG
        base_url = f"http://{host}:{dashboard.port}"
        page = context.new_page()
        page.goto(f"http://{credentials}{host}:{dashboard.port}/#token={SESSION_TOKEN}")
        click_buttons(page, "Show image")
        expect(page.locator("#camera-image")).to_be_visible()

        other_page = context.new_page()
        for other_host in (host, "other.test"):
            other_page.goto(f"http://{other_host}:{other_site_port}")
            assert other_page.evaluate(CROSS_SITE_SCRIPT, [base_url, body]) == [False] * 4
            assert not other_page.frames[1].locator("#count").count()
        assert dashboard.path.read_text() == room_yaml

        if not credentials:  # as after DNS rebinding
            response = other_page.goto(f"http://other.test:{dashboard.port}/api/occupancy")
            assert response.status == 403
        other_page.evaluate("(url) => { location = url }", base_url)
        expect(other_page.locator("#room")).to_have_text("room")
