"""The floor plan's routes, and the drawing in the room file."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
from support.dashboards import SINGLE_CAMERA_YAML, DashboardHarness
from support.drawings import decode_image, encode_image, make_camera_jpeg, make_drawing

from fisheye_perception.config.floor_plan import FloorPlanConfig
from fisheye_perception.dashboard import floor_plan
from fisheye_perception.errors import InputError
from fisheye_perception.fusion.camera_view import UNCALIBRATED_POSE
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.io import drawing, drawing_converter

PNG = encode_image(make_drawing())
OTHER_PNG = encode_image(make_drawing((300, 300)))
PLACEMENT = {"width": 12.5, "position": [1, -2], "yaw": 30}
HANDWRITTEN_YAML = SINGLE_CAMERA_YAML + "floor_plan: {image: plan.png, width: 10}  # by hand\n"
NO_TOKEN = {"HTTP_AUTHORIZATION": ""}
VIEW_URL = "/api/floor-plan/view?camera=door"


@pytest.fixture
def dashboard(tmp_path, monkeypatch):
    """Converts in this process, which is faster."""
    for module in (drawing, floor_plan):
        monkeypatch.setattr(
            module,
            "convert_drawing",
            lambda content: drawing.Drawing(drawing_converter.convert_to_webp(content)),
        )
    dashboard = DashboardHarness(tmp_path)
    jpeg = make_camera_jpeg(Lens.from_image_size((320, 320)), UNCALIBRATED_POSE, (1, 1))
    dashboard.published_values["image", "door"] = jpeg
    return dashboard


def send_chunk(dashboard, chunk, content_type="application/octet-stream", **query):
    query = {"upload_id": "a", "offset": 0, "size": len(chunk)} | query
    url = "/api/floor-plan/upload"
    return dashboard.client.post(url, query_string=query, data=chunk, content_type=content_type)


def save_placement(dashboard, placement=PLACEMENT, upload_id="a"):
    body = {"placement": placement, "upload_id": upload_id}
    return dashboard.client.post("/api/floor-plan", json=body)


def list_file_names(dashboard):
    return sorted(path.name for path in dashboard.path.parent.iterdir())


def test_chunked_upload_is_saved_beside_the_room_file(dashboard):
    dashboard.path.chmod(0o640)
    send_chunk(dashboard, PNG[:100], size=len(PNG))
    send_chunk(dashboard, PNG[100:], size=len(PNG), offset=100)
    assert list_file_names(dashboard) == ["room.yaml"]

    description = save_placement(dashboard).json["drawing"]

    assert description.items() >= (PLACEMENT | {"aspect_ratio": 2}).items()
    path = dashboard.path.with_name(f"room.floor-plan-{description['checksum']}.webp")
    assert dashboard.path.read_text().startswith(SINGLE_CAMERA_YAML)
    assert f"image: {path.name}" in dashboard.path.read_text()
    assert path.stat().st_mode & 0o777 == 0o640
    response = dashboard.client.get("/api/floor-plan/drawing", environ_overrides=NO_TOKEN)
    assert response.data == path.read_bytes()


def test_replacing_and_removing_delete_the_uploaded_file(dashboard):
    for content in (PNG, OTHER_PNG, OTHER_PNG):
        send_chunk(dashboard, content)
        checksum = save_placement(dashboard).json["drawing"]["checksum"]
        assert list_file_names(dashboard) == [f"room.floor-plan-{checksum}.webp", "room.yaml"]

    assert save_placement(dashboard, None).json["drawing"] is None
    assert list_file_names(dashboard) == ["room.yaml"]
    assert dashboard.path.read_text() == SINGLE_CAMERA_YAML


def test_handwritten_key_applies_without_a_restart(dashboard):
    dashboard.path.write_text(HANDWRITTEN_YAML)
    for content, expected_aspect_ratio in ((PNG, 2), (OTHER_PNG, 1)):
        dashboard.path.with_name("plan.png").write_bytes(content)

        description = dashboard.client.get("/api/floor-plan").json["drawing"]

        assert (description["width"], description["aspect_ratio"]) == (10, expected_aspect_ratio)
    assert dashboard.client.get("/api/state").json["fault_messages"] == []


def test_file_that_a_user_named_is_never_deleted(dashboard):
    dashboard.path.write_text(HANDWRITTEN_YAML)
    dashboard.path.with_name("plan.png").write_bytes(PNG)

    assert save_placement(dashboard, upload_id=None).json["drawing"]["yaw"] == 30
    assert "image: plan.png" in dashboard.path.read_text()
    assert "# by hand" in dashboard.path.read_text()
    save_placement(dashboard, None)

    assert list_file_names(dashboard) == ["plan.png", "room.yaml"]


def test_missing_drawing_is_reported_only_with_the_token(tmp_path):
    dashboard = DashboardHarness(tmp_path, HANDWRITTEN_YAML)

    assert "plan.png: no such file" in dashboard.client.get("/api/floor-plan").json["error"]
    assert dashboard.client.get("/api/floor-plan", environ_overrides=NO_TOKEN).json["error"] == ""
    assert dashboard.client.get("/api/state").json["fault_messages"] == []
    assert drawing.embed_drawing(dashboard.load_room().floor_plan) is None


def test_refused_save_leaves_no_file(dashboard):
    send_chunk(dashboard, PNG)
    dashboard.path.chmod(0o444)

    assert "is read-only" in save_placement(dashboard).json["error"]
    assert list_file_names(dashboard) == ["room.yaml"]


def test_oversized_file_is_refused_at_its_first_chunk(dashboard):
    response = send_chunk(dashboard, b"x", size=60 * 2**20)

    assert "the file has 60.0 MB; the limit is 50 MB" in response.json["error"]


def test_replaced_upload_is_neither_continued_nor_saved(dashboard):
    send_chunk(dashboard, PNG[:100], size=len(PNG))
    send_chunk(dashboard, OTHER_PNG, upload_id="b")

    assert send_chunk(dashboard, PNG[100:], size=len(PNG), offset=100).status_code == 409
    assert save_placement(dashboard).status_code == 409


@pytest.mark.parametrize("change", [{"width": 0}, {"yaw": "nan"}, {"image": "other.png"}])
def test_invalid_placement_is_refused(dashboard, change):
    send_chunk(dashboard, PNG)

    response = save_placement(dashboard, PLACEMENT | change)

    assert response.status_code == 422
    assert next(iter(change)) in response.json["error"]


def test_writing_needs_the_token_and_a_body_that_no_form_sends(dashboard):
    assert send_chunk(dashboard, PNG, "text/plain").status_code == 415
    dashboard.client.environ_base |= NO_TOKEN

    assert send_chunk(dashboard, PNG).status_code == 401
    assert save_placement(dashboard, None).status_code == 401


def test_view_of_an_uncalibrated_camera_is_served_and_not_stored(dashboard):
    assert dashboard.client.get(VIEW_URL).status_code == 204

    assert decode_image(dashboard.client.get(VIEW_URL).data).shape == (768, 768, 3)
    assert list_file_names(dashboard) == ["room.yaml"]


def test_view_is_refused_without_the_token(dashboard):
    dashboard.client.get(VIEW_URL)
    dashboard.client.environ_base |= NO_TOKEN

    assert dashboard.client.get(VIEW_URL).status_code == 401
    assert dashboard.client.get("/api/floor-plan").json["view_cameras"] == []


def test_view_is_refused_during_a_pause(dashboard):
    dashboard.client.get(VIEW_URL)
    dashboard.occupancy = replace(dashboard.occupancy, paused=True)

    assert dashboard.client.get(VIEW_URL).status_code == 503


def test_child_process_reports_its_input_error():
    with pytest.raises(InputError, match="is a DWG file"):
        drawing.convert_drawing(b"AC1032")


def test_conversion_timeout_is_an_input_error(monkeypatch):
    def raise_timeout(command, timeout, **_):
        raise subprocess.TimeoutExpired(command, timeout)

    monkeypatch.setattr(subprocess, "run", raise_timeout)

    with pytest.raises(InputError, match="was not converted in 60 s"):
        drawing.convert_drawing(PNG)


@pytest.mark.usefixtures("dashboard")
def test_embedded_corners_are_rotated_and_clamped_near_the_room(tmp_path):
    (path := tmp_path / "plan.png").write_bytes(PNG)
    config = FloorPlanConfig(image=str(path), width=12, position=(1, 0), yaw=90)

    corners = drawing.embed_drawing(config).clamp_corners(np.array([[0.0, 0], [1, 1]]))

    assert corners == pytest.approx(np.array([[4, -4], [4, 5], [-2, 5], [-2, -4]]))
