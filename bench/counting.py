"""Scores the count, zones and lines in simulated rooms: `./run python bench/counting.py demo`.

The zones are a grid of squares, and the lines cross the entire floor along that grid. Their ground
truth is what the same counter gives for the true positions.
"""

import csv
from collections import defaultdict
from pathlib import Path

import cyclopts
import numpy as np

from fisheye_perception.config.loader import load_room_config
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.zones import LineConfig, ZoneConfig
from fisheye_perception.io.sources import open_camera
from fisheye_perception.occupancy.counter import OccupancyCounter
from fisheye_perception.pipeline.inputs import read_recorded_batches
from fisheye_perception.pipeline.pipeline import Pipeline
from fisheye_perception.types import Array, FusionResult, Occupancy, Person

LINE_EXTENT_METERS = 99.0


def score_rooms(*directories: Path, zone_side: float = 2.0) -> None:
    """Print the errors for each output directory of `fisheye simulate`.

    Parameters
    ----------
    zone_side
        The pitch of the grid, in meters.
    """
    for directory in directories:
        people = read_true_people(directory)
        room = add_grid(load_room_config(directory / "room.yaml"), people, zone_side)
        sources = {name: open_camera(room, name) for name in room.cameras}
        counter = OccupancyCounter(room)
        actual = []
        expected = []
        for result in Pipeline(room).run(read_recorded_batches(sources, room.rate)):
            timestamp = result.occupancy.timestamp
            truth = FusionResult(people[f"{timestamp:.3f}"], result.fusion.boxes)
            actual.append(result.occupancy)
            expected.append(counter.update(timestamp, truth))
        errors = get_counts(actual) - get_counts(expected)
        room_errors, zone_errors = errors[:, 0], errors[:, 1:]
        line_errors = get_line_totals(actual[-1]) - get_line_totals(expected[-1])
        print(
            f"{directory}: count: mean absolute error {np.abs(room_errors).mean():.2f}, "
            f"mean error {room_errors.mean():+.2f}",
            f"{directory}: zones: mean absolute error {np.abs(zone_errors).mean():.2f}, "
            f"of {get_counts(expected)[:, 1:].mean():.1f} people",
            f"{directory}: lines: {line_errors.clip(0).sum()} false and "
            f"{(-line_errors).clip(0).sum()} missed, of {get_line_totals(expected[-1]).sum()}",
            sep="\n",
        )


def read_true_people(directory: Path) -> dict[str, list[Person]]:
    """Return the people by the text of the `time` column."""
    people = defaultdict(list)
    with (directory / "truth/positions.csv").open() as file:
        for row in csv.DictReader(file):
            position = np.array([row["x"], row["y"]], float)
            person = Person(int(row["person_id"]), position, np.eye(2), np.zeros(2), {})
            people[row["time"]].append(person)
    return people


def add_grid(room: RoomConfig, people: dict[str, list[Person]], side: float) -> RoomConfig:
    """Return the room with zones and lines that cover all positions."""
    extent = np.max([person.position for frame in people.values() for person in frame], axis=0)
    xs, ys = (np.arange(0, end, side).tolist() for end in extent)
    square = side * np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    zones = {f"{x} {y}": ZoneConfig(floor=np.add(square, [x, y]).tolist()) for x in xs for y in ys}
    segments = [((x, -LINE_EXTENT_METERS), (x, LINE_EXTENT_METERS)) for x in xs[1:]]
    segments += [((-LINE_EXTENT_METERS, y), (LINE_EXTENT_METERS, y)) for y in ys[1:]]
    lines = {str(segment): LineConfig(floor=segment) for segment in segments}
    return room.model_copy(update={"zones": zones, "lines": lines})


def get_counts(occupancies: list[Occupancy]) -> Array:
    """Return (frames, 1 + zones): the room's count, and then each zone's."""
    return np.array([[row.count, *(zone.count for zone in row.zones)] for row in occupancies])


def get_line_totals(occupancy: Occupancy) -> Array:
    """Return (lines, 2): the crossings in and out."""
    return np.array([(line.total_in, line.total_out) for line in occupancy.lines])


if __name__ == "__main__":
    cyclopts.run(score_rooms)
