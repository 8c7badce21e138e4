"""`fisheye fuse`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from cyclopts import Parameter

from fisheye_perception.cli.model_options import apply_fusion_options
from fisheye_perception.cli.options import Fps, Output, parse_named_values
from fisheye_perception.config.fusion import FusionMethod
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.datasets.box_file import (
    AlignedBoxFrames,
    BoxFrame,
    align_box_frames,
    compute_timestamps,
    read_box_file,
    write_box_file,
)
from fisheye_perception.detection.appearance import add_appearance
from fisheye_perception.detection.mask import Mask
from fisheye_perception.detection.registry import load_feature_extractors
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.faults import FaultReport
from fisheye_perception.files import check_output_paths, open_text_output, write_atomically
from fisheye_perception.fusion.fusion import MultiCameraFusion
from fisheye_perception.io.count_csv import CountCsvWriter
from fisheye_perception.io.frame import DetectionFrame, select_frames
from fisheye_perception.io.sources import open_camera
from fisheye_perception.pipeline.pipeline import InputBatch, Pipeline
from fisheye_perception.progress import show_progress
from fisheye_perception.timing import get_period_index
from fisheye_perception.types import NO_ID, Boxes, CameraObservation, FusionResult, RoomResult
from fisheye_perception.visualization import (
    create_image_lookup,
    draw_room,
    label_boxes,
    open_annotated_writer,
)


def fuse(
    room_path: Annotated[Path, Parameter(name="ROOM")],
    /,
    *cameras: str,
    fps: Fps,
    output: Output,
    method: FusionMethod | None = None,
    features: str | None = None,
    threshold: float | None = None,
    ctl: str | None = None,
    annotated: Path | None = None,
) -> None:
    """Give each person one id across a room's cameras. No later frame is used.

    Parameters
    ----------
    room_path
        The room file, with each camera's calibration.
    cameras
        NAME=BOXES.json for each camera: detections or tracks. Frames with equal image ids are
        simultaneous.
    fps
        The files' frames per second.
    output
        The directory for each camera's NAME.json, and counts.csv.
    method
        The default fusion, or the published one. This and the next three override the room's keys.
    features
        For `paper`: any of dl, ch, ppd and cbd, as in dl+ch+cbd. Where the box files lack dl or ch,
        the room's recordings supply the images.
    threshold
        For `paper`: the probability below which matching stops.
    ctl
        For `paper`: the CTL checkpoint that computes dl.
    annotated
        Also draw the people on the room's recordings, into this image, video or directory.
    """
    room = load_room_config(room_path)
    options = {"features": features, "threshold": threshold, "ctl": ctl}
    room = room.model_copy(
        update={"fusion": apply_fusion_options(room.fusion, method, options), "rate": fps}
    )
    arguments = parse_named_values(cameras or [""], "BOXES.json", room.cameras)
    input_paths = {name: Path(path).expanduser() for name, path in arguments.items()}
    output_paths = {name: output / f"{name}.json" for name in input_paths}
    check_output_paths(
        [room_path, *room.input_paths, *input_paths.values()],
        [annotated, output / "counts.csv", *output_paths.values()],
    )
    clips = {name: read_box_file(path) for name, path in input_paths.items()}
    aligned = align_box_frames({name: _add_features(clips[name], room, name) for name in clips})
    skipped_counts = (min(f.skipped_count for f in frames.values()) for frames in aligned.values())
    timestamps = dict(zip(aligned, compute_timestamps(skipped_counts, fps), strict=True))
    tracked_cameras = [
        name for name, clip in clips.items() if all((f.boxes.ids != NO_ID).all() for f in clip)
    ]
    pipeline = Pipeline(room, image_cameras=[], tracked_cameras=tracked_cameras)
    results: dict[int, RoomResult] = {}
    with write_atomically(output / "counts.csv") as path, open_text_output(path) as file:
        writer = CountCsvWriter(file, room)
        for result in pipeline.run(_make_batches(aligned, timestamps, room)):
            writer.write_row(result.occupancy)
            results[get_period_index(result.occupancy.timestamp, fps)] = result
        matches = _find_matches(results, aligned, timestamps, fps)
        matches = matches or _match_boxes(aligned, timestamps, room)
    for name, clip in clips.items():
        with write_atomically(output_paths[name]) as path:
            write_box_file(path, (_copy_ids(frame, matches, name) for frame in clip))
    if annotated:
        _write_annotated(results, aligned, timestamps, list(clips), room, annotated)


def _find_matches(
    results: dict[int, RoomResult],
    aligned: AlignedBoxFrames,
    timestamps: dict[str, float],
    fps: float,
) -> dict[str, FusionResult] | None:
    """Return the count's own fusion if it has every box of the files, as for unmasked tracks."""
    matches = {}
    for image_id, timestamp in timestamps.items():
        result = results.get(get_period_index(timestamp, fps))
        matches[image_id] = fusion = result.fusion if result else FusionResult()
        for name, frame in aligned[image_id].items():
            boxes = fusion.boxes.get(name)
            if boxes is None or not np.array_equal(boxes.xywha[:, :4], frame.boxes.xywha[:, :4]):
                return None
    return matches


