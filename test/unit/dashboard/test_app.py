import time
from dataclasses import replace

import pytest
import yaml
from support.common import read_demo_config
from support.dashboards import SINGLE_CAMERA_YAML, DashboardHarness, make_shape

from fisheye_perception.config.zones import MAX_SHAPES
from fisheye_perception.dashboard import editor
from fisheye_perception.dashboard.app import SECURITY_HEADERS
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.history.recorder import HistoryRecorder
from fisheye_perception.types import Boxes, Occupancy, Status

OCCUPANCY = Occupancy(9.0, Status.OK, 3, ("door",))


@pytest.fixture
def dashboard(tmp_path):
    return DashboardHarness(tmp_path)


def make_addition(name, **fields):
    return {"changes": [{"after": make_shape(name, **fields)}]}


@pytest.mark.parametrize(
    ("path", "expected_status"),
    [
        ("/", 200),
        ("/static/page.css", 200),
        ("/static/../app.py", 404),
        ("/api/state?camera=hall", 404),
        ("/api/image", 404),
        ("/api/history?range=year", 400),
    ],
)
def test_get_has_status_and_security_headers(dashboard, path, expected_status):
    with dashboard.client.get(path) as response:
        assert response.status_code == expected_status
        assert SECURITY_HEADERS.items() <= dict(response.headers).items()


def test_wrong_method_gives_a_json_error_and_the_allowed_methods(dashboard):
    response = dashboard.client.post("/metrics")

    assert response.status_code == 405
    assert "GET" in response.allow
    assert response.json["error"]


@pytest.mark.parametrize(
    ("options", "expected_status"),
    [
        ({"data": '{"changes": []}', "content_type": "text/plain"}, 415),
        ({"data": "{", "content_type": "application/json"}, 400),
        ({"data": "[" * 10**5, "content_type": "application/json"}, 400),
        ({"json": []}, 422),
        ({"json": make_addition("a\nb: c")}, 422),
        ({"json": make_addition("\ud800")}, 422),
        ({"json": make_addition("a", points=[[1e999, 0]] * 3)}, 422),
        ({"json": {"changes": [{"before": make_shape("missing"), "after": make_shape("a")}]}}, 409),
    ],
)
def test_invalid_save_is_rejected_and_changes_nothing(dashboard, options, expected_status):
    response = dashboard.client.post("/api/layout", **options)

    assert response.status_code == expected_status
    assert response.json["error"]
    assert dashboard.path.read_text() == SINGLE_CAMERA_YAML


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"name": ""}, "needs a name of 1 to 60 characters"),
        ({"name": "valid"}, "named “valid” already exists"),
        ({"capacity": "2.5"}, "a whole number from 1 to 1,000,000"),
        ({"capacity": 1e30}, "a whole number from 1 to 1,000,000"),
        ({"capacity": 0}, "a whole number from 1 to 1,000,000"),
        ({"points": [[0, 0], [1, 1], [1, 0], [0, 1]]}, "“desk” has edges that cross"),
    ],
)
def test_refusal_identifies_the_change_and_its_cause(dashboard, fields, expected_error):
    changes = [{"after": make_shape("valid")}, {"after": make_shape("desk") | fields}]

    refusal = dashboard.client.post("/api/layout", json={"changes": changes}).json

    assert refusal["change_index"] == 1
    assert expected_error in refusal["error"]


def test_refusal_identifies_the_shape_that_exceeds_the_limit(dashboard):
    changes = [{"after": make_shape(str(index))} for index in range(MAX_SHAPES + 1)]

    refusal = dashboard.client.post("/api/layout", json={"changes": changes}).json

    assert refusal["change_index"] == MAX_SHAPES


@pytest.mark.parametrize(
    ("shape", "expected_names"),
    [
        (make_shape("far", points=[[900, 0], [901, 0], [901, 1]]), ["far"]),
        (make_shape("near", points=[[2, 2], [3, 2], [3, 3]]), []),
        (make_shape("all", "mask", "camera_2", [[0, 0], [1, 0], [1, 1], [0, 1]]), ["camera_2"]),
        (make_shape("tv", "mask", "camera_2"), []),
    ],
)
def test_warnings_name_an_unseen_zone_or_a_wholly_excluded_image(tmp_path, shape, expected_names):
    room_yaml = yaml.safe_dump(read_demo_config())
    dashboard = DashboardHarness(tmp_path, room_yaml)
    changes = [{"after": make_shape("incomplete", points=[[0, 0]])}, {"after": shape}]

    warnings = dashboard.client.post("/api/warnings", json={"changes": changes}).json["warnings"]

    assert all(name in text for name, text in zip(expected_names, warnings, strict=True))
    assert dashboard.path.read_text() == room_yaml


def test_save_returns_the_layout_with_a_new_revision(dashboard):
    old_revision = dashboard.client.get("/api/state").json["revision"]

    layout = dashboard.client.post("/api/layout", json=make_addition("desk")).json

    assert layout["shapes"] == [make_shape("desk")]
    assert dashboard.client.get("/api/state").json["revision"] == layout["revision"] != old_revision


