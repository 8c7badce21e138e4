import errno
import io
from contextlib import suppress

from support.bags import START_TIME

from fisheye_perception.bags.messages import (
    COMPRESSED_IMAGE_TYPE,
    load_typestore,
    serialize_jpeg,
)
from fisheye_perception.io.count_csv import CountCsvWriter, open_count_file
from fisheye_perception.types import Occupancy, ZoneState


def format_rows(room, occupancies):
    writer = CountCsvWriter(file := io.StringIO(), room)
    for occupancy in occupancies:
        writer.write_row(occupancy)
    return file.getvalue().splitlines()[1:]


def round_trip_timestamp(timestamp):
    data = serialize_jpeg(timestamp, "", b"")
    stamp = load_typestore().deserialize_cdr(data, COMPRESSED_IMAGE_TYPE).header.stamp
    return stamp.sec + stamp.nanosec / 1e9


def test_timestamp_is_formatted_equally_after_message_round_trip(demo_room, rng):
    near_ties = rng.integers(0, 10**6, 250) / 1000 + rng.uniform(0.000499, 0.000501, 250)
    timestamps = (START_TIME + near_ties).tolist()
    expected = format_rows(demo_room, map(Occupancy, timestamps))
    assert format_rows(demo_room, map(Occupancy, map(round_trip_timestamp, timestamps))) == expected


def test_columns_are_unchanged_when_zones_change(demo_room):
    occupancy = Occupancy(0, zones=(ZoneState("new", 1), ZoneState("back", 2)))
    assert format_rows(demo_room, [occupancy]) == ["0.000,,UNKNOWN,0,,,2,,"]


def test_incomplete_row_is_removed_after_a_failed_write(tmp_path):
    with suppress(OSError), open_count_file(path := tmp_path / "counts.csv") as file:
        file.write("12.000,17\n12.500,1")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert path.read_text() == "12.000,17\n"
