from dataclasses import replace

import pytest
from support.dashboards import SINGLE_CAMERA_YAML, DashboardHarness, make_shape

from fisheye_perception.types import DeskState, Status

ROOM_YAML = f"{SINGLE_CAMERA_YAML}desks:\n  A1: {{floor: [1.50, 2], hold: 1 h}}  # window\n"
SAVED_DESK = make_shape("A1", "desk", points=[[1.5, 2]])


@pytest.fixture
def dashboard(tmp_path):
    return DashboardHarness(tmp_path, ROOM_YAML)


def save_desk(dashboard, before, after):
    return dashboard.client.post(
        "/api/layout", json={"changes": [{"before": before, "after": after}]}
    )


def test_unknown_desk_is_neither_free_nor_a_sample(dashboard):
    desks = (DeskState("a", True), DeskState("b", False), DeskState("c"))
    dashboard.occupancy = replace(dashboard.occupancy, status=Status.OK, count=1, desks=desks)

    body = dashboard.client.get("/api/occupancy").json
    metrics = dashboard.client.get("/metrics").text.splitlines()

    assert body["desks"] == {"a": "occupied", "b": "free", "c": "unknown"}
    assert body["free_desks"] == 1
    assert [line for line in metrics if line.startswith("fisheye") and "desk" in line] == [
        'fisheye_free_desks{room="room"} 1.0',
        'fisheye_desk_occupied{desk="a",room="room"} 1.0',
        'fisheye_desk_occupied{desk="b",room="room"} 0.0',
    ]


def test_edited_desk_keeps_its_hold_comment_and_identity(dashboard):
    save_desk(dashboard, SAVED_DESK, SAVED_DESK | {"name": "B1", "points": [[1.5, 3]]})

    assert "B1: {floor: [1.50, 3.0], hold: 1 h, id: A1}  # window" in dashboard.path.read_text()


def test_desk_with_two_points_is_rejected(dashboard):
    response = save_desk(dashboard, None, make_shape("B", "desk", points=[[0, 0], [1, 1]]))

    assert (response.status_code, response.json["error"]) == (422, "the desk “B” needs one point")
    assert dashboard.path.read_text() == ROOM_YAML


def test_hold_is_saved_and_applied(dashboard):
    assert dashboard.client.post("/api/desk-hold", json={"hold": "2 min"}).json == {"hold": "2 min"}
    assert dashboard.path.read_text() == f"{ROOM_YAML}desk_hold: 2 min\n"


@pytest.mark.parametrize(("body", "status"), [({"hold": "5"}, 422), ({"hold": 5}, 400), ([], 400)])
def test_invalid_hold_changes_nothing(dashboard, body, status):
    assert dashboard.client.post("/api/desk-hold", json=body).status_code == status
    assert dashboard.path.read_text() == ROOM_YAML


def test_hold_needs_the_token(dashboard):
    response = dashboard.app.test_client().post("/api/desk-hold", json={"hold": "2 min"})

    assert response.status_code in (401, 403)
    assert dashboard.path.read_text() == ROOM_YAML
