"""TF's frame tree, for live topics and for bags. Neither needs tf2, which is compiled code."""

import bisect
import math
from typing import Any, NamedTuple

import numpy as np

from fisheye_perception.errors import InputError
from fisheye_perception.geometry.pose import quaternion_to_matrix
from fisheye_perception.types import Array

CACHE_SECONDS = 30.0  # longer than the longest `repp_delay`
TRANSFORM_TIMEOUT_SECONDS = 5.0
SQUARED_NORM_TOLERANCE = 0.01  # of a quaternion, as in tf2


class _Transform(NamedTuple):
    timestamp: float
    parent: str
    translation: tuple[float, float, float]
    rotation: tuple[float, float, float, float]
    is_static: bool


class TransformTree:
    """Each frame's recent transforms to its parent, with the rules of tf2's BufferCore.

    Where tf2 refuses to extrapolate, a lookup takes the nearest transform within
    `TRANSFORM_TIMEOUT_SECONDS`, so that no image has to wait for a later one.
    """

    def __init__(self) -> None:
        self._histories: dict[str, list[_Transform]] = {}
        self._invalid_frames: set[str] = set()

    def update(self, message: Any, *, is_static: bool) -> None:  # noqa: ANN401
        """Add the transforms of a TFMessage from rclpy or rosbags. Invalid ones are ignored."""
        for item in message.transforms:
            stamp = item.header.stamp
            vector = item.transform.translation
            quaternion = item.transform.rotation
            frame = item.child_frame_id.removeprefix("/")
            transform = _Transform(
                stamp.sec + stamp.nanosec / 1e9,
                item.header.frame_id.removeprefix("/"),
                (vector.x, vector.y, vector.z),
                (quaternion.x, quaternion.y, quaternion.z, quaternion.w),
                is_static,
            )
            if _is_valid(frame, transform):
                _insert_transform(self._histories.setdefault(frame, []), transform)
            else:
                self._invalid_frames.add(frame)

    def lookup_transform(self, target_frame: str, source_frame: str, timestamp: float) -> Array:
        """Return the matrix (4 x 4) that maps points of `source_frame` into `target_frame`.

        Raises InputError if the frames are not connected, or a transform between them has
        timed out.
        """
        source_chain = self._find_chain(source_frame.removeprefix("/"), timestamp)
        target_chain = self._find_chain(target_frame, timestamp)
        common_frames = source_chain.keys() & target_chain.keys()
        if not common_frames:
            *_, root_frame = source_chain
            message = f"its tree ends at `{root_frame}`"
            if root_frame in self._invalid_frames:
                message += ", whose transform needs a parent, finite numbers and a unit quaternion"
            raise InputError(message)
        matrices = []
        for chain in (source_chain, target_chain):
            matrix = np.eye(4)
            for frame, transform in chain.items():
                if transform and frame not in common_frames:
                    matrix = _convert_to_matrix(frame, transform, timestamp) @ matrix
            matrices.append(matrix)
        return np.linalg.solve(matrices[1], matrices[0])

    def _find_chain(self, frame: str, timestamp: float) -> dict[str, _Transform | None]:
        """Return `frame` and its ancestors, each with the transform to its parent."""
        chain: dict[str, _Transform | None] = {}
        while history := self._histories.get(frame):
            if frame in chain:
                raise InputError(f"`{frame}` is its own ancestor")
            chain[frame] = transform = _interpolate_transform(history, timestamp)
            frame = transform.parent
        return chain | {frame: None}


def _is_valid(frame: str, transform: _Transform) -> bool:
    norm_error = abs(sum(value * value for value in transform.rotation) - 1)
    is_finite = all(map(math.isfinite, transform.translation))
    return transform.parent not in ("", frame) and is_finite and norm_error < SQUARED_NORM_TOLERANCE


def _insert_transform(history: list[_Transform], transform: _Transform) -> None:
    timestamp = transform.timestamp
    if history:
        has_clock_reset = timestamp < history[-1].timestamp - TRANSFORM_TIMEOUT_SECONDS
        if transform.is_static or history[-1].is_static or has_clock_reset:
            history.clear()
    # It replaces one of the same stamp, or a stopped clock would grow the history without limit.
    start_index = bisect.bisect_left(history, timestamp, key=_get_timestamp)
    history[start_index : bisect.bisect(history, timestamp, key=_get_timestamp)] = [transform]
    del history[: bisect.bisect_left(history, timestamp - CACHE_SECONDS, key=_get_timestamp)]


def _get_timestamp(transform: _Transform) -> float:
    return transform.timestamp


def _interpolate_transform(history: list[_Transform], timestamp: float) -> _Transform:
    """Return the transform at `timestamp`, with the stamp of the nearest one in `history`."""
    index = bisect.bisect(history, timestamp, key=_get_timestamp)
    older = history[max(index - 1, 0)]
    newer = history[min(index, len(history) - 1)]
    if older is newer or older.parent != newer.parent:
        return older
    ratio = (timestamp - older.timestamp) / (newer.timestamp - older.timestamp)
    weights = np.array([1 - ratio, ratio])
    # Slerp along the shorter arc. `quaternion_to_matrix` normalizes the sum.
    cosine = np.dot(older.rotation, newer.rotation)
    slerp_weights = weights * np.sinc(weights * math.acos(min(abs(cosine), 1)) / math.pi)
    slerp_weights[1] *= math.copysign(1, cosine)
    return (older if ratio < 0.5 else newer)._replace(
        translation=tuple(weights @ [older.translation, newer.translation]),
        rotation=tuple(slerp_weights @ [older.rotation, newer.rotation]),
    )


def _convert_to_matrix(frame: str, transform: _Transform, timestamp: float) -> Array:
    if not transform.is_static and abs(transform.timestamp - timestamp) > TRANSFORM_TIMEOUT_SECONDS:
        raise InputError(
            f"the transform from `{transform.parent}` to `{frame}` is more than "
            f"{TRANSFORM_TIMEOUT_SECONDS:g} s from the image's stamp; its publisher has stopped, "
            "or uses another clock"
        )
    matrix = np.eye(4)
    matrix[:3, :3] = quaternion_to_matrix(transform.rotation)
    matrix[:3, 3] = transform.translation
    return matrix
