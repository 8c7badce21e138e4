"""The live view: stores the pipeline's outputs, and pairs an image with the boxes of its frame."""

import math
import zlib
from collections.abc import Iterable

from fisheye_perception.dashboard.context import JsonObject
from fisheye_perception.dashboard.state import TopicCache
from fisheye_perception.types import NO_ID, Boxes, CameraObservation, RoomResult
from fisheye_perception.visualization import add_rejected_detections, label_boxes, to_jpeg

type PositionRow = tuple[int, float, float]  # a person's id, x and y


def store_detections(cache: TopicCache, camera_name: str, detections: CameraObservation) -> None:
    """Store one frame's detections, and its image if a page requests that."""
    cache.store_frame(("detections", camera_name), detections.timestamp, detections.boxes)
    if detections.image is not None and cache.is_requested(("image", camera_name)):
        cache.store_frame(("image", camera_name), detections.timestamp, to_jpeg(detections.image))


def store_result(cache: TopicCache, result: RoomResult) -> None:
    """Store the people on the floor and each camera's boxes, unless the count is unknown."""
    if result.occupancy.count is None:
        return
    people = result.fusion.people
    store_people(cache, ((p.id, float(p.position[0]), float(p.position[1])) for p in people))
    names = [name for name in result.observations if cache.is_requested(("counted", name))]
    labeled_boxes = label_boxes(result) if names else {}
    for name in names:
        timestamp = result.observations[name].timestamp
        cache.store_frame(("counted", name), timestamp, labeled_boxes[name])


def store_people(cache: TopicCache, rows: Iterable[PositionRow]) -> None:
    """Store floor positions in meters."""
    cache.store_value(("people", ""), {"people": _round_positions(rows)})


def get_positions(cache: TopicCache, camera_name: str, max_age: float) -> JsonObject | None:
    """Return the counted people: on the floor, or normalized in the image of `camera_name`."""
    if not camera_name:
        return cache.request_topic(("people", ""), max_age).values.get("")
    boxes = cache.request_topic(("counted", camera_name), max_age).values.get("")
    if boxes is None or not all(boxes.image_size):
        return None
    boxes = boxes[boxes.ids != NO_ID]
    xs, ys = (boxes.xywha[:, :2] / boxes.image_size).T.tolist()
    rows = zip(boxes.ids.tolist(), xs, ys, strict=True)
    return {"people": _round_positions(rows), "image_size": boxes.image_size}


def describe_frame(
    cache: TopicCache, camera_name: str, images: dict[str, bytes], max_age: float
) -> JsonObject:
    """Return the newest frame of `images` that the fusion has processed, with its boxes.

    If there is none, this is the latest image, and `boxes` is None: another frame's would be
    misplaced. `id` changes with the image, and `frame` is its key in `images`.
    """
    counted = cache.request_topic(("counted", camera_name), max_age).values
    detections = cache.request_topic(("detections", camera_name), max_age).values
    key = next((key for key in reversed(counted) if key and key in images), None)
    if key is None:
        return {"id": zlib.crc32(images[""]), "frame": "", "boxes": None}
    boxes = counted[key]
    if key in detections:
        boxes = add_rejected_detections(boxes, detections[key])
    frame = {"id": key, "frame": key, "timestamp": int(key) / 1e6, "image_size": boxes.image_size}
    return frame | {"boxes": _boxes_to_json(boxes)}


def _boxes_to_json(boxes: Boxes) -> list[JsonObject]:
    rows = zip(boxes.xywha.round(1).tolist(), boxes.ids.tolist(), strict=True)
    return [{"xywha": xywha, "person_id": None if key == NO_ID else key} for xywha, key in rows]


def _round_positions(rows: Iterable[PositionRow]) -> list[PositionRow]:
    """Omit non-finite positions, which JSON cannot represent."""
    return [(key, round(x, 3), round(y, 3)) for key, x, y in rows if math.isfinite(x + y)]
