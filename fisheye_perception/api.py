"""The public Python interface: it validates its arguments, and calls the stages that nodes run."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from fisheye_perception.config import loader
from fisheye_perception.config.room import DEFAULT_MODEL, Device, ModelConfig, RoomConfig
from fisheye_perception.config.secrets import redact_url
from fisheye_perception.detection import detector
from fisheye_perception.detection.mask import Mask
from fisheye_perception.detection.registry import load_model
from fisheye_perception.errors import InputError, prefix_errors
from fisheye_perception.faults import Fault
from fisheye_perception.io import image_codec
from fisheye_perception.io.frame import DetectionFrame, Frame
from fisheye_perception.io.sources import Source, open_camera
from fisheye_perception.pipeline import pipeline, standalone
from fisheye_perception.pipeline.external_detections import ExternalDetectionFilter
from fisheye_perception.pipeline.inputs import read_source_batches
from fisheye_perception.timing import MAX_RATE, MIN_RATE
from fisheye_perception.tracking import tracker
from fisheye_perception.types import MAX_BOXES, BgrImage, Boxes, RoomResult

type StrPath = str | os.PathLike[str]

MAX_TIMESTAMP_SECONDS = 1e11  # Unix time in milliseconds is above it


def load_room_config(path: StrPath) -> RoomConfig:
    """Load a room file. Its relative paths are resolved against its own directory.

    Raises
    ------
    InputError
        If the file is unreadable or invalid. The message names the file and the key.
    """
    return loader.load_room_config(_convert_path("path", path))


def count_people(
    source: StrPath | RoomConfig, *, model: StrPath | None = None, fps: float | None = None
) -> Iterator[RoomResult]:
    """Read a camera or a room, and yield one result per period, as `fisheye count` does.

    A live source never ends, and skips the frames that arrive while the caller is busy.

    Parameters
    ----------
    source
        A video, image, image directory, stream URL or device; or a room, or its `.yaml` file.
    model
        As for `Detector`. A room has its own `model` key instead.
    fps
        The frame rate of an image directory, by default 2. A room has its own `fps` keys instead.

    Raises
    ------
    InputError
        If the source cannot be opened; or while iterating, if none of its frames can be counted.
    """
    if not isinstance(source, RoomConfig):
        source = _convert_path("source", source)
    if isinstance(source, str) and not loader.is_room_file(source):
        if fps is not None and not (isinstance(fps, Real) and MIN_RATE <= fps <= MAX_RATE):
            raise InputError(f"fps is {fps!r}; expected {MIN_RATE} to {MAX_RATE}")
        options = {"model": _convert_path("model", model or DEFAULT_MODEL)}
        model_config = loader.validate_config(ModelConfig, options)
        return _count_sources(*standalone.open_single_camera(source, fps, model_config))
    if model is not None or fps is not None:
        raise InputError("`model` and `fps` do not apply to a room; set its keys of those names")
    room = _convert_room(source)
    return _count_sources(room, {name: open_camera(room, name) for name in room.cameras})


class Detector:
    """Detects people in fisheye images. Use one instance per camera and thread.

    Parameters
    ----------
    model
        `compact`, `compact-float`, `accurate`, or a model file's path.
    min_score
        The lowest score to return. By default it adapts, and passes the low scores that a tracker
        needs once someone is clearly present. To count boxes without a tracker, use about 0.4.
    device
        `cpu` or `cuda`. The default is the CPU for an ONNX model, and otherwise CUDA if present.
    """

    _timestamp: float

    def __init__(
        self,
        model: StrPath = DEFAULT_MODEL,
        *,
        min_score: float | None = None,
        device: Device | None = None,
    ) -> None:
        model_name = _convert_path("model", model)
        room = _convert_room({"model": model_name, "min_score": min_score, "device": device})
        self._create_detector = partial(detector.Detector[None], load_model(room), room.min_score)
        self.reset()

    def detect(self, image: BgrImage | StrPath) -> Boxes:
        """Return the people in one image, best first, regardless of any other image.

        `image` is a (height, width, 3) uint8 array in BGR order, or an image file's path.
        """
        [(_, boxes)] = self._create_detector().update(0.0, _convert_image(image), None)
        return boxes

    def update(self, timestamp: float, image: BgrImage | StrPath) -> Boxes:
        """Return the people in a video's next frame, whose `timestamp` is in seconds.

        Earlier frames form a background model, which lowers the scores of static clutter.
        """
        pixels = _convert_image(image)
        self._timestamp = _convert_timestamp(timestamp, self._timestamp)
        [(_, boxes)] = self._detector.update(self._timestamp, pixels, None)
        return boxes

    def reset(self) -> None:
        """Discard the earlier frames, before another video."""
        self._detector = self._create_detector()
        self._timestamp = -math.inf


class Tracker:
    """Gives the people in one camera's boxes ids that persist between frames.

    The parameters are the keys of a room's `tracker` section. None keeps a key's default.

    Parameters
    ----------
    confirm_probability
        The existence probability from which a track is returned. Higher gives less clutter.
    neutral_score
        The score that is no evidence for or against a person. Adjust it to your detector's scores.
    miss_penalty
        Log odds that a track loses per second without a box. Lower bridges longer occlusions.
    id_timeout
        Seconds for which a lost track's id can be recovered.
    """

    def __init__(
        self,
        *,
        confirm_probability: float | None = None,
        neutral_score: float | None = None,
        miss_penalty: float | None = None,
        id_timeout: float | None = None,
    ) -> None:
        options = {
            "confirm_probability": confirm_probability,
            "neutral_score": neutral_score,
            "miss_penalty": miss_penalty,
            "id_timeout": id_timeout,
        }
        settings = {name: value for name, value in options.items() if value is not None}
        self._tracker = tracker.Tracker.from_room(_convert_room({"tracker": settings}))
        self._timestamp = -math.inf

    def update(self, timestamp: float, boxes: Boxes) -> Boxes:
        """Return the confirmed tracks at `timestamp`, in seconds, with their `ids`.

        The rows do not correspond to those of `boxes`: a new person is confirmed after a delay, and
        a missed one is predicted. Call it for frames without boxes too.
        """
        boxes = _convert_boxes(boxes)
        self._timestamp = _convert_timestamp(timestamp, self._timestamp)
        return self._tracker.update(self._timestamp, boxes)

    def reset(self) -> None:
        """Delete all tracks, before another video. Ids are not reused."""
        self._tracker.reset()
        self._timestamp = -math.inf


class Pipeline:
    """Detects, tracks, fuses and counts in the images or boxes that the caller supplies.

    It opens no source, and starts none of the room's outputs, such as the history.

    Parameters
    ----------
    room
        A room, its file's path, or a mapping of the file's keys, whose cameras need no `source`.
        The default is one uncalibrated camera, named `camera`.

    Attributes
    ----------
    room
        The validated configuration.
    """

    _now: float

    def __init__(self, room: RoomConfig | StrPath | Mapping[str, Any] | None = None) -> None:
        self.room = _convert_room({} if room is None else room)
        for name in self.room.uncalibrated_cameras:
            raise InputError(
                f"cameras.{name}: needs its `lens` and `pose`; only ROS has CameraInfo and TF"
            )
        self._pipeline = pipeline.Pipeline(self.room)
        self._masks = {name: Mask.from_config(camera) for name, camera in self.room.cameras.items()}
        self._reset_timestamps()

    def update(self, timestamp: float, frames: Mapping[str, BgrImage | Boxes]) -> list[RoomResult]:
        """Add frames, and return the results that they complete: often none or one.

        Only a camera's first frame in each period of 1 / `room.rate` seconds is used. After an
        InputError, the call has had no effect.

        Parameters
        ----------
        timestamp
            The capture time in seconds, on one clock for all cameras. It must increase for each.
        frames
            An image, or your own detections, by camera name. Omit a camera that has no frame:
            empty `Boxes` mean that it sees nobody. An empty mapping only advances the timeouts.
            The room's `min_score`, masks and exclusions apply to your detections too.
        """
        if not isinstance(frames, Mapping):
            raise InputError(
                f"frames has the type {type(frames).__name__}; expected a mapping whose keys are "
                f"among {list(self.room.cameras)}"
            )
        timestamp = _convert_timestamp(timestamp, -math.inf)
        batch = [(name, self._convert_frame(name, timestamp, frames[name])) for name in frames]
        self._timestamps |= dict.fromkeys(frames, timestamp)
        self._now = max(self._now, timestamp)
        return self._pipeline.update(batch, self._now, None if batch else timestamp)

    def flush(self) -> list[RoomResult]:
        """Return the results that still wait for a camera or for later frames."""
        return self._pipeline.flush()

    def get_faults(self) -> list[Fault]:
        """Return the current faults, which explain a status other than OK."""
        return self._pipeline.get_faults(self._now)

    def reset(self) -> None:
        """Delete all people and line totals, before another recording. Ids are not reused."""
        self._pipeline.reset()
        self._reset_timestamps()

    def _reset_timestamps(self) -> None:
        self._timestamps = dict.fromkeys(self.room.cameras, -math.inf)
        self._now = 0.0

    def _convert_frame(
        self, camera_name: str, timestamp: float, content: BgrImage | Boxes
    ) -> Frame | DetectionFrame:
        if camera_name not in self.room.cameras:
            raise InputError(f"frames has {camera_name!r}; the room has {list(self.room.cameras)}")
        label = f"frames[{camera_name!r}]"
        with prefix_errors(label):
            _convert_timestamp(timestamp, self._timestamps[camera_name])
            if isinstance(content, Boxes):
                boxes = self._select_boxes(camera_name, _convert_boxes(content))
                return DetectionFrame(timestamp, label, lambda: boxes)
            if camera_name not in self.room.image_cameras:
                raise InputError("expected Boxes, because this camera has `detections`")
            image = _convert_image(content)
            return Frame(timestamp, label, lambda: image)

    def _select_boxes(self, camera_name: str, boxes: Boxes) -> Boxes:
        """Apply the settings that a node applies to this camera's boxes."""
        if config := self.room.cameras[camera_name].detections:  # its stage applies the mask
            return ExternalDetectionFilter(config).select_people(boxes)
        if mask := self._masks[camera_name]:
            if mask.is_empty():
                raise InputError("its mask and exclusions leave nothing to count in")
            boxes = boxes[mask.contains(boxes.xywha[:, :2], boxes.image_size)]
        return boxes[boxes.scores >= (self.room.min_score or 0)]