def test_unexpected_exception_text_is_neither_sent_nor_logged(dashboard, monkeypatch, caplog):
    monkeypatch.setattr(editor, "save_changes", lambda *_: int("hunter2"))

    response = dashboard.client.post("/api/layout", json={"changes": []})

    assert response.status_code == 500
    assert "ValueError" in caplog.text
    assert "hunter2" not in response.text + caplog.text


def test_responses_contain_no_source_secret_or_fault_detail(dashboard):
    client = dashboard.client
    client.get("/api/state")
    for node_name, fault in {
        "door/driver": Fault(FaultCode.SOURCE_ERROR, "no frames", "door", "camera.example: 401"),
        "fusion": Fault(FaultCode.HISTORY_ERROR, "disk full", detail="/home/hunter2"),
    }.items():
        dashboard.topic_cache.store_value(("diagnostics", ""), [fault], node_name)
    dashboard.path.write_text(SINGLE_CAMERA_YAML + "dashboard: {token: *hunter2}")

    state = client.get("/api/state")
    save = client.post("/api/layout", json={"changes": []})

    assert state.json["cameras"] == {"door": {"state": "down", "reason": "no frames"}}
    history_message, config_message = state.json["fault_messages"]
    assert history_message == "disk full"
    assert "fisheye check" in config_message
    assert save.status_code == 409
    text = state.text + save.text + client.get("/api/layout").text
    assert "hunter2" not in text
    assert "camera.example" not in text


def test_state_has_no_positions_when_count_is_unknown(dashboard):
    dashboard.published_values["people", ""] = {"people": [[1, 0, 0]]}
    dashboard.client.get("/api/state")
    assert dashboard.client.get("/api/state").json["positions"] is None

    dashboard.occupancy = OCCUPANCY
    assert dashboard.client.get("/api/state").json["positions"] == {"people": [[1, 0, 0]]}


def test_count_is_no_lower_bound_when_degraded_with_every_camera_live(dashboard):
    dashboard.occupancy = replace(OCCUPANCY, status=Status.DEGRADED)

    assert dashboard.client.get("/api/state").json["is_lower_bound"] is False


def test_missing_image_of_remote_camera_names_its_host(tmp_path):
    dashboard = DashboardHarness(tmp_path, SINGLE_CAMERA_YAML + "    host: attic\nhost: cellar")
    assert "waiting" in dashboard.client.get("/api/image?camera=door").json["error"]

    dashboard.now += 60
    response = dashboard.client.get("/api/image?camera=door")

    assert response.status_code == 503
    assert "from attic" in response.json["error"]
    assert "share_pictures" in response.json["error"]


def test_missing_history_is_explained_without_its_path(dashboard):
    series = dashboard.client.get("/api/history?range=week").json

    assert series["samples"] == []
    assert series["unavailable_reason"].startswith("no history yet")


def test_history_of_a_recording_is_explained(tmp_path):
    dashboard = DashboardHarness(tmp_path, "cameras: {door: {source: a.mp4}}")

    assert "recordings_as_live" in dashboard.client.get("/api/history").json["unavailable_reason"]


def test_history_omits_unknown_steps_and_marks_incomplete_ones(tmp_path):
    dashboard = DashboardHarness(tmp_path, SINGLE_CAMERA_YAML + "rate: 1")
    recorder = HistoryRecorder(dashboard.load_room())
    start = int(time.time()) // 60 * 60 - 600
    unknown = OCCUPANCY.as_unknown(0.0)
    degraded = replace(OCCUPANCY, status=Status.DEGRADED, count=1)
    occupancies = [OCCUPANCY] * 100 + [unknown] * 80 + [degraded] * 60
    for second, occupancy in enumerate(occupancies, 1):  # each covers the second before it
        recorder.update(start + second, occupancy)
    recorder.close(time.time())

    series = dashboard.client.get("/api/history?range=hour").json

    assert series["samples"] == [[start, 3, 3], [start + 60, 3, 3], [start + 180, 1, 1]]
    assert series["marks"] == [[start + 60, 20, 0], [start + 180, 0, 60]]


def test_zone_in_a_black_corner_has_a_warning(tmp_path):
    dashboard = DashboardHarness(tmp_path)
    dashboard.published_values["counted", "door"] = Boxes.from_arrays([], [], (1920, 1080))
    dashboard.client.get("/api/state?camera=door")
    zone = make_shape("corner", camera="door", points=[[0, 0], [0.1, 0], [0, 0.1]])

    response = dashboard.client.post("/api/warnings", json={"changes": [{"after": zone}]})

    [warning] = response.json["warnings"]
    assert "corner" in warning


@pytest.mark.parametrize("route", ["desk-hold", "floor-plan", "hand-counts", "placement"])
def test_deeply_nested_json_is_a_bad_request(tmp_path, route):
    client = DashboardHarness(tmp_path).client

    response = client.post(f"/api/{route}", data="[" * 900_000, content_type="application/json")

    assert response.status_code == 400
