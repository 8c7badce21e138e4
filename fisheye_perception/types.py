"""The values that pass between the stages of the pipeline.

Timestamps are seconds: from the start of a file, or since 1970 for a live source. Floor positions
are meters in the room's frame. Pixel coordinates have x to the right and y down.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fisheye_perception.errors import InputError

Array = NDArray[Any]
ComplexPoints = NDArray[Any]  # 2D points as x + iy, so that a rotation is a multiplication
BgrImage = NDArray[Any]  # (height, width, 3), uint8
ImageSize = tuple[int, int]  # width, height

NO_ID = -1
APPEARANCE_BINS = 16
FEATURE_LENGTHS = {"ch": 256, "dl": 2048}  # the published matching's hue histogram and embedding
MAX_BOXES = 2000  # in one frame


class LazyImage(ABC):
    """A decoded video frame, which is converted only to the size and format that are requested."""

    size: ImageSize

    @abstractmethod
    def to_bgr(self, downscale_factor: int = 1) -> BgrImage:
        """Return the pixels, which callers share and must not modify."""

    @abstractmethod
    def to_jpeg(self) -> bytes:
        """Return the full-size image as a JPEG."""


ImageContent = BgrImage | LazyImage | bytes  # the bytes are those of an image file


@dataclass(frozen=True)
class Boxes:
    """The N rotated boxes of one frame.

    Attributes
    ----------
    xywha
        (N, 5): center x, center y, width and height in pixels, and degrees clockwise on screen.
    scores
        (N,), from 0 to 1.
    ids
        (N,) track ids, or `NO_ID`.
    appearance
        (N, `APPEARANCE_BINS`) hue histograms. A row is zero where it is unknown.
    image_size
        (0, 0) if it is unknown.
    features
        The requested entries of `FEATURE_LENGTHS`, each (N, length), with zero for unknown.
    """

    xywha: Array
    scores: Array
    ids: Array
    appearance: Array
    image_size: ImageSize
    features: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def from_arrays(cls, xywha: ArrayLike, scores: ArrayLike, image_size: ImageSize) -> "Boxes":
        """Return boxes that have neither ids nor appearance. `image_size` is (width, height).

        Raises InputError unless the shapes are (N, 5) and (N,).
        """
        rows = _convert_array("xywha", xywha, (None, 5))
        box_count = len(rows)
        width, height = _convert_array("image_size", image_size, (2,), int).tolist()
        return cls(
            rows,
            _convert_array("scores", scores, (box_count,)),
            np.full(box_count, NO_ID),
            np.zeros((box_count, APPEARANCE_BINS), np.float32),
            (width, height),
        )

    @classmethod
    def from_xyxy(cls, xyxy: ArrayLike, scores: ArrayLike, image_size: ImageSize) -> "Boxes":
        """Return axis-aligned boxes from (N, 4) left, top, right and bottom edges in pixels."""
        low, high = np.hsplit(_convert_array("xyxy", xyxy, (None, 4)), 2)
        xywha = np.column_stack([(low + high) / 2, high - low, np.zeros(len(low))])
        return cls.from_arrays(xywha, scores, image_size)

    @classmethod
    def concatenate(cls, *parts: "Boxes") -> "Boxes":
        """Return the boxes of all `parts`, with the first part's image size."""
        columns = zip(*((p.xywha, p.scores, p.ids, p.appearance) for p in parts), strict=True)
        xywha, scores, ids, appearance = map(np.concatenate, columns)
        features = {
            name: np.concatenate([part.get_feature(name) for part in parts])
            for name in FEATURE_LENGTHS
            if any(name in part.features for part in parts)
        }
        return cls(xywha, scores, ids, appearance, parts[0].image_size, features)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, indices: Array | slice) -> "Boxes":
        return replace(
            self,
            xywha=self.xywha[indices],
            scores=self.scores[indices],
            ids=self.ids[indices],
            appearance=self.appearance[indices],
            features={name: values[indices] for name, values in self.features.items()},
        )

    def get_feature(self, name: str) -> Array:
        """Return `features[name]`, or zeros if the boxes lack that feature."""
        if name in self.features:
            return self.features[name]
        return np.zeros((len(self), FEATURE_LENGTHS[name]), np.float32)

    def get_valid_mask(self) -> Array:
        """Return which boxes are finite and have an area, as (N,) booleans."""
        is_finite = (np.abs(self.xywha) < 1e9).all(1)
        is_finite &= np.isfinite(self.scores + self.appearance.sum(1))
        for values in self.features.values():
            is_finite &= np.isfinite(values).all(1)
        return is_finite & (np.minimum(self.xywha[:, 2], self.xywha[:, 3]) >= 1e-3)

    def quantize_angles(self) -> "Boxes":
        """Return the boxes with the rounding that a ROS message's radians give their angles."""
        xywha = self.xywha.copy()
        xywha[:, 4] = np.degrees(np.radians(xywha[:, 4]))
        return replace(self, xywha=xywha)


