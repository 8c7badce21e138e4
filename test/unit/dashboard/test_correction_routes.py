"""The corrections API of the dashboard."""

import pytest
import yaml
from support.common import read_demo_config
from support.corrections import create_dashboard

URL = "/api/corrections"


@pytest.fixture(autouse=True)
def _use_own_state_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


@pytest.fixture
def client(tmp_path):
    return create_dashboard(tmp_path)[0].client


def test_requests_need_the_token(client):
    del client.environ_base["HTTP_AUTHORIZATION"]
    assert client.get(URL).status_code == 401
    assert client.post(URL, json={"action": "add_all"}).status_code == 401


def test_form_body_is_refused(client):
    assert client.post(URL, data='{"action": "add_all"}').status_code == 415


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ([], "the body"),
        ({"action": "list"}, "action"),
        ({"action": "add_box"}, "needs `camera`"),
        ({"action": "add_box", "camera": "a", "box": [1, 2]}, "box"),
        ({"action": "add_all", "camera": ""}, "`camera` must be one of a"),
        ({"action": "remove", "ids": ["\0"]}, "ids"),
    ],
)
def test_invalid_body_names_its_cause(client, body, cause):
    response = client.post(URL, json=body)
    assert response.status_code in (400, 404)
    assert cause in response.json["error"]


def test_empty_room_reports_the_camera_that_cannot_be_corrected(tmp_path):
    camera = read_demo_config()["cameras"]["camera_1"]
    calibration = {"lens": camera["lens"], "pose": camera["pose"]}
    cameras = {
        "a": {"topic": "/a", **calibration},
        "b": {"detections": {"topic": "/b"}, **calibration},
    }
    dashboard, _ = create_dashboard(tmp_path, yaml.safe_dump({"rate": 5, "cameras": cameras}))
    first, second = dashboard.client.post(URL, json={"action": "add_all"}).json["cameras"]
    assert (first["error"], len(first["corrections"])) == ("", 2)
    assert "external detector" in second["error"]
