from itertools import islice

import pytest
from support.common import read_demo_config, read_demo_images, save_video

from fisheye_perception.benchmark.workload import Workload
from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.io.image_codec import read_jpeg_size


@pytest.fixture
def short_room(tmp_path):
    """One camera with two seconds of 256-pixel video."""
    image = read_demo_images("camera_1", 1)[0][::4, ::4].copy()
    path = save_video(tmp_path / "door.mp4", [image] * 4, 2)
    return parse_room_config({"cameras": {"door": {"source": str(path)}}}, tmp_path)


def test_workload_room_has_its_own_name_and_no_outputs(tmp_path):
    raw_config = read_demo_config() | {"mqtt": {"broker": "localhost"}, "host": "ceiling"}
    original = parse_room_config(raw_config, tmp_path)

    room = Workload(original, tmp_path, duration=1).room

    assert original.history and original.dashboard and original.mqtt
    assert (room.history, room.dashboard, room.mqtt, room.bacnet) == (None,) * 4
    assert room.name != original.name
    assert not room.hosts
    assert (room.poses, room.zones) == (original.poses, original.zones)


def test_scale_multiplies_pixels_and_people(short_room, tmp_path):
    workload = Workload(short_room, tmp_path / "4x", duration=1, scale=4)

    assert read_jpeg_size(workload.jpegs[0]) == (512, 512)
    assert next(workload.sources["door"].read_frames()).decode_image().shape == (512, 512, 3)
    assert max(map(len, workload.tracks["door"])) == 64


def test_batches_loop_with_increasing_timestamps(short_room, tmp_path):
    batches = Workload(short_room, tmp_path / "1x", duration=1).read_looped_batches(["door"])

    timestamps = [frame.timestamp for [(_, frame)] in islice(batches, 10)]

    assert timestamps == pytest.approx([index / 2 for index in range(10)])