def _count_sources(room: RoomConfig, sources: dict[str, Source]) -> Iterator[RoomResult]:
    """This is no generator itself, so that a bad model raises at the call."""
    batches, duration = read_source_batches(sources, room)
    stages = pipeline.Pipeline(room, is_live=math.isinf(duration))

    def generate_results() -> Iterator[RoomResult]:
        results = stages.run(standalone.stop_on_setup_faults(batches, stages, len(sources)))
        if (first_result := next(results, None)) is None:
            addresses = (redact_url(camera.source or "") for camera in room.cameras.values())
            raise InputError(f"{', '.join(addresses)}: no frame could be counted")
        yield first_result
        yield from results

    return generate_results()


def _convert_path(name: str, path: StrPath) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"{name} has the type {type(path).__name__}; expected a str or a path")
    return os.path.expanduser(path)  # noqa: PTH111 (pathlib would collapse a URL's slashes)


def _convert_room(room: RoomConfig | StrPath | Mapping[str, Any]) -> RoomConfig:
    if isinstance(room, RoomConfig):
        return room
    if not isinstance(room, Mapping):
        path = _convert_path("room", room)
        if not loader.is_room_file(path):
            raise InputError(f"room is {path}; expected a .yaml file. `count_people` reads videos")
        return load_room_config(path)
    cameras = room.get("cameras", {standalone.DEFAULT_CAMERA_NAME: {}})
    if isinstance(cameras, Mapping):
        cameras = {name: _add_unused_source(camera) for name, camera in cameras.items()}
    return loader.parse_room_config({**room, "cameras": cameras}, Path.cwd())


