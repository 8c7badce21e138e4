import os
import re
import stat

import pytest
from support.common import DEMO_DIRECTORY
from support.users import NOBODY_UID, unprivileged_directory

from fisheye_perception.config.editor import (
    ConfigEditor,
    room_to_raw_config,
    update_yaml,
    write_room_config,
)
from fisheye_perception.config.loader import load_room_config, parse_yaml
from fisheye_perception.errors import InputError

LENS = {
    "size": [640, 480],
    "centre": [320.5, 240.5],
    "focal": [150.0, 150.0],
    "distortion": [1e-05],
}
CALIBRATION = {
    name: {"lens": LENS | {"focal": [focal, focal]}, "pose": {"position": [x, 0.0, 2.9], "yaw": x}}
    for name, focal, x in (("front", 151.0, 1.0), ("no", 152.0, -4.0))
}
PLAIN = """\
# Café, second floor
name: 'lab'   # quoted, and oddly spaced
rate: 1.50
cameras:
    front:
        source: "rtsp://me:hunter2@127.0.0.1/a#b"  # by the door

    # the other one
    no:
        topic: /usb_cam/image_raw
        # mask: later.png
loop: no
"""
LAYOUTS = {
    "plain": PLAIN,
    "no last newline": "cameras:\n  front:\n    source: a.mp4\n  no:\n    source: b.mp4 # end",
    "flow": "cameras: {front: {source: a.mp4}, no: {source: b.mp4, }}  # one line\n",
    "compact flow": "cameras: {front:{source: a.mp4,mask:},no:{source: b.mp4}}  # no spaces\n",
    "json": '{"cameras": {\n "front": {"source": "a.mp4"},\n "no": {"source": "b.mp4"}\n}}',
    "folded": "---\ncameras:\n  front:\n    source: >-\n      a.mp4\n\n  no:\n    source: b\n...\n",
    "empty keys": "cameras:\n  front:\n    lens:  # to do\n    source: a\n    pose:\n  no:\n"
    "    source: b\n    lens: ~\n    mask:\n",
    "anchors": """\
cameras:
  front: &first
    source: a.mp4
    fps: &three 3
    lens: &wide  # from the data sheet
      size: &size [2048, 2048]
      centre: [1024, 1024]  # a guess
      focal: [&f 640, *f]
    pose: {position: [0, 0, *three]}
  no:
    <<: *first
    source: b.mp4
    lens: *wide  # the same model
""",
    "other model": """\
cameras:
  front:
    source: a.mp4
    lens:
      # from Kalibr
      model: unified  # omni
      xi: 1.2
      size: [640, 480]
      centre: [320, 240]
      focal: [150, 150]
    # measured
    pose:
      position:
      - 1  # x
      - 2
      - 3  # height
  no:
    source: b.mp4
    lens:
      size: [640, 480]
      centre: [320, 240]
      focal: [150, 150]
      distortion:
      - 0.1  # k1
      - 0.2  # k2
""",
    "multi-line flow": """\
cameras:
  front:
    source: a.mp4
    exclude:
      screen: [
        [0, 0],  # top left
        # along the wall
        [1, 0],
        [1, 1]
      ]  # the end
  no: {source: b.mp4}
""",
}
SCALARS = ["a", "a #b", "café", '"', "no", "null", "~", "<<", "010", "a: b", "*x", "- 😀", "?", ""]
SCALARS += ["a\nb", " a", "rtsp://h/?a=[1],b", "---", "#", "a:"]


def save_calibration(path, changes=CALIBRATION, output_path=None):
    output_path = output_path or path
    ConfigEditor(path, output_path.parent).save(output_path, changes)
    return output_path


def dump_without_calibration(room):
    return room.model_dump(exclude={"cameras": {"__all__": {"lens_config", "pose_config"}}})


def make_random_value(rng, depth=2):
    match rng.integers(4 if depth else 2):
        case 0:
            return None
        case 1:
            return str(rng.choice(SCALARS))
        case 2:
            return [make_random_value(rng, depth - 1) for _ in range(rng.integers(3))]
    return {str(key): make_random_value(rng, depth - 1) for key in rng.choice(SCALARS, 2)}


def mutate_value(rng, value):
    """Return a copy with some entries replaced, deleted, renamed and added."""
    if rng.random() < 0.1:
        return make_random_value(rng)
    if isinstance(value, list):
        return [mutate_value(rng, item) for item in value]
    return mutate_mapping(rng, value) if isinstance(value, dict) else value


def mutate_mapping(rng, mapping):
    entries = [
        (key, mutate_value(rng, item)) for key, item in mapping.items() if rng.random() > 0.1
    ]
    if rng.random() < 0.3:
        entries.insert(0, (str(rng.choice(SCALARS)), make_random_value(rng)))
    return dict(entries)


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_save_changes_only_the_calibration_and_keeps_comments(tmp_path, layout, line_ending):
    path = tmp_path / "room.yaml"
    path.write_bytes(LAYOUTS[layout].replace("\n", line_ending).encode())
    before = ConfigEditor(path, tmp_path).parse_room()

    after = load_room_config(save_calibration(path))

    text = path.read_bytes().decode()
    assert dump_without_calibration(after) == dump_without_calibration(before)
    for name, raw_camera in room_to_raw_config(after)["cameras"].items():
        assert {key: raw_camera[key] for key in ("lens", "pose")} == CALIBRATION[name]
    assert re.findall(r"# [^\r\n]*", text) == re.findall(r"# .*", LAYOUTS[layout])
    assert set(re.findall(r"\r?\n", text)) == {line_ending}
    assert save_calibration(path).read_bytes().decode() == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_save_keeps_the_bytes_and_order_of_existing_lines(tmp_path, encoding):
    path = tmp_path / "room.yaml"
    path.write_bytes(f"\ufeff{PLAIN}".encode(encoding))

    lines = save_calibration(path).read_bytes().decode(encoding).splitlines()

    original_lines = f"\ufeff{PLAIN}".splitlines()
    assert [line for line in lines if line in original_lines] == original_lines


