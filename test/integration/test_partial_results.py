"""`detect`, `track` and `count` lose nothing to a signal, a full disk or `--annotated`."""

import errno
import os
import signal

import cv2
import pytest
from support.common import DEMO_DIRECTORY, parse_csv, run_cli

from fisheye_perception.cli.signals import DeferredSignals
from fisheye_perception.datasets.box_file import read_box_file
from fisheye_perception.detection.detector import Detector
from fisheye_perception.errors import InputError
from fisheye_perception.io.image_codec import to_image
from fisheye_perception.tracking.tracker import Tracker
from fisheye_perception.visualization import open_annotated_writer

VIDEO_PATH = DEMO_DIRECTORY / "camera_1.mp4"
ARGUMENTS = {
    "detect": [VIDEO_PATH],
    "count": [VIDEO_PATH],
    "track": [DEMO_DIRECTORY / "truth/camera_1.json", "--fps", 4],
}


@pytest.fixture
def received_signals():
    """The signals that would have ended the process."""
    received = []
    previous_handler = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    yield received
    signal.signal(signal.SIGTERM, previous_handler)


def patch_third_call(monkeypatch, owner, name, action):
    original = getattr(owner, name)
    calls = []

    def call_original(*arguments):
        calls.append(None)
        if len(calls) == 3:
            action()
        return original(*arguments)

    monkeypatch.setattr(owner, name, call_original)


@pytest.mark.parametrize("command", ARGUMENTS)
def test_sigterm_saves_every_frame_so_far(command, tmp_path, monkeypatch, received_signals):
    owner = Tracker if command == "track" else Detector
    patch_third_call(monkeypatch, owner, "update", lambda: signal.raise_signal(signal.SIGTERM))
    output = tmp_path / "output"
    run_cli(command, *ARGUMENTS[command], "-o", output)
    frames = parse_csv(output.read_text()) if command == "count" else read_box_file(output)
    assert (len(frames), received_signals) == (3, [signal.SIGTERM])
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize("command", ["detect", "track"])
def test_full_disk_saves_the_frames_that_fit(command, tmp_path, monkeypatch):
    def raise_disk_full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    patch_third_call(monkeypatch, os, "posix_fallocate", raise_disk_full)
    error = run_cli(command, *ARGUMENTS[command], "-o", tmp_path / "boxes.json", fails=True)
    assert "No space left" in error
    assert "has the first 2 frames" in error
    assert len(read_box_file(tmp_path / "boxes.json")) == 2


def test_signal_interrupts_a_blocked_source(received_signals):
    def read_items():
        yield 1
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("the read continued")

    with DeferredSignals() as signals:
        assert (list(signals.take_until_signal(read_items())), received_signals) == ([1], [])
    assert received_signals == [signal.SIGTERM]


def test_annotated_directory_replaces_only_its_own_images(tmp_path, demo_image):
    cv2.imwrite(str(tmp_path / "photo.jpg"), demo_image)
    original = (tmp_path / "photo.jpg").read_bytes()
    with open_annotated_writer(tmp_path, 2) as write_image:
        write_image("1", demo_image)
        write_image("1", demo_image[:64])
        with pytest.raises(InputError, match=r"photo\.jpg: --annotated would overwrite"):
            write_image("photo", demo_image[:64])
    assert (tmp_path / "photo.jpg").read_bytes() == original
    assert len(to_image((tmp_path / "1.jpg").read_bytes())) == 64
