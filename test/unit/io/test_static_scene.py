from contextlib import contextmanager
from fractions import Fraction
from io import BytesIO
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
from support.cameras import RtspCamera, encode_frames

from fisheye_perception.config.camera import CameraConfig
from fisheye_perception.io import static_scene
from fisheye_perception.io.decoder import VideoDecoder
from fisheye_perception.io.frame import CameraFaultError
from fisheye_perception.io.freeze import FreezeDetector, reject_frozen_frames
from fisheye_perception.io.image_codec import to_image
from fisheye_perception.io.sources import open_source
from fisheye_perception.io.static_scene import StaticSceneDecoder, StaticSceneMonitor

FPS = 10
KEY_INTERVAL = 20
ROOM = cv2.resize(np.random.default_rng(0).integers(60, 200, (48, 48, 3), np.uint8), (192, 192))
CODECS = pytest.mark.parametrize("codec", ["h264", "hevc"])


@pytest.fixture(scope="module")
def static_interval():
    """Return the access units from a key frame to the next, once the rate control has settled."""
    return encode_frames(render_room(60), "h264", KEY_INTERVAL)[40:]


def render_room(frame_count, entry_index=1000):
    """Return images in which a small person walks from `entry_index` on."""
    images = [ROOM.copy() for _ in range(frame_count)]
    for step, image in enumerate(images[entry_index:]):
        image[90:102, 40 + 3 * step :][:, :8] = ROOM[:12, step : step + 8] // 8
    return images


@contextmanager
def open_decoder(access_units, codec):
    with av.open(BytesIO(access_units[0]), format=codec) as container:
        yield VideoDecoder(container.streams.video[0], "camera")


def decode(access_units, codec, skips_frames=True, ticks=range(1000)):
    """Return the frames for each access unit, and the number of packets decoded for it."""
    frames, packet_counts = [], []
    with open_decoder(access_units, codec) as decoder:
        decode_packet = decoder.decode

        def count_packet(packet):
            packet_counts[-1] += 1
            return decode_packet(packet)

        decoder.decode = count_packet
        wrapper = StaticSceneDecoder(decoder, codec) if skips_frames else decoder
        for index, data in enumerate(access_units):
            packet = av.Packet(data)
            packet.pts, packet.time_base = ticks[index], Fraction(1, FPS)
            packet_counts.append(0)
            frames.append(wrapper.decode(packet))
    return frames, packet_counts


def is_same_image(first, second):
    return np.array_equal(to_image(first.load()), to_image(second.load()))


def select_deferred(sizes, key_interval=KEY_INTERVAL, fps=FPS, get_image=lambda _: ROOM, late=()):
    """Return the indices of the deferred packets, among key packets of 100 kB."""
    monitor = StaticSceneMonitor()
    indices = []
    for index, size in enumerate(sizes):
        is_key = index % key_interval == 0
        if monitor.update(index / fps, is_key, 100_000 if is_key else size, index in late):
            indices.append(index)
        if is_key:
            image = get_image(index)
            monitor.compare_key_frame(SimpleNamespace(load=image.copy))
    return indices


@CODECS
def test_static_scene_decodes_only_key_frames(codec):
    frames, packet_counts = decode(encode_frames(render_room(100), codec, KEY_INTERVAL), codec)

    assert packet_counts[60:] == 2 * ([1] + 19 * [0])
    assert [frame.frame_index for [frame] in frames] == list(range(100))
    assert [index for index, [f] in enumerate(frames) if f.is_key_frame] == [0, 20, 40, 60, 80]


@CODECS
@pytest.mark.parametrize("is_padded", [False, True])
def test_arrival_is_decoded_exactly_before_the_next_key_frame(codec, is_padded):
    access_units = encode_frames(render_room(80, entry_index=68), codec, KEY_INTERVAL)
    if is_padded:
        filler = {"h264": b"\0\0\1\x0c", "hevc": b"\0\0\1\x4c\x01"}[codec]
        access_units = [(data + filler).ljust(600, b"\xff") + b"\x80" for data in access_units]

    frames, packet_counts = decode(access_units, codec)

    expected, _ = decode(access_units, codec, skips_frames=False)
    assert not any(packet_counts[61:68])
    assert max(packet_counts) == static_scene.CATCH_UP_PACKET_COUNT
    assert all(is_same_image(frames[index][0], expected[index][0]) for index in range(74, 80))


