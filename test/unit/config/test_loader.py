import pytest
from support.common import DEMO_DIRECTORY, save_room

from fisheye_perception.config.loader import ConfigReloader, load_room_config, parse_yaml
from fisheye_perception.errors import InputError
from fisheye_perception.faults import FaultCode

MINIMAL = "name: lab\nmin_score: 0.001\ncameras:\n  door:\n    source: clip.mp4\n"
RAW_CONFIG = {"cameras": {"door": {"source": "clip.mp4"}}}
TRIANGLE = [[0, 0], [1, 0], [1, 1]]


@pytest.fixture
def load_content(tmp_path):
    def load_content(content):
        path = tmp_path / "room.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_room_config(path)

    return load_content


def test_relative_source_is_resolved_against_the_file_directory(load_content, tmp_path):
    room = load_content("cameras: {door: {source: clip.mp4}}")

    assert room.cameras["door"].source == str(tmp_path / "clip.mp4")
    assert room.name == "room"


@pytest.mark.parametrize(
    "content",
    [
        MINIMAL.encode("utf-8-sig"),
        MINIMAL.encode("utf-16"),
        f"\ufeff{MINIMAL}".encode("utf-16-be"),
        MINIMAL.replace("\n", "\r\n"),
        MINIMAL.replace("\n", "\r"),
        MINIMAL.replace("0.001", "1e-3"),
        MINIMAL.replace("0.001", "'0.001'"),
        f"%YAML 1.1\n---\n# Café\n{MINIMAL}\n\n",
    ],
    ids=["BOM", "UTF-16", "UTF-16-BE", "CRLF", "CR", "exponent", "quoted", "directive"],
)
def test_equivalent_files_load_equal(load_content, content):
    assert load_content(content) == load_content(MINIMAL)


@pytest.mark.parametrize("header", ["", "%YAML 1.1\n---\n"])
def test_scalars_are_parsed_as_strings(header):
    document = parse_yaml(header + "no: [on, 010, 1:30, 2024-01-01, 1_000, =, ~]")

    assert document == {"no": ["on", "010", "1:30", "2024-01-01", "1_000", "=", None]}


def test_yaml_1_1_booleans_are_accepted_for_boolean_keys(load_content):
    room = load_content(MINIMAL + "loop: no\nvision_msgs: On\nhistory: off\ncapacity: 010")

    assert (room.loop, room.vision_msgs, room.history, room.capacity) == (False, True, None, 10)


def test_flow_key_needs_no_space_before_a_bracket_or_comma():
    document = parse_yaml("{a:[1], b:{c:}, d:, e :[2], url: rtsp://host:554/main}")

    assert document == {
        "a": ["1"],
        "b": {"c": None},
        "d": None,
        "e": ["2"],
        "url": "rtsp://host:554/main",
    }


