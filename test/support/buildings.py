"""Building files, their rooms' histories, and occupancies."""

from contextlib import closing

from support.common import save_room

from fisheye_perception.history.database import open_for_writing
from fisheye_perception.types import Occupancy, Status

LIVE_ROOM = {"cameras": {"a": {"topic": "/images"}}}


def save_building(directory, rooms, **raw_config):
    """`rooms` has each room's keys besides its name and its camera, or None for an invalid file."""
    for name, keys in rooms.items():
        save_room(directory, {} if keys is None else {"name": name} | LIVE_ROOM | keys, name)
    file_names = [f"{name}.yaml" for name in rooms]
    return save_room(directory, {"rooms": file_names} | raw_config, "building")


def make_room_occupancy(count, status=Status.OK, **fields):
    return Occupancy(1.0, Status.UNKNOWN if count is None else status, count, ("a",), **fields)


def write_minutes(directory, name, start, minutes):
    """Write a room's history from `start`. A minute is a count, None, or (seconds, count) pairs."""
    rows = []
    for index, minute in enumerate(minutes):
        if minute is not None:
            parts = [(60, minute)] if isinstance(minute, int) else minute
            sums = [(seconds, seconds * bool(count), seconds * count) for seconds, count in parts]
            peak = max(count for _, count in parts)
            rows.append((start + 60 * index, *map(sum, zip(*sums, strict=True)), peak))
    with closing(open_for_writing(directory / f"{name}.history.sqlite")) as connection, connection:
        connection.executemany("INSERT INTO counts VALUES (?, '', ?, 0, ?, ?, ?, 0, 0)", rows)