def _match_boxes(
    aligned: AlignedBoxFrames, timestamps: dict[str, float], room: RoomConfig
) -> dict[str, FusionResult]:
    """Return an id for every box of the files, including those that the count leaves out.

    The count's ids would leave detections without a confirmed track unmatched across cameras.
    """
    fusion = MultiCameraFusion(room)
    matches = {}
    for image_id, timestamp in show_progress(timestamps.items(), "Matching", len(aligned)):
        frames = aligned[image_id].items()
        observations = {name: CameraObservation(timestamp, frame.boxes) for name, frame in frames}
        matches[image_id] = fusion.update(timestamp, observations)
    return matches


def _make_batches(
    aligned: AlignedBoxFrames, timestamps: dict[str, float], room: RoomConfig
) -> Iterator[InputBatch]:
    """Yield what the room's detectors would give: faults, and the usable frames' masked boxes."""
    masks = {name: Mask.from_config(camera) for name, camera in room.cameras.items()}
    for image_id, timestamp in show_progress(timestamps.items(), "Counting", len(aligned)):
        batch: list[tuple[str, DetectionFrame | FaultReport]] = []
        for name, frame in aligned[image_id].items():
            if faults := tuple(replace(fault, camera=name) for fault in frame.faults):
                batch.append((name, FaultReport(timestamp, faults)))
            if frame.is_usable:
                load_boxes = partial(_apply_mask, frame.boxes, masks[name])
                batch.append((name, DetectionFrame(timestamp, frame.file_name, load_boxes)))
        yield batch


def _apply_mask(boxes: Boxes, mask: Mask | None) -> Boxes:
    return mask.select_boxes(boxes) if mask else boxes


def _add_features(clip: list[BoxFrame], room: RoomConfig, camera_name: str) -> list[BoxFrame]:
    """Compute the features that the fusion needs and the clip lacks, from the recording."""
    missing_features = [
        name
        for name in room.fusion.appearance_features
        if any(len(frame.boxes) and name not in frame.boxes.features for frame in clip)
    ]
    if not missing_features:
        return clip
    with prefix_errors(f"{camera_name}: its boxes lack {' and '.join(missing_features)}"):
        source = open_camera(room, camera_name) if room.cameras[camera_name].source else None
        if source is None or source.frame_count is None:
            raise InputError("give the camera its recording as `source`, or detect with --features")
        extractors = load_feature_extractors(missing_features, room.fusion.ctl, room.device)
        frames = select_frames(source.read_frames(), [frame.image_id for frame in clip])
        box_sequence = add_appearance([frame.boxes for frame in clip], frames, extractors)
    return [replace(frame, boxes=boxes) for frame, boxes in zip(clip, box_sequence, strict=True)]


def _copy_ids(frame: BoxFrame, results: dict[str, FusionResult], camera_name: str) -> BoxFrame:
    ids = results[str(frame.image_id)].boxes[camera_name].ids
    return replace(frame, boxes=replace(frame.boxes, ids=ids))


def _write_annotated(
    results: dict[int, RoomResult],
    aligned: AlignedBoxFrames,
    timestamps: dict[str, float],
    cameras: list[str],
    room: RoomConfig,
    path: Path,
) -> None:
    image_lookups = {name: create_image_lookup(open_camera(room, name)) for name in cameras}
    with open_annotated_writer(path, room.rate) as write_image:
        assert write_image
        for image_id, timestamp in show_progress(timestamps.items(), "Drawing", len(timestamps)):
            result = results.get(get_period_index(timestamp, room.rate))
            boxes = label_boxes(result) if result else {}
            images = {
                name: image_lookups[name](image_id) for name in boxes if name in aligned[image_id]
            }
            count = result.occupancy.count if result else None
            write_image(image_id, draw_room(cameras, images, boxes, count))
