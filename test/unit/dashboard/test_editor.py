import os
import stat

import pytest
from support.dashboards import SINGLE_CAMERA_YAML, TRIANGLE, make_shape

from fisheye_perception.config.editor import FileConflictError
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.config.zones import get_shape_key, match_shapes
from fisheye_perception.dashboard import editor
from fisheye_perception.dashboard.editor import Change, ConflictError
from fisheye_perception.errors import InputError
from fisheye_perception.files import copy_permissions

BLOCK_YAML = """\
# Café
zones:  # from the plan
  # by the window
  desk: {floor: [[0, 0], [2.50, 0], [2.50, 2]], capacity: 4}  # four chairs
  'sofa #1':
    floor:
      - [5, 5]  # the corner
      - [6, 5]
      - [6, 6]
    capacity: 2

lines:
cameras:
  door: {source: "rtsp://admin:${PASSWORD}@camera.example/main"}
"""
FLOW_YAML = """{cameras: {door: {source: a.mp4, exclude: {tv: [[0, 0], [1, 0], [1, 1]], }}},
  zones: {a: {capacity: 3, floor: [[0, 0], [1, 0], [1, 1]]},  # first
          b: {picture: [[0, 0], [1, 0], [1, 1]]}}}"""
ALIASED_YAML = (
    f"{SINGLE_CAMERA_YAML}zones:\n"
    "  a: &a {floor: [[0, 0], [1, 0], [1, 1]], capacity: 2}\n"
    "  b: {<<: *a}"
)
SPECIAL_NAMES = [
    *("<b>", "=1+1", "café"),
    *("a #b", '"', "<<", "a: b", "*x", "- 😀", "?"),  # YAML syntax
    *("no", "null", "~", "010"),  # other YAML types
]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "room.yaml").write_text(BLOCK_YAML)
    return tmp_path / "room.yaml"


def read_shapes(path):
    return [shape.model_dump(mode="json") for shape in editor.list_shapes(load_room_config(path))]


def save_pairs(path, *pairs):
    editor.save_changes(path, [Change(before=before, after=after) for before, after in pairs])


def make_random_pairs(shapes, rng):
    used_names = {shape["name"] for shape in shapes}
    names = [name for name in rng.permutation(SPECIAL_NAMES).tolist() if name not in used_names]
    pairs = []
    for shape in shapes:
        points = rng.random((len(shape["points"][:3]), 2)).round(6).tolist()
        capacity = rng.choice([None, 7]) if shape["type"] == "zone" else None
        updates = [{}, {"name": names.pop()}, {"points": points}, {"capacity": capacity}]
        candidates = [None, None, *(shape | update for update in updates)]
        pairs.append((shape, candidates[rng.integers(len(candidates))]))
    shape_type = str(rng.choice(["zone", "line", "mask"]))
    points = TRIANGLE[:2] if shape_type == "line" else TRIANGLE
    return [*pairs, (None, make_shape(names.pop(), shape_type, "door", points))]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-16-le", "\r\n")])
def test_save_rewrites_only_the_changed_entries(path, monkeypatch, encoding, newline):
    monkeypatch.setattr(editor, "create_shape_id", lambda *_: "new")

    def encode_text(text):
        return ("\ufeff" + text).replace("\n", newline).encode(encoding)

    path.write_bytes(encode_text(BLOCK_YAML))
    desk, sofa = read_shapes(path)
    table = desk | {"name": "table", "points": [[0, 0], [2.5, 0], [2.5, 3.25]], "capacity": None}
    additions = [
        make_shape("bar"),
        make_shape("in", "line", points=[[0, 1], [2, 1]]),
        make_shape("tv", "mask", "door"),
    ]

    save_pairs(path, (desk, table), (sofa, None), *((None, shape) for shape in additions))

    assert path.read_bytes() == encode_text(f"""\
# Café
zones:  # from the plan
  # by the window
  table: {{floor: [[0, 0], [2.50, 0], [2.50, 3.25]], id: desk}}  # four chairs
  bar:
    floor: {TRIANGLE}
    id: new
      # the corner

lines:
  in:
    floor: [[0.0, 1.0], [2.0, 1.0]]
    id: new
cameras:
  door: {{source: "rtsp://admin:${{PASSWORD}}@camera.example/main", exclude: {{tv: {TRIANGLE}}}}}
""")


@pytest.mark.parametrize(
    "text", [BLOCK_YAML, FLOW_YAML, SINGLE_CAMERA_YAML.rstrip()], ids=["block", "flow", "minimal"]
)
def test_random_changes_round_trip_and_preserve_comments(path, text, rng):
    path.write_text(text)

    for _ in range(12):
        pairs = make_random_pairs(read_shapes(path), rng)
        save_pairs(path, *pairs)
        expected = [after for _, after in pairs if after]
        assert sorted(read_shapes(path), key=str) == sorted(expected, key=str)

    for fragment in ("# Café", "# from the plan", "# by the window", "${PASSWORD}", "# the door"):
        assert (fragment in path.read_text()) == (fragment in text)


def test_repeated_save_succeeds_and_changes_nothing(path, rng):
    for _ in range(6):
        pairs = make_random_pairs(read_shapes(path), rng)
        save_pairs(path, *pairs)
        text = path.read_text()

        save_pairs(path, *pairs)

        assert path.read_text() == text


