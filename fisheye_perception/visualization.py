"""Draws boxes on images, and writes the annotated images to files."""

import colorsys
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.files import write_atomically
from fisheye_perception.geometry.boxes import compute_corners, compute_iou
from fisheye_perception.io.frame import Frame, seek_frame, skip_unreadable
from fisheye_perception.io.image_codec import IMAGE_SUFFIXES
from fisheye_perception.io.sources import Source
from fisheye_perception.types import NO_ID, Array, BgrImage, Boxes, ImageContent, RoomResult

MIN_LABELED_SCORE = 0.3
MIN_COVERING_IOU = 0.3  # of a track and a detection of the same person
TILE_PIXELS = 768
# A comment segment and the end of the image, by which a later run recognizes its own files.
_JPEG_TRAILER = b"\xff\xfe\x00\x15fisheye --annotated\xff\xd9"
BANNER_PIXELS = 64
DASH_PERIOD_PIXELS = 10
SHADE_COLOR = (0, 0, 200)  # BGR
FONT = cv2.FONT_HERSHEY_DUPLEX

type ImageWriter = Callable[[str, BgrImage], None]  # takes a frame's image id and its image


def get_person_color(person_id: int) -> tuple[float, float, float]:
    """Return red, green and blue from 0 to 1. Golden-ratio steps separate consecutive ids."""
    return colorsys.hsv_to_rgb(person_id * 0.618 % 1, 0.7, 1)


def draw_boxes(image: BgrImage, boxes: Boxes) -> BgrImage:
    """Return a copy with bold boxes labeled by their ids, and thin detections by their scores.

    Detections with low scores are gray, and have no label.
    """
    canvas = image.copy()
    scale = max(image.shape) / 1024
    font_scale, thickness = 0.7 * scale, math.ceil(scale)
    outlines = _compute_outlines(boxes).round().astype(np.int32)
    for outline, score, box_id in zip(outlines, boxes.scores, boxes.ids.tolist(), strict=True):
        if box_id == NO_ID and score < MIN_LABELED_SCORE:
            cv2.polylines(canvas, [outline], True, (170, 170, 170), 1, cv2.LINE_AA)
            continue
        color = [255 * value for value in get_person_color(2 if box_id == NO_ID else box_id)[::-1]]
        line_width = thickness if box_id == NO_ID else math.ceil(2.5 * scale)
        cv2.polylines(canvas, [outline], True, color, line_width, cv2.LINE_AA)
        text = f"{score:.2f}" if box_id == NO_ID else str(box_id)
        (width, height), _ = cv2.getTextSize(text, FONT, font_scale, thickness)
        x, y = outline[outline[:, 1].argmin()].tolist()
        cv2.rectangle(canvas, (x, y - height - 6), (x + width + 4, y), color, cv2.FILLED)
        origin = (x + 2, y - 3)
        cv2.putText(canvas, text, origin, FONT, font_scale, (0, 0, 0), thickness, cv2.LINE_AA)
    return canvas


def shade_area(image: BgrImage, mask: Array) -> BgrImage:
    """Return a copy that is red where `mask`, a boolean grid of any size over it, is true."""
    is_shaded = cv2.resize(mask.astype(np.uint8), image.shape[1::-1]) > 0
    canvas = image.copy()
    canvas[is_shaded] = (image[is_shaded] + np.array(SHADE_COLOR)) // 2
    return canvas


def to_jpeg(content: ImageContent) -> bytes:
    """Return the image as a JPEG. An upright JPEG is not encoded again."""
    return Frame(0.0, "", lambda: content).encode_jpeg()[0]


def label_boxes(result: RoomResult) -> dict[str, Boxes]:
    """Return each camera's fused boxes, with `NO_ID` for those that are not counted."""
    person_ids = [person.id for person in result.fusion.people]
    return {
        name: replace(boxes, ids=np.where(np.isin(boxes.ids, person_ids), boxes.ids, NO_ID))
        for name, boxes in result.fusion.boxes.items()
    }


def add_rejected_detections(boxes: Boxes, detections: Boxes) -> Boxes:
    """Append the frame's detections that none of its labeled `boxes` covers, with `NO_ID`."""
    detections = detections[detections.get_valid_mask() & (detections.scores > 0)]  # no retraction
    overlaps = compute_iou(detections.xywha, boxes.xywha).max(1, initial=0)
    rejected = detections[overlaps < MIN_COVERING_IOU]
    return Boxes.concatenate(boxes, replace(rejected, ids=np.full(len(rejected), NO_ID)))


