"""Conversion and CDR serialization of image, box and fault messages, without ROS."""

import math
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from fisheye_perception.config.base import find_data_file
from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault, FaultCode, FaultReport
from fisheye_perception.timing import to_microseconds
from fisheye_perception.types import (
    APPEARANCE_BINS,
    FEATURE_LENGTHS,
    MAX_BOXES,
    Boxes,
    stack_features,
)

if TYPE_CHECKING:
    from rosbags.typesys.store import Typestore

COMPRESSED_IMAGE_TYPE = "sensor_msgs/msg/CompressedImage"
RAW_IMAGE_TYPE = "sensor_msgs/msg/Image"
IMAGE_TYPES = (COMPRESSED_IMAGE_TYPE, RAW_IMAGE_TYPE)
BOX_TYPE = "fisheye_perception/msg/RotatedBox"
BOX_ARRAY_TYPE = "fisheye_perception/msg/RotatedBoxArray"
FAULTS_TYPE = "fisheye_perception/msg/CameraFaults"
_CDR_HEADER_BYTES = 4
# The length of a box's `appearance` determines which features follow its color histogram.
_FEATURES_BY_LENGTH = {
    APPEARANCE_BINS + sum(FEATURE_LENGTHS[name] for name in names): names
    for names in ((), ("ch",), ("dl",), ("ch", "dl"))
}


@dataclass(frozen=True)
class SerializedMessage:
    """A camera's message as CDR. `timestamp` is that of its header, in seconds."""

    camera_name: str
    topic: str
    message_type: str
    timestamp: float
    data: bytes
    receive_time_ns: int = field(default_factory=time.time_ns)


def boxes_to_message_fields(
    boxes: Boxes, box_type: Callable[..., object], make_float_array: Callable[[list[float]], object]
) -> dict[str, Any]:
    """Return the fields of a RotatedBoxArray except its header, for rclpy or rosbags."""
    width, height = boxes.image_size
    features = (boxes.features[name] for name in FEATURE_LENGTHS if name in boxes.features)
    columns = (boxes.xywha, boxes.scores, boxes.ids, np.hstack([boxes.appearance, *features]))
    # A NumPy scalar in a field aborts rclpy.
    rows = zip(*(column.tolist() for column in columns), strict=True)
    box_messages = [
        box_type(
            center_x=x,
            center_y=y,
            width=w,
            height=h,
            angle=math.radians(degrees),
            score=score,
            track_id=track_id,
            appearance=make_float_array(appearance),
        )
        for (x, y, w, h, degrees), score, track_id, appearance in rows
    ]
    return {"image_width": width, "image_height": height, "boxes": box_messages}


def boxes_from_message(message: Any, *, allow_invalid: bool = False) -> Boxes:  # noqa: ANN401
    """Convert a RotatedBoxArray. An invalid box raises InputError, as dropping it undercounts.

    A tracker can bridge missing boxes, so `allow_invalid` raises only if all are invalid.
    """
    rows = message.boxes
    if len(rows) > MAX_BOXES:
        raise InputError(f"the message has {len(rows)} boxes, more than the limit of {MAX_BOXES}")
    appearance = np.zeros((len(rows), APPEARANCE_BINS), np.float32)
    for histogram, box in zip(appearance, rows, strict=True):
        if len(box.appearance) in _FEATURES_BY_LENGTH:
            histogram[:] = box.appearance[:APPEARANCE_BINS]
    xywha = [(b.center_x, b.center_y, b.width, b.height, math.degrees(b.angle)) for b in rows]
    boxes = Boxes(
        np.reshape(xywha, (-1, 5)),
        np.array([box.score for box in rows], float),
        np.array([box.track_id for box in rows], int),
        appearance,
        (message.image_width, message.image_height),
        stack_features([_unpack_features(box.appearance) for box in rows]),
    )
    is_valid = boxes.get_valid_mask()
    if not (is_valid.all() or (allow_invalid and is_valid.any())):
        raise InputError("a box is empty or not finite")
    return boxes


