"""`fisheye count`."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, takewhile
from pathlib import Path
from typing import Annotated

from fisheye_perception.cli.model_options import DEFAULT_MODEL_OPTIONS, ModelArguments, ModelOptions
from fisheye_perception.cli.options import FPS, OUTPUT, Duration, Topics
from fisheye_perception.cli.signals import DeferredSignals
from fisheye_perception.config.loader import is_room_file, load_room_config
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.config.secrets import redact_url
from fisheye_perception.errors import InputError
from fisheye_perception.files import check_output_paths, list_bag_paths
from fisheye_perception.io.count_csv import CountCsvWriter, open_count_file
from fisheye_perception.io.image_codec import to_image
from fisheye_perception.io.robot_calibration import RobotCalibration
from fisheye_perception.io.sources import Source, open_camera
from fisheye_perception.pipeline.inputs import read_source_batches
from fisheye_perception.pipeline.pipeline import InputBatch, Pipeline
from fisheye_perception.pipeline.standalone import open_single_camera, stop_on_setup_faults
from fisheye_perception.progress import show_progress
from fisheye_perception.visualization import draw_room, label_boxes, open_annotated_writer


def count(
    room_or_source: str,
    /,
    *,
    output: Annotated[Path | None, OUTPUT] = None,
    model_options: ModelArguments = DEFAULT_MODEL_OPTIONS,
    bag: Path | None = None,
    topics: Topics = None,
    fps: Annotated[float | None, FPS] = None,
    max_duration: Duration = None,
    annotated: Path | None = None,
) -> None:
    """Count a room's people: detect, track and fuse. Ctrl-C keeps the rows written so far.

    Parameters
    ----------
    room_or_source
        A room file (.yaml), or one camera's image, directory, video or stream.
    output
        The CSV file to write, instead of standard output.
    bag
        Read the room's images, or its boxes, from this rosbag2 recording.
    topics
        CAMERA=/TOPIC: the bag's topic for that camera. May be repeated.
    fps
        Frames per second of a directory given instead of a room file. The default is 2.
    max_duration
        Stop after this many seconds of the sources.
    annotated
        Also draw the people and the count into this image, video or directory.
    """
    room, sources = _load_room(room_or_source, fps, model_options)
    inputs = [room_or_source, *list_bag_paths(bag), *room.input_paths]
    check_output_paths(inputs, [output, annotated])
    frame_batches, duration, image_cameras, calibration = _open_input(
        room, sources, bag, topics or []
    )
    if annotated and not image_cameras:
        raise InputError(f"--annotated: {bag} has no images to draw on")
    pipeline = Pipeline(room, image_cameras, is_live=math.isinf(duration))
    pipeline.fusion_stage.calibration = calibration
    signals = DeferredSignals(ignores_sigint=True)
    frame_batches = signals.take_until_signal(frame_batches)
    results = pipeline.run(stop_on_setup_faults(frame_batches, pipeline, len(image_cameras)))
    period_count = min(duration, max_duration or math.inf) * room.rate
    total = math.ceil(period_count) if math.isfinite(period_count) else None
    with signals, ExitStack() as stack:
        if (first := next(results, None)) is None:
            raise InputError(f"{bag or redact_url(room_or_source)}: no frame could be counted")
        end_time = first.occupancy.timestamp + (max_duration or math.inf)
        selected = takewhile(
            lambda result: result.occupancy.timestamp < end_time, chain([first], results)
        )
        write_image = stack.enter_context(open_annotated_writer(annotated, room.rate))
        writer = CountCsvWriter(stack.enter_context(open_count_file(output)), room)
        for number, result in enumerate(show_progress(selected, "Counting", total), 1):
            writer.write_row(result.occupancy)
            if write_image:
                images = {name: to_image(content) for name, content in result.images.items()}
                boxes = label_boxes(result)
                mosaic = draw_room(list(room.cameras), images, boxes, result.occupancy.count)
                write_image(f"{number:06d}", mosaic)


def _load_room(
    room_or_source: str, fps: float | None, model_options: ModelOptions
) -> tuple[RoomConfig, dict[str, Source]]:
    """Return the room, and the opened source if one was given instead of a room file."""
    if is_room_file(room_or_source):
        if fps:
            raise InputError("--fps: with a room file, set the camera's `fps` key instead")
        if model_options != DEFAULT_MODEL_OPTIONS:
            raise InputError("with a room file, choose the model by that file's keys")
        return load_room_config(Path(room_or_source)), {}
    return open_single_camera(room_or_source, fps, model_options.to_config())


def _open_input(
    room: RoomConfig, sources: dict[str, Source], bag_path: Path | None, topics: list[str]
) -> tuple[Iterator[InputBatch], float, list[str], RobotCalibration]:
    """Return the batches, their duration in seconds, the image cameras and the calibration."""
    if bag_path:
        from fisheye_perception.bags.reader import BagReader  # rosbags is slow to import

        reader = BagReader(bag_path, room, topics)
        reader.log_warnings()
        calibration = reader.get_calibration()
        return reader.read_frame_batches(), reader.duration, reader.image_cameras, calibration
    if topics:
        raise InputError("--topic: names a topic of a bag, so it needs --bag")
    sources = sources or {name: open_camera(room, name) for name in room.cameras}
    return *read_source_batches(sources, room), list(sources), RobotCalibration(room)