@CODECS
def test_reordered_stream_resumes_at_key_frames(codec):
    images = render_room(120, entry_index=88)
    access_units = encode_frames(images, codec, KEY_INTERVAL, has_b_frames=True)

    frames, packet_counts = decode(access_units, codec)

    expected, _ = decode(access_units, codec, skips_frames=False)
    assert not any(packet_counts[65:80])
    assert all(frames[index] for index in range(120) if expected[index])
    assert is_same_image(frames[-1][-1], expected[-1][-1])


def test_camera_that_starts_to_idle_leaves_no_packets_pending():
    access_units = encode_frames(render_room(60), "h264", KEY_INTERVAL)
    ticks = [*range(58), 67, 77]

    _, packet_counts = decode(access_units, "h264", ticks=ticks)

    assert packet_counts[41:] == [*17 * [0], 18, 1]


@CODECS
def test_corrupt_key_frame_is_not_replaced_by_repeats(codec):
    access_units = encode_frames(render_room(81), codec, KEY_INTERVAL)
    access_units[60] = access_units[60][: len(access_units[60]) // 2]
    expected, _ = decode(access_units, codec, skips_frames=False)

    frames, _ = decode(access_units, codec)

    assert list(map(len, frames)) == list(map(len, expected))
    assert codec == "hevc" or not any(frames[60:80])


def test_frozen_camera_is_found_while_frames_repeat(static_interval):
    frames, packet_counts = decode(3 * static_interval, "h264")
    timed_frames = [frame.to_frame(frame.frame_index / FPS) for [frame] in frames]

    *_, last_frame = reject_frozen_frames(timed_frames, FreezeDetector(3, is_encoded=True))

    assert packet_counts[-1] == 0
    with pytest.raises(CameraFaultError):
        last_frame.load()


def test_noisy_packets_are_never_deferred():
    assert select_deferred([3000] * 100) == []


def test_backlog_defers_noisy_packets_until_the_next_key_frame():
    assert select_deferred([3000] * 60, late=[33]) == list(range(33, 40))


def test_backlog_defers_nothing_long_before_a_key_frame():
    assert select_deferred([3000] * 200, key_interval=100, late=range(170)) == []


def test_changing_key_frames_prevent_deferral():
    images = render_room(60, entry_index=15)

    assert select_deferred([100] * 60, get_image=images.__getitem__) == []


def test_on_screen_clock_does_not_end_deferral():
    assert len(select_deferred([100, 100, 100, 100, 100, 900, 100, 100, 100, 100] * 4)) == 19


def test_one_large_packet_ends_deferral():
    assert select_deferred([100] * 25 + [9000] + [100] * 14) == [21, 22, 23, 24]


def test_long_key_interval_is_deferred_only_before_its_end():
    assert select_deferred([100] * 200, key_interval=100, fps=9.9) == list(range(180, 200))


def test_overdue_key_frame_ends_deferral():
    monitor = StaticSceneMonitor()
    for key_time in (0, 2):
        monitor.update(key_time - 1, False, 100)
        monitor.update(key_time, True, 100_000)
        monitor.compare_key_frame(SimpleNamespace(load=ROOM.copy))

    assert [monitor.update(time, False, 100) for time in (3, 4, 5, 6)] == [True, True, False, False]


def test_stalled_timestamps_keep_a_bounded_number_of_packets():
    indices = select_deferred([100] * 1000, key_interval=500, fps=np.inf)

    assert len(indices) == static_scene.MAX_DEFERRED_PACKET_COUNT


@pytest.mark.parametrize("skips_frames", [True, False])
def test_camera_key_selects_whether_rtsp_frames_repeat(static_interval, skips_frames):
    with RtspCamera().serve() as camera:
        for index, data in enumerate(3 * static_interval):
            camera.send_frame(index / FPS, data)
        config = CameraConfig(source=camera.url, skip_static_frames=skips_frames)
        frames = open_source(camera.url, 2, config).read_frames_with_repeats()
        images = [next(frames).load() for _ in range(50)]
        camera.end_session()
        frames.close()

    assert (images[40] is images[49]) == skips_frames
