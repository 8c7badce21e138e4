from functools import partial

import cv2
import numpy as np
import pytest
from support.cameras import TEXTURE, encode_frames

from fisheye_perception.config.camera import CameraConfig
from fisheye_perception.faults import FaultCode
from fisheye_perception.io.frame import CameraFaultError, Frame
from fisheye_perception.io.freeze import FreezeDetector, reject_frozen_frames
from fisheye_perception.io.sources import open_source


def add_noise(rng, image):
    return cv2.add(image, rng.integers(0, 6, image.shape, np.uint8))


def find_frozen_times(frames):
    frozen_times = []
    for frame in frames:
        try:
            frame.load()
        except CameraFaultError as error:
            frozen_times += [frame.timestamp] if error.code == FaultCode.IMAGE_FROZEN else []
    return frozen_times


def judge_images(images, key_interval):
    """Return the frozen times of a stream of one image per second."""
    frames = [
        Frame(index, "", image.copy, is_key_frame=index % key_interval == 0)
        for index, image in enumerate(images)
    ]
    return find_frozen_times(reject_frozen_frames(frames, FreezeDetector(12, is_encoded=True)))


def test_repeats_between_key_frames_are_live(rng):
    images = [image for _ in range(5) for image in [add_noise(rng, TEXTURE)] * 20]
    assert judge_images(images, key_interval=20) == []


@pytest.mark.parametrize(("key_interval", "expected_time"), [(1, 12), (5, 15), (20, 20)])
def test_repeat_across_key_frames_is_frozen(key_interval, expected_time):
    assert judge_images([TEXTURE] * 30, key_interval) == list(range(expected_time, 30))


def test_cycle_of_key_frames_is_frozen(rng):
    assert judge_images([add_noise(rng, TEXTURE) for _ in range(3)] * 5, 1) == [14]


def judge_decoded_images(images):
    """Return the frozen times of a topic of one image per second."""
    detector = FreezeDetector(12)
    return find_frozen_times(
        Frame(index, "", partial(detector.update, index, image))
        for index, image in enumerate(images)
    )


def test_topic_behind_smart_codec_is_live_from_its_first_key_frame(rng):
    images = [image for _ in range(5) for image in [add_noise(rng, TEXTURE)] * 20]
    assert judge_decoded_images(images[10:]) == []


def test_topic_behind_smart_codec_is_frozen_after_longest_key_frame_interval(rng):
    assert judge_decoded_images([add_noise(rng, TEXTURE)] * 10 + [TEXTURE] * 67) == [75, 76]


def test_repeats_that_end_with_motion_keep_the_timeout():
    moved = cv2.circle(TEXTURE.copy(), (64, 48), 5, (0, 0, 0), -1)
    assert judge_decoded_images([TEXTURE] * 10 + [moved] * 14) == [22, 23]


def test_motion_ends_freeze_before_next_key_frame():
    moved = cv2.circle(TEXTURE.copy(), (64, 48), 5, (0, 0, 0), -1)
    assert judge_images([TEXTURE] * 22 + [moved] * 5, 20) == [20, 21]


@pytest.mark.parametrize("image", [TEXTURE // 32, np.full_like(TEXTURE, 90)])
def test_dark_or_uniform_image_may_repeat(image):
    assert judge_images([image] * 30, 1) == []


@pytest.mark.parametrize("is_live", [False, True])
def test_encoded_video_is_frozen_only_without_sensor_noise(tmp_path, rng, is_live):
    sensor_images = [add_noise(rng, TEXTURE) if is_live else TEXTURE for _ in range(12)]
    images = [image for image in sensor_images for _ in range(25)]
    (path := tmp_path / "clip.h264").write_bytes(b"".join(encode_frames(images, key_interval=25)))
    source = open_source(str(path), 2, CameraConfig(source=str(path), frozen_after=0.5))
    assert bool(find_frozen_times(source.read_frames())) != is_live