def _convert_array(
    name: str, values: ArrayLike, shape: tuple[int | None, ...], dtype: type = float
) -> Array:
    """Return a C-contiguous array of `shape`, in which None is any number of rows."""
    try:
        array: Array = np.asarray(values, dtype, order="C")
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{name} is not a rectangular array of numbers") from None
    if shape[0] is None and array.shape == (0,):
        array = array.reshape(0, shape[1] or 0)
    if not array.ndim or array.shape[1:] != shape[1:] or shape[0] not in (None, len(array)):
        expected = str(shape).replace("None", "N")
        raise InputError(f"{name} has the shape {array.shape}; expected {expected}")
    return array


def stack_features(box_features: Sequence[Mapping[str, Any]]) -> dict[str, Array]:
    """Return `Boxes.features` from one mapping per box, ignoring keys that name no feature."""
    return {
        name: np.array([box.get(name, np.zeros(length)) for box in box_features], np.float32)
        for name, length in FEATURE_LENGTHS.items()
        if any(name in box for box in box_features)
    }


@dataclass(frozen=True)
class CameraObservation:
    """One camera's detections or tracks in one frame."""

    timestamp: float
    boxes: Boxes
    image: ImageContent | None = None  # only for drawing
    header: Any = None  # the frame's ROS header, whose stamp is more precise than a float


@dataclass(frozen=True)
class SynchronizedFrameSet:
    """The observation of each live camera, from this period or else from shortly before it."""

    timestamp: float
    observations: dict[str, CameraObservation]


@dataclass(frozen=True)
class Person:
    """One person on the floor of the room."""

    id: int
    position: Array  # (2,) meters
    covariance: Array  # (2, 2) square meters
    velocity: Array  # (2,) meters per second
    track_ids: dict[str, int]  # by the name of each camera that sees the person


@dataclass(frozen=True)
class FusionResult:
    """The counted people, and each camera's boxes with person ids in place of track ids.

    A box that is not counted has an id too. A person whose missed detection is bridged has no box.
    """

    people: list[Person] = field(default_factory=list)
    boxes: dict[str, Boxes] = field(default_factory=dict)

    def get_counted_boxes(self) -> dict[str, Boxes]:
        """Return each camera's boxes of the counted people."""
        ids = [person.id for person in self.people]
        return {name: boxes[np.isin(boxes.ids, ids)] for name, boxes in self.boxes.items()}


class Status(IntEnum):
    """How far a count can be trusted. The values are those of Occupancy.msg."""

    OK = 0
    DEGRADED = 1  # a fault may have changed the count
    UNKNOWN = 2  # there is no count


@dataclass(frozen=True)
class ZoneState:
    """One zone's count, which is None while no live camera covers it. Dwell times are seconds."""

    name: str
    count: int | None = None
    capacity: int | None = None
    over_capacity: bool = False
    mean_dwell: float = 0.0  # of the people who are in the zone
    max_dwell: float = 0.0
    completed_dwells: tuple[float, ...] = ()  # of those who have just left; only for the history


@dataclass(frozen=True)
class LineTotals:
    """One line's crossings since the last reset."""

    name: str
    total_in: int = 0
    total_out: int = 0


@dataclass(frozen=True)
class DeskState:
    """Whether one desk is occupied, or None if that is unknown."""

    name: str
    occupied: bool | None = None


def count_free_desks(desks: Iterable[DeskState]) -> int | None:
    """Return how many desks are known to be free. 0 needs every desk occupied; else it is None."""
    states = [desk.occupied for desk in desks]
    return states.count(False) or (0 if states and all(states) else None)


@dataclass(frozen=True)
class Occupancy:
    """A room's counts at one time. `count` is None exactly when `status` is UNKNOWN."""

    timestamp: float
    status: Status = Status.UNKNOWN
    count: int | None = None
    live_cameras: tuple[str, ...] = ()
    zones: tuple[ZoneState, ...] = ()
    lines: tuple[LineTotals, ...] = ()
    capacity: int | None = None
    over_capacity: bool = False
    paused: bool = False
    desks: tuple[DeskState, ...] = ()

    @property
    def free_desk_count(self) -> int | None:
        """The result of `count_free_desks`."""
        return count_free_desks(self.desks)

    def as_unknown(self, timestamp: float) -> "Occupancy":
        """Return the same room without counts or alerts. Line totals remain valid."""
        zones = tuple(ZoneState(zone.name, capacity=zone.capacity) for zone in self.zones)
        desks = tuple(DeskState(desk.name) for desk in self.desks)
        return Occupancy(
            timestamp, zones=zones, lines=self.lines, capacity=self.capacity, desks=desks
        )


@dataclass(frozen=True)
class RoomResult:
    """The output of the pipeline for one period.

    `images` are those of `fusion.boxes`. `observations` are the tracks that were fused, with each
    frame's timestamp and header.
    """

    occupancy: Occupancy
    fusion: FusionResult = field(default_factory=FusionResult)
    images: dict[str, ImageContent] = field(default_factory=dict, repr=False)
    observations: dict[str, CameraObservation] = field(default_factory=dict, repr=False)
