"""The default pipeline on real images. Noise, lighting changes and codecs are simulated on them."""

import json
import subprocess
import sys

import av
import cv2
import numpy as np
import pytest
from support.common import SHARED_DIRECTORY, needs_real_data, run_cli

from fisheye_perception.detection.detector import Detector
from fisheye_perception.tracking.tracker import Tracker

pytestmark = [needs_real_data, pytest.mark.timeout(400)]  # each runs a full data set

DATA_DIRECTORY = SHARED_DIRECTORY / "data"
MAX_COUNT_ERRORS = {"lab_1": 12, "lab_2": 12, "infrared": 26, "crowded_office": 14}


def count_people(model, frames):
    """Return the count of each (timestamp, image)."""
    detector, tracker = Detector(model), Tracker()
    return [len(tracker.update(t, detector.update(t, image, None)[0][1])) for t, image in frames]


def to_gray(image):
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), cv2.COLOR_GRAY2BGR)


def simulate_camera(get_image, timestamps):
    """Yield frames with noise and drifting light, through H.264."""
    encoder, decoder = av.CodecContext.create("libx264", "w"), av.CodecContext.create("h264", "r")
    encoder.height, encoder.width = (shape := get_image(timestamps[0]).shape)[:2]
    encoder.pix_fmt = "yuv420p"
    encoder.thread_count = 1  # the same stream on every machine
    encoder.options = {"crf": "28", "g": "4", "preset": "veryfast", "tune": "zerolatency"}
    noise = np.random.default_rng(0).normal(0, 4, shape).astype(np.int16)
    for index, timestamp in enumerate(timestamps):
        gain, shifted_noise = 0.9 + 0.15 * np.sin(timestamp / 30), np.roll(noise, 37 * index, 0)
        image = cv2.addWeighted(get_image(timestamp), gain, shifted_noise, 1, 0, dtype=cv2.CV_8U)
        [packet] = encoder.encode(av.VideoFrame.from_ndarray(image, "bgr24"))
        yield timestamp, decoder.decode(packet)[0].to_ndarray(format="bgr24")


def test_count_errors_by_the_independent_scorer(tmp_path):
    for name in MAX_COUNT_ERRORS:
        fps = json.loads((DATA_DIRECTORY / f"frames/{name}.json").read_text()).get("fps")
        source = [DATA_DIRECTORY / "frames" / name, "--fps", fps]
        video = [DATA_DIRECTORY / f"videos/{name}.mp4"]
        run_cli("count", *(source if fps else video), "-o", tmp_path / f"{name}.csv")
    scorer = [
        sys.executable,
        SHARED_DIRECTORY / "score.py",
        "count",
        DATA_DIRECTORY / "frames",
        tmp_path,
    ]
    errors = json.loads(subprocess.check_output(scorer))
    assert all(errors[name] <= limit for name, limit in MAX_COUNT_ERRORS.items()), errors


@pytest.mark.parametrize("name", ["lab_1", "workshop"])
def test_empty_room_counts_zero_through_a_switch_to_gray(model, name):
    color = cv2.imread(str(DATA_DIRECTORY / f"empty/{name}.jpg"))
    gray = to_gray(color)
    frames = simulate_camera(lambda t: gray if t > 60 else color, np.arange(0, 120, 1.5))
    assert not any(count_people(model, frames)[20:])


def test_count_returns_to_zero_after_everyone_leaves(model):
    paths = sorted((DATA_DIRECTORY / "frames/lab_1").iterdir())[:20]
    paths += [DATA_DIRECTORY / "empty/lab_1.jpg"] * 60
    frames = simulate_camera(lambda t: cv2.imread(str(paths[round(t / 1.5)])), 1.5 * np.arange(80))
    counts = count_people(model, frames)
    assert np.median(counts[:20]) >= 3
    assert counts[-1] == 0


def test_people_who_walk_in_and_freeze_stay_counted(model):
    paths = sorted((DATA_DIRECTORY / "frames/lab_1").iterdir())[:26]
    timestamps = np.r_[1.35 * np.arange(28), np.arange(40, 600, 16)]

    def read_image(timestamp):
        return cv2.imread(str(paths[min(round(timestamp / 1.35), len(paths) - 1)]))

    assert count_people(model, simulate_camera(read_image, timestamps))[-1] in (3, 4)


def test_count_recovers_after_lamplight():
    if not (video := SHARED_DIRECTORY / "cases/lamp-as-image-circle/office.mp4").is_file():
        pytest.skip(f"{video} is absent")
    assert int(run_cli("count", video).splitlines()[-1].split(",")[1]) >= 15
