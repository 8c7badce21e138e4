from contextlib import closing

import pytest
from support.histories import (
    ALL_TIME,
    DOOR,
    START_TIME,
    VERSION_1_SQL,
    create_recorder,
    execute_sql,
    get_totals,
    make_history_room,
    read_counts,
    read_crossings,
    write_samples,
)

from fisheye_perception.config.zones import LineConfig, match_shapes
from fisheye_perception.history.database import SCHEMA_VERSION, CountRow, HistoryReader
from fisheye_perception.history.shapes import apply_current_names
from fisheye_perception.types import ZoneState

NEAR_DOOR = {"floor": [[0, 0.5], [1, 0.5]]}
FAR_DOOR = {"floor": [[5, 5], [6, 5]]}
DESK = {"floor": [[0, 0], [1, 0], [1, 1]]}
SOFA = {"floor": [[5, 5], [6, 5], [6, 6]]}


@pytest.mark.parametrize(
    ("previous", "current", "expected_matches"),
    [
        pytest.param({"a": DOOR}, {"b": DOOR}, {"b": "a"}, id="rename"),
        pytest.param({"a": DOOR}, {"a": NEAR_DOOR}, {"a": "a"}, id="move"),
        pytest.param({"a": DOOR}, {"a": FAR_DOOR}, {}, id="replace"),
        pytest.param({"a": DOOR}, {"a": {"picture": [[0, 1], [1, 1]]}}, {"a": "a"}, id="frame"),
        pytest.param({"a": DOOR}, {"a": NEAR_DOOR | {"id": "x"}}, {}, id="new id"),
        pytest.param({"a": DOOR}, {"a": DOOR | {"id": "x"}}, {"a": "a"}, id="added id"),
        pytest.param({"a": DOOR | {"id": "x"}}, {"a": DOOR | {"id": "y"}}, {}, id="other id"),
        pytest.param({"a": DOOR}, {"b": FAR_DOOR | {"id": "a"}}, {"b": "a"}, id="name as id"),
        pytest.param({"a": DOOR}, {"a": NEAR_DOOR, "b": DOOR}, {"b": "a"}, id="reused name"),
        pytest.param({"a": DOOR}, {"b": DOOR, "a": DOOR}, {"a": "a"}, id="copy"),
        pytest.param(
            {"a": DOOR, "b": NEAR_DOOR},
            {"b": DOOR, "a": NEAR_DOOR},
            {"b": "a", "a": "b"},
            id="swap",
        ),
        pytest.param(
            {"a": DOOR | {"id": "x"}},
            {"b": FAR_DOOR | {"id": "x"}, "a": DOOR | {"id": "x"}},
            {"a": "a"},
            id="repeated id",
        ),
    ],
)
def test_match_shapes_identifies_edited_shapes(previous, current, expected_matches):
    previous, current = (
        {name: LineConfig(**fields) for name, fields in lines.items()}
        for lines in (previous, current)
    )

    assert match_shapes(previous, current) == expected_matches


@pytest.fixture(params=["running", "stopped"])
def edit_room(request, path):
    """Return a function that edits a room whose `door` has totals of (3, 1)."""
    recorder = create_recorder(path, zones={"desk": DESK, "sofa": SOFA})
    zones = (ZoneState("desk", 1), ZoneState("sofa", 2))
    write_samples(recorder, 0, 10, totals=(3, 1), zones=zones)

    def apply_edit(**raw_config):
        nonlocal recorder
        if request.param == "running":
            recorder.apply_config(make_history_room(path, **raw_config), START_TIME + 20)
        else:
            recorder = create_recorder(path, **raw_config)
            recorder.flush(START_TIME + 20)
        return recorder

    return apply_edit


def test_renamed_line_keeps_its_totals_and_rows(path, edit_room):
    recorder = edit_room(lines={"gate": DOOR})

    assert get_totals(recorder, "gate") == (3, 1)
    assert read_crossings(path) == {"gate": (3, 1)}


def test_zones_that_swap_names_keep_their_rows(path, edit_room):
    edit_room(zones={"desk": SOFA, "sofa": DESK})

    assert {row.zone: row.peak for row in read_counts(path)} == {"": 1, "desk": 2, "sofa": 1}


@pytest.mark.parametrize(
    "edits", [[{}, {"door": NEAR_DOOR}], [{"door": FAR_DOOR}], [{"door": NEAR_DOOR | {"id": "x"}}]]
)
def test_new_line_does_not_inherit_from_a_deleted_one(path, edit_room, edits):
    for lines in edits:
        recorder = edit_room(lines=lines)
    assert get_totals(recorder) == (0, 0)

    write_samples(recorder, 30, 10, totals=(1, 0))

    assert read_crossings(path) == {"door": (1, 0), "door (deleted)": (3, 1)}
    assert get_totals(create_recorder(path, lines=lines)) == (1, 0)


@pytest.mark.parametrize("line", [DOOR, FAR_DOOR | {"id": "door"}])
def test_restored_line_regains_its_figures(path, edit_room, line):
    edit_room(lines={})

    assert get_totals(edit_room(lines={"door": line})) == (3, 1)
    assert read_crossings(path) == {"door": (3, 1)}


def test_pending_rows_follow_a_rename_without_counting_twice(path):
    path.mkdir()
    recorder = create_recorder(path)
    write_samples(recorder, 0, 10, totals=(3, 1))
    recorder.apply_config(make_history_room(path, lines={"gate": DOOR}), START_TIME + 10)
    write_samples(recorder, 10, 10, totals=(4, 1), line="gate")
    path.rmdir()

    recorder.close(START_TIME + 20)

    assert read_crossings(path) == {"gate": (4, 1)}


def test_reader_follows_a_rename_before_the_next_launch(path):
    write_samples(create_recorder(path), 0, 10, totals=(3, 1))

    with closing(HistoryReader(path)) as reader:
        apply_current_names(reader, make_history_room(path, lines={"gate": DOOR}))
        assert reader.read_crossings(*ALL_TIME) == {"gate": (3, 1)}


def test_version_1_figures_are_migrated_and_follow_a_later_rename(path):
    execute_sql(path, VERSION_1_SQL)
    create_recorder(path, zones={"desk": DESK}).close(START_TIME + 60)

    recorder = create_recorder(path, zones={"table": DESK}, lines={"gate": DOOR})
    recorder.flush(START_TIME + 60)

    assert get_totals(recorder, "gate") == (40, 37)
    assert read_crossings(path) == {"gate": (4, 1)}
    assert read_counts(path) == [
        CountRow(START_TIME, "", 60, 10, 30, 90, 4, 0, 0),
        CountRow(START_TIME, "table", 50, 0, 25, 25, 1, 1, 25),
    ]
    with closing(HistoryReader(path)) as reader:
        assert reader.read_heatmap(*ALL_TIME) == [(-0.5, 1, 90)]
        assert reader.fetch_rows("SELECT * FROM totals") == [("gate", 40, 37)]
        assert reader.fetch_rows("PRAGMA user_version") == [(SCHEMA_VERSION,)]


def test_version_1_figures_follow_a_rename_before_the_migration_by_id(path):
    execute_sql(path, VERSION_1_SQL)

    recorder = create_recorder(path, lines={"gate": DOOR | {"id": "door"}})

    assert get_totals(recorder, "gate") == (40, 37)
    assert read_crossings(path) == {"gate": (4, 1)}
