"""Memory of every stage after the detector, over a month: `./run python bench/month.py`."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import cyclopts
import numpy as np
import psutil

from fisheye_perception.benchmark.workload import DAY_SECONDS, find_demo_config
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.config.outputs import HistoryConfig
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.datasets.box_file import read_box_file
from fisheye_perception.history.recorder import HistoryRecorder
from fisheye_perception.io.frame import DetectionFrame
from fisheye_perception.pipeline.detection_stage import FrameBatch
from fisheye_perception.pipeline.pipeline import Pipeline
from fisheye_perception.types import Boxes

START_TIME = 1_800_000_000
OUTAGE_SECONDS = 3600  # of the first camera, every day
MISS_PROBABILITY = 0.1
NOISE_STDDEV_PIXELS = 2.0


def measure_memory(days: int = 30, rate: float = 0.05) -> None:
    """Loop the demo's true boxes through the pipeline and the history, and print the RSS daily.

    Parameters
    ----------
    rate
        Frames per second. At 2, a month takes hours.
    """
    room = load_room_config(find_demo_config()).model_copy(update={"rate": rate})
    pipeline = Pipeline(room, image_cameras=[])
    max_person_id = 0
    with tempfile.TemporaryDirectory() as directory:
        config = HistoryConfig.model_construct(path=f"{directory}/history")
        history = HistoryRecorder(room.model_copy(update={"history": config}))
        for index, batch in enumerate(generate_batches(room, round(days * DAY_SECONDS * rate)), 1):
            for result in pipeline.update(batch):
                people = result.fusion.people
                positions = (person.position for person in people)
                history.update(result.occupancy.timestamp, result.occupancy, positions)
                max_person_id = max([max_person_id, *(person.id for person in people)])
            day, remainder = divmod(index, round(DAY_SECONDS * rate))
            if not remainder:
                megabytes = psutil.Process().memory_info().rss / 1e6
                print(f"day {day}: {megabytes:.1f} MB, {max_person_id} ids", flush=True)
        history.close(START_TIME + days * DAY_SECONDS)


def generate_batches(room: RoomConfig, batch_count: int) -> Iterator[FrameBatch]:
    """Yield noisy detections, with a daily outage of one camera."""
    rng = np.random.default_rng(0)
    truth_directory = find_demo_config().with_name("truth")
    clips = {name: read_box_file(truth_directory / f"{name}.json")[::2] for name in room.cameras}
    for index in range(batch_count):
        timestamp = START_TIME + index / room.rate
        names = list(clips)[1:] if timestamp % DAY_SECONDS < OUTAGE_SECONDS else clips
        labels = {name: clips[name][index % len(clips[name])].boxes for name in names}
        yield [
            (name, DetectionFrame(timestamp, name, partial(add_noise, boxes, rng)))
            for name, boxes in labels.items()
        ]


def add_noise(labels: Boxes, rng: np.random.Generator) -> Boxes:
    """Return the labels with position noise, random scores and misses."""
    xywha = labels.xywha + rng.normal(0, NOISE_STDDEV_PIXELS, labels.xywha.shape)
    boxes = replace(labels, xywha=xywha, scores=rng.uniform(0.4, 1, len(labels)))
    return boxes[rng.random(len(boxes)) > MISS_PROBABILITY]


if __name__ == "__main__":
    cyclopts.run(measure_memory)