def test_merge_keys_can_be_chained_and_overridden():
    document = parse_yaml("a: &a {x: 1, y: 1}\nb: &b {<<: *a, x: 2}\nc: {<<: *b, z: *a}")

    assert document["c"] == {"x": "2", "y": "1", "z": {"x": "1", "y": "1"}}


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [{f'*a{level}, ' * 9}]\n" for level in range(9)
)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "cameras: is required"),
        (MINIMAL.replace("source", "sorce"), "cameras.door.sorce: unknown key"),
        (MINIMAL + "    freeze_timeout: 1", "cameras.door.freeze_timeout: unknown key"),
        (MINIMAL + "rate: 0", "rate: .*0.01"),
        (MINIMAL + "rate: nan", "rate: .*finite"),
        (MINIMAL + "name: again", "line 6: `name` is repeated"),
        (MINIMAL + "version: 2", "version: .*version 1 only"),
        (MINIMAL + "    topic: /image", "cameras.door: needs either"),
        (MINIMAL + "    pose: {position: [0, 0, 290]}", "pose.position: .*290.*30 meters"),
        (MINIMAL + "frame_id: map", "cameras.door.pose: .*`fisheye calibrate`"),
        (MINIMAL.replace("door", "Front Door"), "'Front Door' cannot be part of a ROS topic"),
        (MINIMAL.replace("  door", "\tdoor"), "line 4"),
        (f"# Café\n{MINIMAL}".encode("cp1252"), "save it as UTF-8"),
        (MINIMAL.replace("name: ", "name:\xa0"), "no-break spaces"),
        ("a: &a {b: *a}", "line 1: aliases"),
        (ALIAS_BOMB, "aliases repeat more than the limit of 256 KB"),
        ("a: &a 1\nb: &a 2", "line 2: the anchor is repeated"),
        ("a: 1\nb: !!int many", "line 2: .*tag"),
        ("%YAML 1.3\n---\na: 1", "`%YAML` version"),
        ("- " * 5000, "nested too deeply"),
        ("#" * 2**21, "limit of 1 MB"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_invalid_file_error_names_the_file_and_the_cause(load_content, content, message):
    with pytest.raises(InputError, match=rf"room\.yaml: .*{message}"):
        load_content(content)


def test_corrupt_file_raises_only_input_errors_without_the_password(load_content, rng):
    text = (DEMO_DIRECTORY / "room.yaml").read_text()
    text = text.replace("camera_2.mp4", "rtsp://me:hunter2@127.0.0.1/a")
    messages = []
    for index in rng.integers(len(text), size=100):
        try:
            load_content(
                text[:index] + rng.choice([*"[]{}:,&*!|\"'\n\t-?%@ 9"]) + text[index + 1 :]
            )
        except InputError as error:
            messages.append(str(error))

    assert messages
    assert "hunter2" not in "".join(messages)


def test_reloader_applies_zones_exclusions_and_capacity(tmp_path):
    reloader = ConfigReloader(save_room(tmp_path, RAW_CONFIG), "renamed")
    assert not reloader.reload()
    cameras = {"door": {"source": "clip.mp4", "exclude": {"screen": TRIANGLE}}}
    save_room(tmp_path, {"cameras": cameras, "zones": {"desk": {"floor": TRIANGLE}}, "capacity": 3})

    assert reloader.reload()
    room = reloader.room
    assert (room.name, list(room.zones), room.capacity) == ("renamed", ["desk"], 3)
    assert list(room.cameras["door"].exclude) == ["screen"]
    assert reloader.fault is None


def test_reloader_keeps_the_rate_and_reports_a_fault_if_a_restart_is_needed(tmp_path):
    reloader = ConfigReloader(save_room(tmp_path, RAW_CONFIG))
    save_room(tmp_path, RAW_CONFIG | {"rate": 5, "capacity": 3})

    assert reloader.reload()
    assert (reloader.room.rate, reloader.room.capacity) == (2, 3)
    assert reloader.fault.code is FaultCode.CONFIG_INVALID


def test_reloader_keeps_text_of_an_invalid_file_out_of_the_fault_message(tmp_path):
    reloader = ConfigReloader(save_room(tmp_path, RAW_CONFIG))
    room = reloader.room
    save_room(tmp_path, RAW_CONFIG | {"hunter2": None})

    assert not reloader.reload()
    assert reloader.room is room
    assert reloader.fault.code is FaultCode.CONFIG_INVALID
    assert "hunter2" in reloader.fault.detail
    assert "hunter2" not in reloader.fault.message
    assert str(tmp_path) not in reloader.fault.message


def test_reloader_clears_the_fault_when_a_deleted_file_is_restored(tmp_path):
    reloader = ConfigReloader(path := save_room(tmp_path, RAW_CONFIG))
    path.unlink()
    reloader.reload()
    assert reloader.fault.code is FaultCode.CONFIG_INVALID

    save_room(tmp_path, RAW_CONFIG)
    reloader.reload()

    assert reloader.fault is None
