"""Streams from real servers on loopback. test_frame_reader.py covers the timing of retries."""

import csv
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import islice

import cv2
import numpy as np
import pytest
from support.common import ROOT_DIRECTORY, get_true_count, parse_csv, run_cli, wait_until
from support.servers import (
    PASSWORD,
    find_free_port,
    make_rtsp_url,
    needs_mediamtx,
    serve_mjpeg_camera,
    serve_rtsp_camera,
)

from fisheye_perception.errors import InputError
from fisheye_perception.io import stream
from fisheye_perception.io.frame_reader import FrameReader, PlaybackSchedule
from fisheye_perception.io.image_codec import encode_jpeg
from fisheye_perception.io.sources import open_source

TEXTURE = cv2.resize(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8), (256, 256))


def render_clock(timestamp):
    """Return a moving texture with a corner whose gray level is the time modulo 25 seconds."""
    image = np.roll(TEXTURE, round(timestamp * 10) % 2, 0)
    image[:32, :32] = round(timestamp % 25 * 10)
    return image


def compute_timestamp_error(frame):
    """Return the frame's timestamp minus the time that its image shows."""
    return (frame.timestamp - frame.decode_image()[4:28, 4:28].mean() / 10 + 12) % 25 - 12


@contextmanager
def start_reader(port):
    reader = FrameReader(
        open_source(make_rtsp_url(port), 5), 5, PlaybackSchedule(0, 0), lambda: None
    )
    try:
        yield reader
    finally:
        reader.stop()


def receive_frames(reader, count):
    return [wait_until(reader.pop_frame, 40, "a frame") for _ in range(count)]


@needs_mediamtx
def test_rtsp_timestamps_are_capture_times(tmp_path):
    with serve_rtsp_camera(tmp_path, port := find_free_port(), render_clock):
        frames = islice(open_source(make_rtsp_url(port), 2).read_frames(), 15, 300)
        # Load can only delay a frame, so the minimum error is what the capture clock achieves.
        assert any(abs(compute_timestamp_error(frame)) < 0.4 for frame in frames)


@needs_mediamtx
def test_wrong_password_error_omits_password(tmp_path):
    with serve_rtsp_camera(tmp_path, port := find_free_port(), render_clock):
        url = make_rtsp_url(port, "wrong-password")
        message = run_cli("detect", url, "-o", tmp_path / "boxes.json", fails=True)
    assert "401" in message
    assert "wrong-password" not in message


@needs_mediamtx
def test_stalled_stream_times_out_and_resumes_without_old_frames(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "STREAM_TIMEOUT_SECONDS", 2)
    with (
        serve_rtsp_camera(tmp_path, port := find_free_port(), render_clock) as server,
        start_reader(port) as reader,
    ):
        [before] = receive_frames(reader, 1)
        server.send_signal(signal.SIGSTOP)
        wait_until(lambda: "no data for 2 s" in reader.error_message, 40, "the timeout")
        reader.pop_frame()
        server.send_signal(signal.SIGCONT)
        [after] = receive_frames(reader, 1)
    assert after.timestamp - compute_timestamp_error(after) > before.timestamp + 1


@needs_mediamtx
def test_corrupt_stream_times_out_and_recovers_with_intact_frames(tmp_path, monkeypatch):
    def corrupt_packet(data):
        return data[:-300] + bytes(300) if is_corrupting and len(data) > 400 else data

    monkeypatch.setattr(stream, "KEY_FRAME_TIMEOUT_SECONDS", 1)
    is_corrupting = False
    with (
        serve_rtsp_camera(tmp_path, port := find_free_port(), render_clock, corrupt_packet),
        start_reader(port) as reader,
    ):
        frames = receive_frames(reader, 1)
        is_corrupting = True
        wait_until(lambda: "the stream is corrupt" in reader.error_message, 40, "the timeout")
        is_corrupting = False
        frames += receive_frames(reader, 3)
    for frame in frames:
        errors = (cv2.absdiff(frame.decode_image(), render_clock(t))[48:] for t in (0, 0.1))
        assert min(np.mean(error > 80) for error in errors) < 0.002


def test_mjpeg_frame_has_original_bytes_and_receive_time(demo_image):
    start_time = time.time()
    with serve_mjpeg_camera(jpeg := encode_jpeg(demo_image)) as url:
        frame = next(open_source(url, 2).read_frames())
    assert frame.encode_jpeg() == (jpeg, (1024, 1024))
    assert start_time < frame.timestamp < time.time()


def test_count_reads_mjpeg_stream(demo_image):
    with serve_mjpeg_camera(encode_jpeg(demo_image)) as url:
        command = [sys.executable, ROOT_DIRECTORY / "scripts/fisheye", "count", url]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                row = next(row for row in csv.DictReader(process.stdout) if row["status"] == "OK")
            finally:
                process.kill()
    assert int(row["count"]) == pytest.approx(get_true_count(0), abs=1)


def test_unresponsive_server_error_omits_password(monkeypatch):
    monkeypatch.setattr(stream, "STREAM_TIMEOUT_SECONDS", 0.3)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        pytest.raises(InputError, match=r"no data for 0\.3 s") as error,
    ):
        next(open_source(make_rtsp_url(server.getsockname()[1]), 2).read_frames())
    assert PASSWORD not in str(error.value)


def test_count_is_unknown_while_camera_is_down():
    rows = parse_csv(run_cli("count", make_rtsp_url(find_free_port()), "--seconds", 0.1))
    assert {(row["count"], row["status"]) for row in rows} == {("", "UNKNOWN")}