@pytest.mark.parametrize("names", [("table", "couch"), ("sofa #1", "desk")], ids=["new", "swapped"])
def test_renamed_and_moved_zones_keep_their_identity(path, names):
    previous_zones = load_room_config(path).zones
    shapes = read_shapes(path)

    save_pairs(
        path, *((shape, make_shape(name)) for shape, name in zip(shapes, names, strict=True))
    )

    matches = match_shapes(previous_zones, load_room_config(path).zones)
    assert matches == dict(zip(names, previous_zones, strict=True))


def test_new_zone_with_a_deleted_zones_name_has_a_new_identity(path):
    previous_zones = load_room_config(path).zones
    desk, _ = read_shapes(path)

    save_pairs(path, (desk, None), (None, make_shape("desk")))

    assert "desk" not in match_shapes(previous_zones, load_room_config(path).zones)


def test_changing_an_anchor_does_not_change_its_alias(path):
    path.write_text(ALIASED_YAML)
    anchor, alias = read_shapes(path)

    save_pairs(path, (anchor, anchor | {"capacity": 9}))

    assert read_shapes(path) == [anchor | {"capacity": 9}, alias]


def test_changing_an_alias_does_not_change_its_anchor(path):
    path.write_text(ALIASED_YAML)
    anchor, alias = read_shapes(path)

    save_pairs(path, (alias, alias | {"capacity": None}))

    assert read_shapes(path) == [anchor, alias | {"capacity": None}]


def test_deleting_an_anchor_preserves_its_alias(path):
    path.write_text(ALIASED_YAML)
    anchor, alias = read_shapes(path)

    save_pairs(path, (anchor, None))

    assert read_shapes(path) == [alias]


def test_save_preserves_symlink_owner_and_mode(path):
    link = path.with_name("link.yaml")
    link.symlink_to(path.name)
    path.chmod(0o640)
    owner = (12, 34) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)

    save_pairs(link, (None, make_shape("bar")))

    status = path.stat()
    assert (stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid) == (0o640, *owner)
    assert link.is_symlink()
    assert "bar" in load_room_config(path).zones
    assert sorted(path.parent.iterdir()) == [link, path]


def test_temporary_file_is_created_private(path, monkeypatch):
    initial_modes = []

    def record_mode(original_path, temporary_path):
        initial_modes.append(stat.S_IMODE(temporary_path.stat().st_mode))
        copy_permissions(original_path, temporary_path)

    monkeypatch.setattr("fisheye_perception.config.editor.copy_permissions", record_mode)
    save_pairs(path, (None, make_shape("bar")))

    assert initial_modes == [0o600]


def test_save_conflicts_with_an_external_edit_of_the_same_shape(path):
    desk, _ = read_shapes(path)
    path.write_text(BLOCK_YAML.replace("capacity: 4", "capacity: 5"))

    with pytest.raises(ConflictError, match="“desk” was modified"):
        save_pairs(path, (desk, None))


def test_save_preserves_external_edits_of_other_keys(path):
    desk, sofa = read_shapes(path)
    path.write_text(BLOCK_YAML.replace("capacity: 4", "capacity: 5") + "rate: 1  # external\n")

    save_pairs(path, (sofa, None))

    assert read_shapes(path) == [desk | {"capacity": 5}]
    assert "rate: 1  # external" in path.read_text()


def test_save_conflicts_with_a_concurrent_write(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: path.write_text(SINGLE_CAMERA_YAML))

    with pytest.raises(FileConflictError, match="concurrently"):
        save_pairs(path, (None, make_shape("bar")))

    assert path.read_text() == SINGLE_CAMERA_YAML
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("shape", "mode", "expected_error"),
    [
        (make_shape("bar"), 0o444, "is read-only"),
        (make_shape("desk"), 0o644, "named “desk” already exists"),
        (
            make_shape("bow", points=[[0, 0], [1, 1], [1, 0], [0, 1]]),
            0o644,
            "“bow” has edges that cross",
        ),
        (make_shape("bar", points=TRIANGLE[:2]), 0o644, "“bar” needs 3 or more vertices"),
        (make_shape("in", "line", points=[[1, 1]] * 2), 0o644, "two different endpoints"),
        (make_shape("tv", "mask", "hall"), 0o644, r"must be one of \['door'\]"),
        (
            make_shape("tv", "mask", "door", [[0, 0], [9, 0], [9, 9]]),
            0o644,
            "extends beyond the image",
        ),
    ],
)
def test_invalid_change_raises_and_saves_nothing(path, shape, mode, expected_error):
    path.chmod(mode)

    with pytest.raises(InputError, match=expected_error):
        save_pairs(path, (None, make_shape("valid")), (None, shape))

    assert path.read_text() == BLOCK_YAML
    assert list(path.parent.iterdir()) == [path]


def test_added_zone_has_its_name_as_output_key_unless_a_renamed_zone_has_it(path):
    desk, _ = read_shapes(path)
    names = ["bar", "desk", "x" * 60]

    save_pairs(
        path, (desk, desk | {"name": "table"}), *((None, make_shape(name)) for name in names)
    )

    zones = load_room_config(path).zones
    keys = {name: get_shape_key(name, zone.id) for name, zone in zones.items()}
    assert (keys["bar"], keys["table"]) == ("bar", "desk")
    assert len(set(keys.values())) == len(zones)
