import pytest
from support.common import read_demo_config, save_room

from fisheye_perception.errors import InputError
from fisheye_perception.ros.launch.plan import parse_playback_rate, plan_building, plan_room

ROOM = {"cameras": {"a": {"topic": "/image"}}}
SPLIT_ROOM = {"host": "east", "cameras": {"a": {"topic": "/image", "host": "WEST"}}}


def save_building(directory, rooms, **overrides):
    paths = [save_room(directory, {"name": name} | room, name) for name, room in rooms.items()]
    return save_room(directory, {"rooms": [path.name for path in paths]} | overrides, "building")


def get_names(nodes):
    return {f"{node.namespace}/{node.name}" for node in nodes}


def test_room_has_separate_nodes_by_default(tmp_path):
    nodes = plan_room(save_room(tmp_path, read_demo_config()))

    stages = ("driver", "detector", "tracker")
    expected = {f"/classroom/camera_{number}/{stage}" for number in (1, 2, 3) for stage in stages}
    assert get_names(nodes) == expected | {"/classroom/fusion", "/classroom/dashboard"}


def test_composed_room_has_one_pipeline_node(tmp_path):
    nodes = plan_room(save_room(tmp_path, read_demo_config()), is_composed=True)

    assert get_names(nodes) == {"/classroom/pipeline", "/classroom/dashboard"}


def test_camera_with_a_topic_of_boxes_has_no_driver_or_detector(tmp_path):
    room = {"cameras": {"a": {"detections": {"topic": "/boxes"}}}, "dashboard": False}

    assert get_names(plan_room(save_room(tmp_path, room))) == {"/room/a/tracker", "/room/fusion"}


def test_shared_detector_serves_every_camera(tmp_path):
    nodes = plan_room(save_room(tmp_path, read_demo_config() | {"shared_detector": True}))

    (detector,) = (node for node in nodes if node.executable == "detector")
    assert detector.namespace == "/classroom"
    assert detector.parameters["camera"] == ["camera_1", "camera_2", "camera_3"]


@pytest.mark.parametrize("is_live", [True, False])
def test_only_a_live_room_has_an_mqtt_bridge(tmp_path, is_live):
    path = save_room(tmp_path, ROOM | {"mqtt": {"broker": "mqtt://127.0.0.1:1"}})

    assert ("/room/mqtt_bridge" in get_names(plan_room(path, is_live=is_live))) == is_live


@pytest.mark.parametrize("recordings_as_live", [True, False])
def test_recordings_reach_the_outputs_only_if_the_room_file_asks(tmp_path, recordings_as_live):
    outputs = {"mqtt": {"broker": "mqtt://127.0.0.1:1"}, "bacnet": {"address": "127.0.0.1"}}
    raw_config = read_demo_config() | outputs | {"recordings_as_live": recordings_as_live}

    nodes = plan_room(save_room(tmp_path, raw_config))

    output_nodes = get_names(nodes) & {"/classroom/mqtt_bridge", "/classroom/bacnet_server"}
    assert len(output_nodes) == (2 if recordings_as_live else 0)
    assert any(node.history_path for node in nodes) == recordings_as_live


@pytest.mark.parametrize(
    ("raw_config", "expected"),
    [
        ({"cameras": {"door": {"source": "/none/a.mp4"}}}, "cameras.door.source: /none/a.mp4"),
        (ROOM | {"model": "/none/big.onnx"}, "model: /none/big.onnx"),
        ({"cameras": {"a": {"topic": "/image", "mask": "/none/m.png"}}}, "cameras.a.mask"),
        ({"frame_id": "map", "cameras": {"a": {"source": "a.mp4"}}}, "fisheye calibrate"),
    ],
    ids=["source", "model", "mask", "calibration"],
)
def test_invalid_room_is_rejected(tmp_path, raw_config, expected):
    with pytest.raises(InputError, match=expected):
        plan_room(save_room(tmp_path, raw_config))


def test_each_host_starts_only_its_own_nodes(tmp_path):
    building = save_building(tmp_path, {"hall": SPLIT_ROOM, "lab": ROOM}, host="east")

    east, west = (get_names(plan_building(building, host)) for host in ("east", "west"))

    assert west == {"/hall/a/detector", "/hall/a/tracker"}
    assert {"/hall/fusion", "/lab/a/detector", "/building/totals"} <= east
    assert east.isdisjoint(west)


def test_dashboards_get_consecutive_ports_unless_they_set_one(tmp_path):
    rooms = {"a": ROOM, "b": ROOM | {"dashboard": {"port": 9000}}, "c": ROOM}

    nodes = plan_building(save_building(tmp_path, rooms))

    assert [n.parameters["port"] for n in nodes if n.name == "dashboard"] == [8484, 9000, 8486]


@pytest.mark.parametrize(("plan", "name"), [(plan_building, "building"), (plan_room, "hall")])
@pytest.mark.parametrize(
    ("host", "expected"),
    [("north", "host is north, but the hosts are east, west"), ("east", "needs a single host")],
)
def test_unknown_host_or_composed_hosts_are_rejected(tmp_path, plan, name, host, expected):
    save_building(tmp_path, {"hall": SPLIT_ROOM}, host="east")

    with pytest.raises(InputError, match=expected):
        plan(tmp_path / f"{name}.yaml", host, is_composed=True)


@pytest.mark.parametrize(
    ("rooms", "overrides", "expected"),
    [
        ({"a": ROOM, "b": ROOM | {"name": "a"}}, {}, "a.yaml and .*b.yaml .* same `name`"),
        (dict.fromkeys("ab", ROOM | {"history": {"path": "h"}}), {}, "`history.path`"),
        (dict.fromkeys("ab", ROOM | {"bacnet": {"address": "127.0.0.1"}}), {}, "`bacnet.port`"),
        ({"a": ROOM}, {"name": "a"}, "name: .*room"),
        ({"a": ROOM | {"host": "east"}}, {}, "host: is required"),
        ({"a": ROOM}, {"room": []}, "room: unknown key"),
        ({"a": {}}, {}, "a.yaml: cameras: is required"),
        ({f"r{number}": ROOM for number in range(28)}, {}, "113 processes.*`shared_detector`"),
    ],
    ids=["name", "history", "bacnet", "building", "host", "key", "no valid room", "processes"],
)
def test_invalid_building_is_rejected(tmp_path, rooms, overrides, expected):
    with pytest.raises(InputError, match=expected):
        plan_building(save_building(tmp_path, rooms, **overrides), "east")


@pytest.mark.parametrize(
    ("rate", "is_lock_step", "expected"), [(None, False, 1), (None, True, 0), ("4", False, 4)]
)
def test_playback_rate_is_parsed(rate, is_lock_step, expected):
    assert parse_playback_rate(rate, is_lock_step) == expected


@pytest.mark.parametrize(
    ("rate", "is_lock_step"), [("fast", False), ("nan", False), (0, False), (1e4, False), (2, True)]
)
def test_invalid_playback_rate_is_rejected(rate, is_lock_step):
    with pytest.raises(InputError, match=f"the rate is {rate}"):
        parse_playback_rate(rate, is_lock_step)
