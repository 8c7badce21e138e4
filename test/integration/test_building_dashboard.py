import time
from contextlib import closing
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.buildings import make_room_occupancy, save_building, write_minutes
from support.dashboards import launch_browser
from support.pages import PHONE, click_buttons, open_page

from fisheye_perception.config.building import load_building_config
from fisheye_perception.dashboard.app import SECURITY_HEADERS
from fisheye_perception.dashboard.building import BuildingApp
from fisheye_perception.dashboard.server import DashboardServer
from fisheye_perception.occupancy.building import build_building_state
from fisheye_perception.types import DeskState, Status

TOKEN = "a-long-token"
SHARED_DASHBOARD = {"address": "0.0.0.0", "token": TOKEN}
PATHS = ["/", "/api/occupancy", "/api/state", "/api/history", "/api/report-range", "/metrics"]
PATHS += ["/report.html", "/report.csv"]


def create_app(directory, rooms, occupancies, **raw_config):
    building = load_building_config(save_building(directory, rooms, **raw_config))
    ports = {room.name: building.get_dashboard_port(path) for path, room in building.rooms.items()}
    return BuildingApp(
        building, lambda: build_building_state(building, occupancies, 1), list, ports
    )


def write_recent_minutes(directory, name, count):
    write_minutes(directory, name, int(time.time()) // 60 * 60 - 1800, [count] * 10)


def read_samples(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (sample.name, sample.labels.get("room")): sample.value
        for family in families
        for sample in family.samples
    }


def test_total_with_a_missing_room_is_a_lower_bound(tmp_path):
    lab = make_room_occupancy(3, capacity=5, desks=(DeskState("a", False), DeskState("b", True)))
    client = create_app(tmp_path, {"lab": {}, "hall": {}, "bad": None}, {"lab": lab}).test_client()

    body = client.get("/api/occupancy").json
    samples = read_samples(client)

    assert (body["count"], body["status"], body["lower_bound"]) == (3, "DEGRADED", True)
    assert (body["missing_rooms"], body["capacity"]) == (["hall", "bad.yaml"], None)
    assert [room["count"] for room in body["rooms"].values()] == [3, None, None]
    assert (body["free_desks"], body["rooms"]["lab"]["capacity"]) == (1, 5)
    assert samples["fisheye_building_people", None] == samples["fisheye_people", "lab"] == 3
    assert samples["fisheye_building_room_missing", "hall"] == 1
    assert ("fisheye_people", "hall") not in samples


def test_total_without_a_room_is_not_zero(tmp_path):
    client = create_app(tmp_path, {"lab": {}}, {}).test_client()

    assert client.get("/api/occupancy").json["count"] is None
    assert ("fisheye_building_people", None) not in read_samples(client)
    report = client.get("/report.html")
    assert (report.status_code, str(tmp_path) in report.text) == (422, False)


@pytest.mark.parametrize("path", PATHS)
def test_configured_token_protects_every_route(tmp_path, path):
    write_recent_minutes(tmp_path, "lab", 2)
    client = create_app(tmp_path, {"lab": {}}, {}, dashboard=SHARED_DASHBOARD).test_client()

    assert client.get(path).status_code == 401
    assert client.get(path, auth=("any", TOKEN)).status_code == 200


def test_page_without_a_token_is_local_and_has_the_security_headers(tmp_path):
    client = create_app(tmp_path, {"lab": {}}, {}).test_client()

    assert SECURITY_HEADERS.items() <= dict(client.get("/").headers).items()
    assert client.get("/api/occupancy", base_url="http://other.test").status_code == 403


@pytest.mark.parametrize(
    ("room", "page_host", "expected"),
    [
        ({}, "localhost", "http://127.0.0.1:8484/"),
        ({}, "server.test", None),
        ({"host": "west"}, "localhost", None),
        ({"dashboard": SHARED_DASHBOARD}, "server.test:8400", "http://server.test:8484/"),
        ({"dashboard": SHARED_DASHBOARD, "host": "west"}, "server.test", "http://west:8484/"),
        ({"dashboard": {"address": "::1", "port": 9000}}, "localhost", "http://[::1]:9000/"),
        ({"dashboard": False}, "localhost", None),
    ],
)
def test_room_is_linked_only_if_the_browser_can_reach_it(tmp_path, room, page_host, expected):
    app = create_app(tmp_path, {"lab": room}, {}, dashboard=SHARED_DASHBOARD, host="east")

    response = app.test_client().get("/api/state", base_url=f"http://{page_host}", auth=("", TOKEN))

    assert response.json["rooms"][0]["url"] == expected


def test_chart_sums_the_histories(tmp_path):
    write_recent_minutes(tmp_path, "lab", 2)
    write_recent_minutes(tmp_path, "hall", 3)
    client = create_app(tmp_path, {"lab": {}, "hall": {}}, {}).test_client()

    samples = client.get("/api/history?range=hour").json["samples"]

    assert samples[5][1:] == [5, 5]


def test_page_shows_filters_and_reports_on_a_phone(tmp_path):
    names = [f"meeting_room_on_the_east_side_{index}" for index in range(12)]
    occupancies = {name: make_room_occupancy(1, capacity=4) for name in names[1:]}
    occupancies[names[1]] = make_room_occupancy(2, Status.DEGRADED, desks=(DeskState("a", False),))
    write_recent_minutes(tmp_path, names[1], 2)
    app = create_app(tmp_path, {name: {} for name in names}, occupancies)

    with (
        closing(DashboardServer(app, "127.0.0.1", 0)) as server,
        launch_browser() as browser,
        open_page(browser, SimpleNamespace(port=server.port), PHONE, token=None) as page,
    ):
        from playwright.sync_api import expect

        rooms = page.locator("#rooms a")
        expect(page.locator(".count-row")).to_have_text("12 or more", timeout=30_000)
        assert f"Not in the total: {names[0]}" in page.inner_text("#total-notes")
        assert "1 of 1 desks free" in rooms.nth(1).inner_text()
        assert rooms.nth(2).get_attribute("href") == "http://127.0.0.1:8486/"
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]
        click_buttons(page, "Problems")
        expect(rooms).to_have_count(2, timeout=30_000)
        page.fill("#room-search", "Side 0")
        expect(rooms).to_have_count(1, timeout=30_000)
        page.click("#reports summary")
        with page.expect_popup() as popup:
            page.click("#report-html")
        assert "lower bounds" in popup.value.inner_text("#lower-bound")
