"""Detects a frozen camera, whose last image would otherwise be counted as a static room."""

import math
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from fisheye_perception.errors import InputError
from fisheye_perception.faults import FaultCode
from fisheye_perception.io.frame import CameraFaultError, Frame
from fisheye_perception.io.image_codec import decode_downscaled
from fisheye_perception.timing import DEFAULT_RATE, Sampler
from fisheye_perception.types import BgrImage, ImageContent

SAMPLE_SIDE = 128
MIN_REPEAT_COUNT = 3
MAX_ENCODER_CYCLE_LENGTH = 12  # key frames
MAX_KEY_FRAME_INTERVAL_SECONDS = 65.0
MIN_MOTION_LEVELS = 32  # of 255; more than an encoder changes when it refines a key frame
MIN_CONTRAST_LEVELS = 16
# A frozen camera's clock may keep running in a corner.
_DISC_MASK = cv2.circle(
    np.zeros((SAMPLE_SIDE, SAMPLE_SIDE, 3), np.uint8),
    (SAMPLE_SIDE // 2, SAMPLE_SIDE // 2),
    round(0.47 * SAMPLE_SIDE),
    (1, 1, 1),
    cv2.FILLED,
)


class FreezeDetector:
    """Tests images for exact repeats, which sensor noise rules out in a live camera.

    Parameters
    ----------
    timeout
        Seconds of repeats after which the camera is frozen; 0 allows endless repeats.
    is_encoded
        Whether the images are a video's key frames. These can be far apart, so one repeat
        suffices, and rate control can cycle through several versions of one image.
        Other images may still come from a codec, which repeats a static room between key frames.
        Once repeats have ended without motion, they may last for the longest key frame interval.
    """

    def __init__(self, timeout: float, is_encoded: bool = False) -> None:
        self._timeout = timeout
        self._is_encoded = is_encoded
        self._min_repeat_count = 1 if is_encoded else MIN_REPEAT_COUNT
        self._digests: deque[int] = deque(maxlen=MAX_ENCODER_CYCLE_LENGTH if is_encoded else 1)
        self.reset()

    def reset(self) -> None:
        """Discard all earlier images."""
        self._digests.clear()
        self._last_change_time = -math.inf
        self._repeat_count = 0
        self._samples: BgrImage | None = None
        self._has_key_frames = False

    def update(self, timestamp: float, image: BgrImage) -> None:
        """Record `image`, and raise CameraFaultError if the camera is frozen."""
        samples = cv2.resize(image, (SAMPLE_SIDE, SAMPLE_SIDE), interpolation=cv2.INTER_NEAREST)
        samples = samples * _DISC_MASK
        digest = zlib.crc32(samples)
        is_repeat = digest in self._digests and _has_contrast(samples)
        if not (self._is_encoded or digest in self._digests) and self._is_refresh(samples):
            self._has_key_frames = True
        self._samples = samples
        self._repeat_count = self._repeat_count + 1 if is_repeat else 0
        self._digests.append(digest)
        if not self._repeat_count or timestamp < self._last_change_time:
            self._last_change_time = timestamp
        timeout = max(self._timeout, MAX_KEY_FRAME_INTERVAL_SECONDS if self._has_key_frames else 0)
        is_expired = self._timeout > 0 and timestamp - self._last_change_time >= timeout
        if is_expired and self._repeat_count >= self._min_repeat_count:
            raise CameraFaultError(
                FaultCode.IMAGE_FROZEN,
                f"the image has repeated exactly for `frozen_after`, {self._timeout:g} s, so the "
                "camera has frozen",
            )

    def _is_refresh(self, samples: BgrImage) -> bool:
        """Return whether `samples` end a run of repeats with a change that is only noise."""
        if self._samples is None or self._repeat_count < MIN_REPEAT_COUNT:
            return False
        difference = cv2.blur(cv2.absdiff(samples, self._samples), (3, 3))
        return bool(difference.max() < MIN_MOTION_LEVELS)


def _has_contrast(samples: BgrImage) -> bool:
    """A live camera can repeat a dark or uniform image, whose noise is clipped."""
    low, high = np.percentile(samples[_DISC_MASK[..., 0] > 0].max(1), [10, 90])
    return bool(high - low >= MIN_CONTRAST_LEVELS)


def reject_frozen_frames(frames: Iterable[Frame], detector: FreezeDetector) -> Iterator[Frame]:
    """Yield a video's frames, whose `load` raises CameraFaultError while the camera is frozen.

    Only key frames are tested: between them, a codec may repeat a live but static image exactly.
    """
    sampler = Sampler(DEFAULT_RATE)  # bounds the cost if every frame is a key frame
    freeze: tuple[str, BgrImage] | None = None
    for frame in frames:
        if frame.is_key_frame and sampler.try_accept(frame.timestamp):
            freeze = None
            with suppress(InputError):  # the consumer reports an unreadable frame
                content = frame.load()
                image, _ = decode_downscaled(content, 4 * SAMPLE_SIDE)
                try:
                    detector.update(frame.timestamp, image)
                except CameraFaultError as error:
                    freeze = str(error), make_thumbnail(content)
        yield replace(frame, load=partial(_load_if_changed, frame, *freeze)) if freeze else frame


def _load_if_changed(frame: Frame, message: str, frozen_thumbnail: BgrImage) -> ImageContent:
    """Motion ends a freeze without waiting for the next key frame."""
    content = frame.load()
    if cv2.absdiff(make_thumbnail(content), frozen_thumbnail).max() < MIN_MOTION_LEVELS:
        raise CameraFaultError(FaultCode.IMAGE_FROZEN, message)
    return content


def make_thumbnail(content: ImageContent) -> BgrImage:
    """Return a small image in which noise is averaged, and whose corners are black."""
    image, _ = decode_downscaled(content, 4 * SAMPLE_SIDE)
    return cv2.resize(image, (SAMPLE_SIDE, SAMPLE_SIDE), interpolation=cv2.INTER_AREA) * _DISC_MASK