def _unpack_features(appearance: Sequence[float]) -> dict[str, Sequence[float]]:
    features = {}
    start = APPEARANCE_BINS
    for name in _FEATURES_BY_LENGTH.get(len(appearance), ()):
        features[name] = appearance[start : (start := start + FEATURE_LENGTHS[name])]
    return features


def fault_report_to_message_fields(report: FaultReport) -> dict[str, list[str]]:
    """Return the fields of a CameraFaults except its header. `Fault.detail` is left out."""
    return {
        "codes": [fault.code.value for fault in report.faults],
        "messages": [fault.message for fault in report.faults],
    }


def fault_report_from_message(message: Any, camera_name: str) -> FaultReport:  # noqa: ANN401
    """Convert a CameraFaults, without the faults whose code this release does not know."""
    entries = zip_longest(message.codes, message.messages[: len(message.codes)])
    faults = tuple(
        Fault(FaultCode(code), text or code, camera_name)
        for code, text in entries
        if code in FaultCode
    )
    return FaultReport(message.header.stamp.sec + message.header.stamp.nanosec / 1e9, faults)


@cache
def load_typestore() -> "Typestore":
    """Return the standard ROS types and our own, whose definitions older bags lack."""
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore  # slow to import

    store = get_typestore(Stores.LATEST)
    for message_type in (BOX_TYPE, BOX_ARRAY_TYPE, FAULTS_TYPE):
        relative_path = f"{message_type.partition('/')[2]}.msg"
        if not (path := find_data_file(relative_path)):
            raise InputError(f"{relative_path} is not installed; reinstall fisheye_perception")
        store.register(get_types_from_msg(path.read_text("utf-8"), message_type))
    return store


def fill_zero_stamp(data: bytes, receive_time_ns: int) -> tuple[bytes, float]:
    """Replace a zero header stamp by the receive time. Return the CDR and its stamp in seconds."""
    layout = struct.Struct("<iI" if data[1:2] == b"\x01" else ">iI")
    stamp_end = _CDR_HEADER_BYTES + layout.size
    if len(data) < stamp_end:
        return data, receive_time_ns / 1e9
    sec, nanosec = layout.unpack_from(data, _CDR_HEADER_BYTES)
    if not (sec or nanosec):
        sec, nanosec = divmod(max(receive_time_ns, 1), 10**9)  # a node would replace zero again
        data = data[:_CDR_HEADER_BYTES] + layout.pack(sec, nanosec) + data[stamp_end:]
    return data, sec + nanosec / 1e9


def serialize_jpeg(timestamp: float, frame_id: str, jpeg: bytes) -> bytes:
    """Serialize a CompressedImage."""
    data = np.frombuffer(jpeg, np.uint8)
    return _serialize_message(COMPRESSED_IMAGE_TYPE, timestamp, frame_id, format="jpeg", data=data)


def serialize_boxes(timestamp: float, frame_id: str, boxes: Boxes) -> bytes:
    """Serialize a RotatedBoxArray."""
    box_type = load_typestore().types[BOX_TYPE]
    fields = boxes_to_message_fields(boxes, box_type, partial(np.array, dtype=np.float32))
    return _serialize_message(BOX_ARRAY_TYPE, timestamp, frame_id, **fields)


def serialize_fault_report(frame_id: str, report: FaultReport) -> bytes:
    """Serialize a CameraFaults."""
    fields = fault_report_to_message_fields(report)
    return _serialize_message(FAULTS_TYPE, report.timestamp, frame_id, **fields)


def _serialize_message(type_name: str, timestamp: float, frame_id: str, **fields: object) -> bytes:
    types: dict[str, Any] = load_typestore().types
    stamp = types["builtin_interfaces/msg/Time"](*divmod(to_microseconds(timestamp) * 1000, 10**9))
    message = types[type_name](header=types["std_msgs/msg/Header"](stamp, frame_id), **fields)
    return bytes(load_typestore().serialize_cdr(message, type_name))
