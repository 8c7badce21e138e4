"""`fisheye track` and `fisheye repp`, which process box files."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from fisheye_perception.cli.options import Fps, Output, make_range_validator
from fisheye_perception.cli.signals import DeferredSignals
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.datasets.box_file import (
    BoxFrame,
    compute_timestamps,
    open_box_writer,
    read_box_file,
    write_mot,
)
from fisheye_perception.detection.repp import PUBLISHED_CONFIG, Repp, ReppConfig
from fisheye_perception.errors import InputError
from fisheye_perception.files import check_output_paths, write_atomically
from fisheye_perception.progress import show_progress
from fisheye_perception.tracking.tracker import AssociationTracker, Tracker


def track(
    boxes: Path,
    /,
    *,
    fps: Fps,
    output: Output,
    method: Literal["default", "association"] = "default",
    room: Path | None = None,
    mot: Path | None = None,
    source: str | None = None,
    annotated: Path | None = None,
) -> None:
    """Give each person in a box file a persistent id. No later frame is used.

    Parameters
    ----------
    boxes
        A box file, as `fisheye detect` writes.
    fps
        The file's frames per second.
    output
        The box file to write.
    method
        The tracker. `association` is that of Tezcan et al. (2022).
    room
        A room file, whose `tracker` keys configure the default tracker.
    mot
        Also write the tracks as MOTChallenge text.
    source
        The directory or video that the boxes came from, for --annotated.
    annotated
        Also draw the tracks: into an image, a video or a directory.
    """
    check_output_paths([boxes, source, room], [output, mot, annotated])
    if annotated and not source:
        raise InputError("--annotated needs --source, the images that the boxes came from")
    tracker = Tracker() if method == "default" else AssociationTracker()
    if room:
        if method != "default":
            raise InputError(f"--room has no effect with --method {method}")
        tracker = Tracker.from_room(load_room_config(room, allow_uncalibrated=True))
    frames = read_box_file(boxes)
    # As in `count`, unusable frames are not tracked, unless none is usable, as in a dewarped video.
    has_usable_frame = any(frame.is_usable for frame in frames)
    tracked = []
    with DeferredSignals() as signals:
        with open_box_writer(output) as write_frame:
            for timestamp, frame in signals.take_until_signal(
                _add_timestamps(frames, fps, "Tracking")
            ):
                is_tracked = frame.is_usable or not has_usable_frame
                tracks = tracker.update(timestamp, frame.boxes) if is_tracked else frame.boxes[:0]
                tracked.append(replace(frame, boxes=tracks))
                write_frame(tracked[-1])
        if mot:
            with write_atomically(mot) as temporary:
                write_mot(temporary, (frame.boxes for frame in tracked))
    if annotated and source:
        _write_annotated(tracked, source, fps, annotated)


def _add_timestamps(
    frames: list[BoxFrame], fps: float, label: str
) -> Iterator[tuple[float, BoxFrame]]:
    timestamps = compute_timestamps((frame.skipped_count for frame in frames), fps)
    return show_progress(zip(timestamps, frames, strict=True), label, len(frames))


def _write_annotated(frames: list[BoxFrame], source: str, fps: float, path: Path) -> None:
    # OpenCV and PyAV take longer to import than most files take to track.
    from fisheye_perception import visualization
    from fisheye_perception.io.sources import open_source

    find_image = visualization.create_image_lookup(open_source(source, fps))
    with (
        DeferredSignals() as signals,
        visualization.open_annotated_writer(path, fps) as write_image,
    ):
        for frame in signals.take_until_signal(show_progress(frames, "Drawing", len(frames))):
            if write_image and (image := find_image(str(frame.image_id))) is not None:
                write_image(str(frame.image_id), visualization.draw_boxes(image, frame.boxes))


def repp(
    boxes: Path,
    /,
    *,
    fps: Fps,
    output: Output,
    method: Literal["default", "paper"] = "default",
    delay: Annotated[float, Parameter(validator=make_range_validator(0, math.inf))] = math.inf,
) -> None:
    """Improve any detector's boxes by linking them over time.

    Parameters
    ----------
    boxes
        A box file. Low scores matter: detect with --min-score 0.02.
    fps
        The file's frames per second.
    output
        The box file to write.
    method
        The default also links low-scoring boxes and fills gaps; `paper` is REPP as published.
    delay
        Use only this many seconds of later frames, as the node does with `repp_delay`.
    """
    check_output_paths([boxes], [output])
    frames = read_box_file(boxes)
    stage = Repp(delay, PUBLISHED_CONFIG if method == "paper" else ReppConfig())
    with DeferredSignals() as signals, open_box_writer(output) as write_frame:
        linked = []
        for timestamp, frame in signals.take_until_signal(_add_timestamps(frames, fps, "Linking")):
            linked += stage.update(timestamp, frame.boxes)
        for frame, linked_boxes in zip(frames, linked + stage.flush(), strict=False):
            write_frame(replace(frame, boxes=linked_boxes))