def test_save_keeps_the_value_of_aliases_of_a_changed_anchor(tmp_path):
    (path := tmp_path / "room.yaml").write_text(LAYOUTS["anchors"])
    expected = load_room_config(path).cameras["no"]

    save_calibration(path, {"front": CALIBRATION["front"]})

    assert load_room_config(path).cameras["no"] == expected


@pytest.mark.parametrize("text", ["", "# note", "name: lab  # note\n", "cameras:  # note\nrate: 1"])
def test_cameras_are_added_to_a_file_without_any(tmp_path, text):
    (path := tmp_path / "room.yaml").write_text(text)
    editor = ConfigEditor(path, tmp_path)

    editor.add_cameras({name: {"source": f"{name}, #1.mp4"} for name in CALIBRATION})
    editor.save(path, CALIBRATION)

    assert load_room_config(path).cameras["no"].source == str(tmp_path / "no, #1.mp4")
    assert path.read_text().count("# note") == text.count("# note")


def test_copy_in_another_directory_refers_to_the_same_files(tmp_path, demo_room):
    path = save_calibration(DEMO_DIRECTORY / "room.yaml", {}, tmp_path / "copy.yaml")

    assert load_room_config(path) == demo_room


def test_copy_has_the_permissions_of_the_base_file(tmp_path):
    (path := tmp_path / "room.yaml").write_text(PLAIN)
    path.chmod(0o640)

    copy_path = save_calibration(path, output_path=tmp_path / "copy.yaml")

    assert stat.S_IMODE(copy_path.stat().st_mode) == 0o640


def test_new_file_with_a_password_is_private(tmp_path):
    editor = ConfigEditor(None, tmp_path)
    editor.add_cameras({"front": {"source": "rtsp://me:hunter2@127.0.0.1/a"}})

    editor.save(path := tmp_path / "new.yaml", {})

    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.skipif(os.getuid() != 0, reason="only root can create a file of another group")
def test_copy_is_private_if_the_group_cannot_be_set():
    with unprivileged_directory() as directory:
        (path := directory / "room.yaml").write_text(PLAIN)
        path.chmod(0o640)
        os.seteuid(0)
        os.chown(path, NOBODY_UID, 34)
        os.seteuid(NOBODY_UID)

        copy_path = save_calibration(path, output_path=directory / "copy.yaml")

        assert stat.S_IMODE(copy_path.stat().st_mode) == 0o600


def test_invalid_result_is_not_written(tmp_path):
    (path := tmp_path / "room.yaml").write_text(PLAIN)

    with pytest.raises(InputError, match=r"front\.pose\.position: the height"):
        save_calibration(path, {"front": {"pose": {"position": [0, 0, 0.4]}}})

    assert path.read_text() == PLAIN


def test_written_room_loads_equal_with_a_disabled_output(tmp_path, demo_room):
    room = demo_room.model_copy(update={"dashboard": None})

    write_room_config(path := tmp_path / "room.yaml", room_to_raw_config(room), "A heading")

    assert path.read_text().startswith("# A heading\n")
    assert load_room_config(path) == room


@pytest.mark.parametrize(
    ("text", "raw_config", "expected"),
    [
        ("a: 1  # x\nb: 2.50\n", {"c": 1, "b": "2.50"}, "c: 1  # x\nb: 2.50\n"),
        ("a: 1  # x\n# y\nb: 2\n", {"b": 2}, "# x\n# y\nb: 2\n"),
        ("a:\n    b: 1\n\n# y\n", {"a": {"b": 1, "c": 2}}, "a:\n    b: 1\n    c: 2\n\n# y\n"),
        ("a:\n  - 1  # x\n  - 2\n", {"a": [1, 3]}, "a:\n  - 1  # x\n  - 3\n"),
        ("a: 'b'#x\nc: [1]#y\n", {"a": "d", "c": [1]}, "a: d #x\nc: [1] #y\n"),
        ("a: b#c  # x\nd: 1\n", {"a": "b#c"}, "a: b#c  # x\n"),
        ("a: &a [1]\nb: *a\nc: 1\n", {"a": [1], "b": [1]}, "a: &a [1]\nb: *a\n"),
        ("a: &a {x: 1}\nb: *a\n", {"b": {"x": 1}}, "b: &a {x: 1}\n"),
        (
            "a: &a {x: 1}\nb: {<<: *a}\n",
            {"a": {"x": 1}, "b": {"x": 1, "y": 2}},
            "a: &a {x: 1}\nb: {<<: *a, y: 2}\n",
        ),
    ],
)
def test_update_yaml_preserves_the_layout(text, raw_config, expected):
    assert update_yaml(text, raw_config) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_update_yaml_applies_random_edits_and_keeps_comments(layout, rng):
    for _ in range(3):
        text = LAYOUTS[layout]
        for _ in range(3):
            expected = mutate_mapping(rng, parse_yaml(text))

            text = update_yaml(text, expected)

            assert parse_yaml(text) == expected
            assert all(comment in text for comment in re.findall(r"# .*", LAYOUTS[layout]))
