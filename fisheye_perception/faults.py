"""Run-time faults. Code selects them by `Fault.code`, never by their text."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any


class FaultCode(StrEnum):
    """The type of a fault. Its value is published in the diagnostics."""

    SOURCE_ERROR = auto()  # a file, stream or device cannot be read
    INPUT_TIMEOUT = auto()  # no frames or messages arrive
    INPUT_INVALID = auto()  # a frame or message was dropped
    TIMESTAMP_STALLED = auto()
    IMAGE_BLANK = auto()
    IMAGE_DARK = auto()  # too dark to see, and unchanged since the lights went off
    IMAGE_FROZEN = auto()
    IMAGE_LAYOUT = auto()  # a dewarped or tiled view in place of the image circle
    IMAGE_EXCLUDED = auto()  # the mask and the exclusions leave nothing to count in
    VIEW_OBSCURED = auto()  # a large part of the image is too dark, or covered
    CAMERA_DISAGREES = auto()  # it keeps missing people whom other cameras see
    CAMERA_MISSING = auto()
    HOST_UNREACHABLE = auto()
    LENS_MISMATCH = auto()  # the image has another aspect ratio than the calibration
    CAMERA_INFO_MISSING = auto()
    CAMERA_INFO_INVALID = auto()  # uncalibrated, or not of a fisheye model
    TRANSFORM_MISSING = auto()
    TRANSFORM_INVALID = auto()  # the camera would be too low, too high, or not look down
    CLOCK_OFFSET = auto()
    POSE_DRIFT = auto()
    OVER_CAPACITY = auto()
    PAUSED = auto()
    CONFIG_INVALID = auto()  # an edit of the room file was not applied
    CORRECTIONS_INVALID = auto()  # a camera's corrections file cannot be read
    HISTORY_ERROR = auto()
    OUTPUT_ERROR = auto()  # MQTT, BACnet or the dashboard cannot connect or listen
    OUTPUT_CONFLICT = auto()  # an MQTT client id or a BACnet instance is used twice
    OUTPUT_DENIED = auto()  # the broker's access list drops our messages
    OUTPUT_STOPPED = auto()  # an output's thread has ended
    PIPELINE_STOPPED = auto()  # under `fisheye serve`, a room's thread has stalled or failed
    ROOM_MISSING = auto()  # from a building's total
    ROOM_DEGRADED = auto()


# A frame with one of these faults still has detections. Any other fault of a frame drops it.
DEGRADING_CODES = frozenset(
    {FaultCode.VIEW_OBSCURED, FaultCode.POSE_DRIFT, FaultCode.CORRECTIONS_INVALID}
)


@dataclass(frozen=True)
class Fault:
    """One current problem, with its likely cause.

    Attributes
    ----------
    message
        Text that anybody who sees the count may read: no address, path or line of a room file.
    camera
        The affected camera's name, if the fault is of one camera.
    detail
        Further text for the log and the diagnostics only, with passwords already redacted.
    """

    code: FaultCode
    message: str
    camera: str | None = None
    detail: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.camera, self.message, self.detail]))


@dataclass(frozen=True)
class FaultReport:
    """The faults of one frame, which travel from the detector to the fusion beside the boxes."""

    timestamp: float
    faults: tuple[Fault, ...]
    header: Any = None  # the frame's ROS header


def remove_duplicate_faults(faults: Iterable[Fault]) -> list[Fault]:
    """Return the first fault of each code and camera."""
    unique_faults: dict[tuple[FaultCode, str | None], Fault] = {}
    for fault in faults:
        unique_faults.setdefault((fault.code, fault.camera), fault)
    return list(unique_faults.values())
