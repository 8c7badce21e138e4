"""A scripted camera sends nothing more until a frame is read, so a late frame is a timeout."""

import ctypes
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from fractions import Fraction
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
from support.cameras import (
    RtspCamera,
    encode_frames,
    read_index,
    render_index,
    serve_snapshots,
)
from support.mqtt import create_certificates

from fisheye_perception.config.camera import CameraConfig
from fisheye_perception.errors import InputError
from fisheye_perception.io import rtp, stream, v4l2
from fisheye_perception.io.capture_clock import BacklogEstimator, CaptureClock
from fisheye_perception.io.image_codec import encode_jpeg
from fisheye_perception.io.sources import get_first_frame_timeout, open_source

IMAGES = [render_index(index) for index in range(6)]


def read_frames(url, fps=50, **keys):
    return closing(open_source(url, fps, CameraConfig(source=url, **keys)).read_frames())


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    create_certificates(directory := tmp_path_factory.mktemp("certificates"))
    return directory


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_each_frame_of_idle_camera_arrives_before_the_next_is_sent(codec):
    with RtspCamera(codec).serve() as camera, read_frames(camera.url) as frames:
        for index, access_unit in enumerate(encode_frames(IMAGES[:3], codec)):
            camera.send_frame(index, access_unit)
            frame = next(frames)
            assert (read_index(frame), frame.is_key_frame) == (index, index == 0)
            assert frame.file_name == f"00000{index + 1}.jpg"
        camera.end_session()
    assert camera.session_count == 1


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_stream_joined_between_key_frames_waits_for_the_next(codec, monkeypatch, caplog):
    steady_times = itertools.count(step=4)  # seconds per reading, so the wait exceeds 25 s
    clocks = SimpleNamespace(time=time.time, monotonic=lambda: next(steady_times))
    monkeypatch.setattr(stream, "time", clocks)
    access_units = encode_frames([render_index(index) for index in range(11)], codec, 9)
    with RtspCamera(codec).serve() as camera, read_frames(camera.url) as frames:
        for index in range(1, 11):
            camera.send_frame(3 * index, access_units[index])
        assert read_index(next(frames)) == 9
    assert not caplog.messages
    assert get_first_frame_timeout(open_source(camera.url, 2)) > stream.KEY_FRAME_TIMEOUT_SECONDS


def test_session_that_is_silent_until_a_key_frame_outlasts_read_timeouts():
    def demux(video):
        if next(attempt_indices) < 5:
            raise av.ExitError(0, "")
        yield "payload"

    attempt_indices = itertools.count()
    source = open_source("rtsp://127.0.0.1:1", 2)
    assert list(source._wait_for_payloads(SimpleNamespace(demux=demux), None)) == ["payload"]


def test_decoder_delay_of_idle_camera_is_not_a_backlog(tmp_path, monkeypatch):
    def demux_packets():
        for packet, timestamp in zip(container.demux(), [0, 0.1, 0.2, 1, 2, 3], strict=False):
            clocks.now = timestamp
            packet.pts = round(timestamp / packet.time_base)
            yield packet

    clocks = SimpleNamespace(now=0, monotonic=lambda: clocks.now)
    monkeypatch.setattr(stream, "time", clocks)
    (path := tmp_path / "clip.h264").write_bytes(b"".join(encode_frames(IMAGES)))
    with av.open(path) as container:
        video = container.streams.video[0]
        video.codec_context.reorder_depth = 2
        source = open_source("rtsp://127.0.0.1:1", 2)
        ages = [age for _, age in source._decode_packets(demux_packets(), video, True)]
    assert ages == pytest.approx([0] * 4, abs=0.01)


