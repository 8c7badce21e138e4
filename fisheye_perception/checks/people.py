"""Counts the people in the probed images as the pipeline would, and draws them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np

from fisheye_perception.checks.cameras import get_probe_rate
from fisheye_perception.checks.detection_range import is_too_small
from fisheye_perception.checks.results import FAILURE, OK, SKIPPED, CheckResult
from fisheye_perception.config.room import RoomConfig
from fisheye_perception.errors import InputError
from fisheye_perception.files import write_atomically
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.io.image_codec import to_image
from fisheye_perception.pipeline.fusion_stage import FusionStage
from fisheye_perception.types import NO_ID, BgrImage, CameraObservation
from fisheye_perception.visualization import (
    add_rejected_detections,
    draw_room,
    label_boxes,
    shade_area,
)

SHADE_GRID_SIDE = 512
_CHECK_NAME = "people"


@dataclass(frozen=True)
class RoomSnapshot:
    """The last frame set of a probe.

    Attributes
    ----------
    count
        The people in the room, or None if no camera could be fused.
    observations
        Each camera's image and boxes, with `NO_ID` for rejected ones. The boxes of a camera that
        is not among `fused_cameras` are its tracks.
    """

    count: int | None = None
    observations: dict[str, CameraObservation] = field(default_factory=dict)
    fused_cameras: tuple[str, ...] = ()


def take_snapshot(
    room: RoomConfig,
    detections: Mapping[str, list[CameraObservation]],
    tracks: Mapping[str, list[CameraObservation]],
) -> RoomSnapshot:
    """Fuse the cameras' `tracks`. `detections` are of the same frames, and have the images."""
    stage = FusionStage(room.model_copy(update={"rate": get_probe_rate(room.rate)}))
    placed_names = [name for name in tracks if name not in room.uncalibrated_cameras]
    inputs = [(name, observation) for name in placed_names for observation in tracks[name]]
    inputs.sort(key=lambda item: item[1].timestamp)
    results = [result for name, item in inputs for result in stage.update(name, item, 0.0)]
    results += stage.flush()
    # On a slow machine, the cameras' runs end at different frames.
    result = max(reversed(results), key=lambda item: len(item.observations), default=None)
    fused_boxes = label_boxes(result) if result else {}
    observations = {}
    for name in (name for name in tracks if tracks[name]):
        last = result.observations[name] if result and name in fused_boxes else tracks[name][-1]
        frame = next(item for item in detections[name] if item.timestamp == last.timestamp)
        boxes = add_rejected_detections(fused_boxes.get(name, last.boxes), frame.boxes)
        observations[name] = replace(frame, boxes=boxes)
    count = result.occupancy.count if result else None
    return RoomSnapshot(count, observations, tuple(fused_boxes))


def check_people(room: RoomConfig, snapshot: RoomSnapshot) -> Iterator[CheckResult]:
    """Report each camera's people, and the room's count."""
    for name, observation in snapshot.observations.items():
        if len(room.cameras) > 1:
            count = int((observation.boxes.ids != NO_ID).sum())
            suffix = "" if name in snapshot.fused_cameras else ", but is left out of the count"
            yield CheckResult(OK, _CHECK_NAME, f"{name} sees {count}{suffix}")
    if snapshot.count is None:
        cause = "has a pose" if snapshot.observations else "works"
        yield CheckResult(SKIPPED, _CHECK_NAME, f"the room's count needs a camera that {cause}")
        return
    values: dict[str, float] = {"count": snapshot.count}
    message = f"{snapshot.count} in the room"
    if len(snapshot.fused_cameras) < len(room.cameras):
        values["is_lower_bound"] = 1
        message = f"at least {message}, from {', '.join(snapshot.fused_cameras)}"
    yield CheckResult(OK, _CHECK_NAME, message, values=values)


def save_snapshot(
    path: Path, room: RoomConfig, snapshot: RoomSnapshot, lenses: Mapping[str, Lens]
) -> CheckResult:
    """Write the annotated images as one file, which only its owner can read."""
    if not snapshot.observations:
        return CheckResult(SKIPPED, "image", f"{path} is not written: no camera gave usable images")
    images = {
        name: _shade_small_area(to_image(item.image), lenses.get(name), room.cameras[name].pose)
        for name, item in snapshot.observations.items()
        if item.image is not None
    }
    boxes = {name: item.boxes for name, item in snapshot.observations.items()}
    note = "red: too small to detect" if lenses else ""
    image = draw_room(list(room.cameras), images, boxes, snapshot.count, note)
    try:
        with write_atomically(path, 0o600) as temporary_path:
            temporary_path.write_bytes(cv2.imencode(path.suffix, image)[1].tobytes())
    except (InputError, OSError) as error:
        return CheckResult(FAILURE, "image", str(error), "Give --annotated another path.")
    return CheckResult(OK, "image", f"saved {path}, which only you can read")


def _shade_small_area(image: BgrImage, lens: Lens | None, pose: Pose | None) -> BgrImage:
    if not lens:
        return image
    steps = (np.arange(SHADE_GRID_SIDE) + 0.5) / SHADE_GRID_SIDE
    points = np.stack(np.meshgrid(steps, steps), 2).reshape(-1, 2)
    is_in_circle = Circle.from_lens(lens).get_relative_radii(points * lens.size) <= 1
    mask = is_in_circle & is_too_small(lens, pose, points)
    return shade_area(image, mask.reshape(SHADE_GRID_SIDE, SHADE_GRID_SIDE))