def _add_unused_source(camera: object) -> object:
    """A room file requires an input for each camera, and `Pipeline` opens none."""
    if isinstance(camera, Mapping) and camera.keys().isdisjoint(("source", "topic", "detections")):
        return {"source": os.devnull, **camera}
    return camera


def _convert_timestamp(timestamp: float, previous: float) -> float:
    if not isinstance(timestamp, Real):
        raise InputError(f"timestamp has the type {type(timestamp).__name__}; expected seconds")
    if not 0 <= timestamp < MAX_TIMESTAMP_SECONDS:
        raise InputError(
            f"timestamp is {timestamp}; expected seconds, from 0 to {MAX_TIMESTAMP_SECONDS:g}"
        )
    if timestamp <= previous:
        raise InputError(
            f"timestamp is {timestamp}; expected more than the previous one, {previous}. "
            "Call reset() before another recording"
        )
    return float(timestamp)


def _convert_image(image: BgrImage | StrPath) -> BgrImage:
    """Return a copy, because the detector keeps images and the caller may reuse the buffer."""
    if isinstance(image, str | os.PathLike):
        path = Path(image).expanduser()
        content = image_codec.read_image_bytes(path)
        with prefix_errors(str(path)):
            return image_codec.decode_image(content)
    if not isinstance(image, np.ndarray):
        raise InputError(f"image has the type {type(image).__name__}; expected a NumPy array")
    if image.ndim != 3 or image.shape[2] != 3:
        raise InputError(f"image has the shape {image.shape}; expected (height, width, 3), as BGR")
    if image.dtype != np.uint8:
        raise InputError(f"image has the dtype {image.dtype}; expected uint8, from 0 to 255")
    image_codec.check_image_size((image.shape[1], image.shape[0]))
    return np.array(image, order="C")


def _convert_boxes(boxes: Boxes) -> Boxes:
    """Return a copy. The stages would drop an invalid box, which lowers the count."""
    if not isinstance(boxes, Boxes):
        raise InputError(
            f"boxes has the type {type(boxes).__name__}; expected Boxes, "
            "from Boxes.from_arrays or Boxes.from_xyxy"
        )
    copy = Boxes.from_arrays(np.array(boxes.xywha), np.array(boxes.scores), boxes.image_size)
    boxes = replace(boxes, xywha=copy.xywha, scores=copy.scores, image_size=copy.image_size)
    with prefix_errors("image_size"):
        image_codec.check_image_size(boxes.image_size)
    if len(boxes) > MAX_BOXES:
        raise InputError(f"boxes has {len(boxes)} rows; expected at most {MAX_BOXES}")
    for index in np.flatnonzero(~((boxes.scores >= 0) & (boxes.scores <= 1))):
        raise InputError(f"scores[{index}] is {boxes.scores[index]}; expected 0 to 1")
    for index in np.flatnonzero(~boxes.get_valid_mask()):
        raise InputError(
            f"xywha[{index}] is {boxes.xywha[index].tolist()}; expected finite values, and a "
            "positive width and height"
        )
    if len(boxes) and boxes.xywha[:, :4].max() <= 1:
        raise InputError("the boxes' coordinates are all at most 1; expected pixels")
    return boxes