def test_network_stall_within_a_frame_does_not_end_it(monkeypatch):
    def read_payloads():
        for index, data in enumerate(access_units):
            data = data[data.rindex(b"\0\0\1") :]  # its slice
            for start in range(0, len(data), 50):
                payload = av.Packet((b"" if start else b"\0") + data[start : start + 50])
                payload.pts, payload.time_base = index, Fraction(1)
                yield payload

    access_units = encode_frames([IMAGES[0], 255 - IMAGES[0], IMAGES[0] // 2])
    monkeypatch.setattr(rtp, "wait", lambda *_: SimpleNamespace(done=False))  # always stalled
    video = SimpleNamespace(codec_context=SimpleNamespace(name="h264"))
    with ThreadPoolExecutor(1) as executor:
        packets = list(rtp.assemble_frames(read_payloads(), video, executor))
    assert access_units[1][-500:] in next(bytes(p) for p in packets if p.pts == 1 and p.size > 500)


@pytest.mark.parametrize(
    ("path", "suffix", "has_length"),
    [("/snap.jpg", ".jpg", True), ("/a.cgi?b=1", ".jpg", False), ("/image", ".png", True)],
)
def test_snapshot_url_is_polled_on_the_clock_grid(path, suffix, has_length, monkeypatch):
    delays = []
    clocks = SimpleNamespace(time=lambda: 100.1, monotonic=time.monotonic, sleep=delays.append)
    monkeypatch.setattr(stream, "time", clocks)
    contents = (cv2.imencode(suffix, image)[1].tobytes() for image in IMAGES)
    with (
        serve_snapshots(lambda: next(contents), has_length=has_length) as url,
        read_frames(url + path, fps=2) as frames,
    ):
        received = [(read_index(f), f.image_id) for f in itertools.islice(frames, 3)]
    assert received == [(0, "000001"), (1, "000002"), (2, "000003")]
    assert delays == pytest.approx([0.4, 0.4])


@pytest.fixture(params=["rtsps", "https"])
def tls_url(request, certificates):
    if request.param == "https":
        with serve_snapshots(lambda: encode_jpeg(IMAGES[0]), certificates / "broker.pem") as url:
            yield f"{url}/secret-path"
    else:
        with RtspCamera().serve(certificates / "broker.pem") as camera:
            for index, access_unit in enumerate(encode_frames(IMAGES)):
                camera.send_frame(index / 25, access_unit)
            yield camera.url


@pytest.mark.parametrize("trust", ["system", "ca_file", "verify"])
def test_trusted_tls_camera_is_read(tls_url, certificates, trust, monkeypatch):
    ca_file = str(certificates / "ca.pem")
    if trust == "system":
        monkeypatch.setenv("SSL_CERT_FILE", ca_file)
    keys = {"ca_file": {"ca_file": ca_file}, "verify": {"verify": False}}.get(trust, {})
    with read_frames(tls_url, **keys) as frames:
        assert read_index(next(frames)) == 0


@pytest.mark.parametrize(
    ("host", "authority", "cause"),
    [("127.0.0.1", "other_ca", "issuer"), ("localhost", "ca", "Hostname mismatch")],
)
def test_untrusted_certificate_is_named(tls_url, certificates, host, authority, cause):
    url = tls_url.replace("127.0.0.1", f"admin:secret@{host}")
    with (
        read_frames(url, ca_file=str(certificates / f"{authority}.pem")) as frames,
        pytest.raises(InputError, match=f"certificate is not trusted: .*{cause}") as error,
    ):
        next(frames)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("ca.key", "no PEM")])
def test_unusable_ca_file_is_named(certificates, name, cause):
    with pytest.raises(InputError, match=f"ca_file.*{cause}"):
        read_frames("rtsps://127.0.0.1:1", ca_file=str(certificates / name))


def test_ca_file_for_an_unencrypted_url_is_rejected():
    with pytest.raises(ValueError, match="is for TLS"):
        CameraConfig(source="rtsp://127.0.0.1:1", ca_file="ca.pem")


def test_url_path_reaches_neither_error_nor_log(capfd, caplog):
    with (
        serve_snapshots(lambda: b"<html>secret-path</html>") as url,
        read_frames(f"{url}/secret-path?token=secret") as frames,
        pytest.raises(InputError, match=f"^{url}: ") as error,
    ):
        next(frames)
    assert "secret" not in "".join([str(error.value), caplog.text, *capfd.readouterr()])


@pytest.mark.parametrize(("fourcc", "expected"), [(b"MJPG", "mjpeg"), (b"YUYV", "yuyv422")])
def test_v4l2_device_is_opened_in_its_current_format(fourcc, expected, monkeypatch):
    def get_format(descriptor, request, current):
        assert request == {8: 0xC0D05604, 4: 0xC0CC5604}[ctypes.sizeof(ctypes.c_void_p)]
        current.fourcc = fourcc

    def report_format(address, name, options, timeout, hwaccel):
        raise InputError(options["input_format"])

    monkeypatch.setattr(v4l2, "fcntl", SimpleNamespace(ioctl=get_format))
    monkeypatch.setattr(stream, "open_container", report_format)
    with read_frames("/dev/null") as frames, pytest.raises(InputError, match=expected):
        next(frames)


def test_capture_clock_removes_network_jitter(rng):
    presentation_times = np.arange(300) / 10
    receive_times = np.maximum.accumulate(1000 + presentation_times + rng.exponential(0.1, 300))
    timestamps = list(map(CaptureClock().update, presentation_times, receive_times))
    assert timestamps[100:] == pytest.approx(1000 + presentation_times[100:], abs=0.03)


@pytest.mark.parametrize(("delay", "expected"), [(0, 0), (3, 3)])
def test_backlog_is_independent_of_b_frames(delay, expected):
    times = [0, *(start + offset for start in range(0, 20, 4) for offset in (4, 2, 1, 3))]
    estimator = BacklogEstimator()
    backlogs = [
        estimator.update(timestamp, 100 + index + (delay if index > 8 else 0), reorder_depth=2)
        for index, timestamp in enumerate(times)
    ]
    assert backlogs[9:] == pytest.approx([expected] * 12, abs=0.05)


def test_capture_clock_resynchronizes_after_camera_restart():
    clock = CaptureClock()
    clock.update(30, 1000)
    assert clock.update(0, 2000) == 2000


@pytest.mark.parametrize(("device_types", "cause"), [([], "of PyAV has"), (["cuda"], "no such")])
def test_unavailable_hwaccel_is_named(device_types, cause, monkeypatch):
    def open_device(_):
        raise av.PermissionError(1, "Operation not permitted")

    monkeypatch.setattr("fisheye_perception.io.container.hwdevices_available", lambda: device_types)
    monkeypatch.setattr("fisheye_perception.io.container.HWDevice", open_device)
    with (
        read_frames("rtsp://127.0.0.1:1", hwaccel="cuda") as frames,
        pytest.raises(InputError, match=f"`hwaccel` is cuda.*{cause}"),
    ):
        next(frames)
