import json
import re
import stat
from pathlib import Path
from urllib.parse import unquote, urlparse

import numpy as np
import pytest
import yaml
from support.common import DEMO_DIRECTORY, run_cli
from support.servers import PASSWORD, find_free_port, serve_mjpeg_camera

from fisheye_perception.cli.init import init
from fisheye_perception.config.camera import lens_to_raw_config, pose_to_raw_config
from fisheye_perception.config.editor import ConfigEditor
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.errors import InputError
from fisheye_perception.io.image_codec import encode_jpeg

ROOM_PATH = Path("room.yaml")
URL = "rtsp://camera.example/main"  # only written, never opened


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def unreachable_url():
    return f"rtsp://admin:{PASSWORD}@127.0.0.1:{find_free_port()}/main"


def load_room(path=ROOM_PATH):
    return load_room_config(path, allow_uncalibrated=True)


def test_stream_and_video_are_probed_and_written_privately(demo_image):
    with serve_mjpeg_camera(encode_jpeg(demo_image)) as url:
        url = url.replace("://", f"://admin:{PASSWORD}@")
        output = run_cli("init", f"door={url}", DEMO_DIRECTORY / "camera_2.mp4", "--name", "lab")

    assert re.search(r"door: 1024 x 1024, [^,]+, fisheye circle of 9", output)
    assert "camera_2:  # 1024 x 1024, 4 frames per second" in ROOM_PATH.read_text()
    assert "fisheye calibrate room.yaml --height" in output
    assert PASSWORD not in output
    assert stat.S_IMODE(ROOM_PATH.stat().st_mode) == 0o600
    assert (load_room().name, load_room().cameras["door"].source) == ("lab", url)


def test_tiled_view_is_refused_by_name(demo_image):
    Path("tiles.jpg").write_bytes(encode_jpeg(np.tile(demo_image[256:768, 256:768], (2, 2, 1))))

    assert "door: the image is a tiled view" in run_cli("init", "door=tiles.jpg", fails=True)
    assert not ROOM_PATH.exists()


def test_calibration_keeps_every_line_of_the_template(demo_room):
    init(URL, URL, no_probe=True)
    template_lines = ROOM_PATH.read_text().splitlines()
    camera = demo_room.cameras["camera_1"]
    calibration = {"lens": lens_to_raw_config(camera.lens), "pose": pose_to_raw_config(camera.pose)}

    ConfigEditor(ROOM_PATH, Path()).save(ROOM_PATH, dict.fromkeys(load_room().cameras, calibration))

    lines = ROOM_PATH.read_text().splitlines()
    assert [line for line in lines if line in template_lines] == template_lines
    assert load_room_config(ROOM_PATH).cameras["camera_2"].pose == camera.pose


@pytest.mark.parametrize(("camera_count", "broker"), [(1, None), (2, "mqtt://localhost")])
def test_uncommented_examples_load_and_match_the_named_schema(camera_count, broker):
    jsonschema = pytest.importorskip("jsonschema", reason="needs the `test` extra")
    init(*[URL] * camera_count, mqtt=broker, no_probe=True)
    assert bool(load_room().mqtt) == bool(broker)
    first_line, text = ROOM_PATH.read_text().split("\n", 1)

    ROOM_PATH.write_text(re.sub(r"(?m)^( *)# (?= *[a-z_]+:)", r"\1", text))

    room = load_room()
    assert all([room.zones, room.lines, room.capacity, room.mqtt, room.bacnet])
    assert room.dashboard.token and room.cameras["camera_1"].exclude
    schema_url = urlparse(first_line.removeprefix("# yaml-language-server: $schema="))
    assert schema_url.scheme == "file"
    schema = json.loads(Path(unquote(schema_url.path)).read_text())
    jsonschema.validate(yaml.safe_load(ROOM_PATH.read_text()), schema)


def test_any_url_and_name_round_trip(rng):
    fragments = [*"\"'#=\\{}[],&*!%é😀\t", ": ", " #", "${NAME}", "\N{LINE SEPARATOR}", "a"]
    urls = [f"{URL}/{''.join(rng.choice(fragments, 12))}x" for _ in range(20)]

    init(*urls[:-2], f"null={urls[-2]}", f"no={urls[-1]}", no_probe=True)

    assert [camera.source for camera in load_room().cameras.values()] == urls
    assert list(load_room().cameras)[-3:] == ["camera_18", "null", "no"]


def test_paths_topics_and_devices_are_distinguished():
    Path("a=b #1.mp4").symlink_to(DEMO_DIRECTORY / "camera_1.mp4")
    path = Path("rooms/lab.yaml")

    init("a=b #1.mp4", "/usb_cam/image_raw", "usb=/dev/video9", output=path, no_probe=True)

    video, topic, device = load_room(path).cameras.values()
    assert Path(video.source).samefile("a=b #1.mp4")
    assert (topic.topic, device.source) == ("/usb_cam/image_raw", "/dev/video9")


def test_unset_variable_is_reported_and_nothing_is_written(unreachable_url, capsys):
    with pytest.raises(InputError, match="nothing was written"):
        init(unreachable_url.replace(PASSWORD, "${CAMERA_PASSWORD}"))

    assert "CAMERA_PASSWORD is not set" in capsys.readouterr().out
    assert not ROOM_PATH.exists()


def test_variable_is_expanded_for_the_probe_but_not_in_the_file(demo_image, monkeypatch, capsys):
    monkeypatch.setattr("fisheye_perception.cli.init.PROBE_SECONDS", 0.2)
    monkeypatch.setenv("CAMERA_PASSWORD", f"{PASSWORD}#@")
    with serve_mjpeg_camera(encode_jpeg(demo_image)) as url:
        init(url := url.replace("://", "://admin:${CAMERA_PASSWORD}@"))

    assert load_room().cameras["camera_1"].source == url
    assert PASSWORD not in ROOM_PATH.read_text() + capsys.readouterr().out
    (reference_path := Path("default_mode")).touch()
    assert ROOM_PATH.stat().st_mode == reference_path.stat().st_mode


def test_existing_file_is_replaced_only_with_force(unreachable_url):
    ROOM_PATH.write_text("existing")
    with pytest.raises(InputError, match="exists"):
        init(unreachable_url, no_probe=True)
    assert ROOM_PATH.read_text() == "existing"

    init(unreachable_url, force=True, no_probe=True)

    assert load_room().cameras["camera_1"].source == unreachable_url
    assert stat.S_IMODE(ROOM_PATH.stat().st_mode) == 0o600


def test_existing_file_is_unchanged_if_a_camera_is_unreachable(unreachable_url, capsys):
    ROOM_PATH.write_text("existing")

    with pytest.raises(InputError, match="--no-probe"):
        init(unreachable_url, force=True)

    output = capsys.readouterr().out
    assert "Check the port" in output
    assert PASSWORD not in output
    assert ROOM_PATH.read_text() == "existing"
    assert list(Path().iterdir()) == [ROOM_PATH]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give each camera's source"),
        (["a=x.mp4", "a=y.mp4"], "two cameras are named a"),
        ([f"front door=rtsp://a:{PASSWORD}@camera.example"], "front_door"),
        ([f"admin:{PASSWORD}@camera.example/main"], "rtsp://"),
        (["lab.yaml"], "with -o"),
    ],
)
def test_invalid_argument_error_names_the_cause_without_the_password(arguments, message):
    with pytest.raises(InputError, match=message) as error:
        init(*arguments, no_probe=True)

    assert PASSWORD not in str(error.value)
    assert not ROOM_PATH.exists()