def draw_room(
    camera_names: list[str],
    images: Mapping[str, BgrImage | None],
    boxes: dict[str, Boxes],
    count: int | None,
    note: str = "",
) -> BgrImage:
    """Return a grid of the cameras' images, under a banner with the count, a legend and `note`.

    Boxes with an id are counted, and drawn bold. Those with `NO_ID` are rejected, and dashed.
    """
    camera_count = len(camera_names)
    column_count = camera_count if camera_count < 4 else math.ceil(math.sqrt(camera_count))
    height = BANNER_PIXELS + math.ceil(camera_count / column_count) * TILE_PIXELS
    grid = np.zeros((height, column_count * TILE_PIXELS, 3), np.uint8)
    for index, name in enumerate(camera_names):
        top = BANNER_PIXELS + index // column_count * TILE_PIXELS
        left = index % column_count * TILE_PIXELS
        if (image := images.get(name)) is not None:
            scale = TILE_PIXELS / max(image.shape)
            is_counted = boxes[name].ids != NO_ID
            annotated = draw_boxes(image, boxes[name][is_counted])
            tile = cv2.resize(annotated, None, None, scale, scale, cv2.INTER_AREA)
            _draw_dashed_outlines(tile, scale * _compute_outlines(boxes[name][~is_counted]))
            grid[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
        label = f"{name}: no image" if image is None else name
        cv2.putText(grid, label, (left + 12, top + 26), FONT, 0.8, (200, 200, 200), 1, cv2.LINE_AA)
    caption = f"People: {'unknown' if count is None else count}"
    cv2.putText(grid, caption, (12, 46), FONT, 1.3, (255, 255, 255), 2, cv2.LINE_AA)
    for text, y in (("bold: counted, dashed: rejected", 26), (note, 52)):
        cv2.putText(grid, text, (TILE_PIXELS // 2 + 24, y), FONT, 0.6, (200,) * 3, 1, cv2.LINE_AA)
    return grid


@contextmanager
def open_annotated_writer(path: Path | None, fps: float) -> Iterator[ImageWriter | None]:
    """Open `path`: by its suffix a video, an image of the last frame, or a directory of images."""
    if path is None:
        yield None
        return
    from fisheye_perception.io.video import VIDEO_SUFFIXES, open_video_writer  # a slow import

    if path.suffix.lower() in VIDEO_SUFFIXES:
        with write_atomically(path) as temporary, open_video_writer(temporary, fps) as write_frame:
            yield lambda _, image: write_frame(image)
    elif path.suffix.lower() in IMAGE_SUFFIXES:
        with write_atomically(path) as temporary:
            yield lambda _, image: _save_image(temporary, image)
    elif path.is_dir() or not path.suffix:
        path.mkdir(parents=True, exist_ok=True)
        yield lambda image_id, image: _save_marked_jpeg(path / f"{Path(image_id).name}.jpg", image)
    else:
        suffixes = ", ".join(VIDEO_SUFFIXES)
        raise InputError(f"{path}: --annotated must be a directory, or {suffixes}, .jpg or .png")


def create_image_lookup(source: Source) -> Callable[[str], BgrImage | None]:
    """Return a function from an image id to its image, or None. Call it in frame order."""
    if source.frame_count is None:
        raise InputError("--annotated needs the recording that the boxes came from, not a stream")
    frames = source.read_frames()

    def find_image(image_id: str) -> BgrImage | None:
        with prefix_errors("--annotated"):
            frame = seek_frame(image_id, frames)
        with skip_unreadable(frame):
            return frame.decode_image()
        return None

    return find_image


def _compute_outlines(boxes: Boxes) -> Array:
    """Return (N, 4, 2) corners that OpenCV's integer coordinates can hold."""
    return compute_corners(boxes.xywha).clip(-1e5, 1e5)


def _draw_dashed_outlines(image: BgrImage, outlines: Array) -> None:
    for outline in outlines:
        for start, end in zip(outline, np.roll(outline, 1, 0), strict=True):
            dash_count = math.ceil(math.dist(start, end) / DASH_PERIOD_PIXELS)
            dashes = np.linspace(start, end, 2 * dash_count).round().astype(np.int32)
            for color, width in (((0, 0, 0), 2), ((255, 255, 255), 1)):  # visible on any image
                cv2.polylines(image, list(dashes.reshape(-1, 2, 2)), False, color, width)


def _save_image(path: Path, image: BgrImage) -> None:
    path.write_bytes(cv2.imencode(path.suffix, image)[1].tobytes())


def _save_marked_jpeg(path: Path, image: BgrImage) -> None:
    """The user has named only the directory, so an image from elsewhere is never replaced."""
    if os.path.lexists(path) and not (path.is_file() and path.read_bytes().endswith(_JPEG_TRAILER)):
        raise InputError(f"{path}: --annotated would overwrite it; choose an empty directory")
    with write_atomically(path) as temporary:
        temporary.write_bytes(cv2.imencode(".jpg", image)[1].tobytes()[:-2] + _JPEG_TRAILER)
