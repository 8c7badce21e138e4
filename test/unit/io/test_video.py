import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from support.cameras import TEXTURE, encode_frames, get_encoder_options, read_index, render_index

from fisheye_perception.config.camera import CameraConfig
from fisheye_perception.errors import InputError
from fisheye_perception.io.frame import sample_frames
from fisheye_perception.io.sources import open_source
from fisheye_perception.io.video import VideoFile

FPS = 4
TICKS = range(16)
VARIABLE_TICKS = [*range(8), *range(8, 40, 4)]
TS_WRAP_TICK = 2**33 * FPS // 90_000


def write_video(path, ticks=TICKS, codec="h264", configure=None, edit=None, **options):
    """Write `render_index` images at `ticks` of 1 / FPS seconds, with a key frame every 8."""
    with av.open(str(path), "w") as container:
        options = get_encoder_options(codec, 8, **options)
        stream = container.add_stream(codec, FPS, options=options, width=128, height=96)
        if configure:
            configure(stream)
        frames = [av.VideoFrame.from_ndarray(render_index(i), "bgr24") for i in range(len(ticks))]
        for frame, tick in zip(frames, ticks, strict=True):
            frame.pts = tick
        packets = [packet for frame in [*frames, None] for packet in stream.encode(frame)]
        container.mux(edit(packets) if edit else packets)
    return path


def read_ticks(source):
    """Return each frame's time in ticks, by the index that its image shows."""
    return {read_index(frame): round(frame.timestamp * FPS, 2) for frame in source.read_frames()}


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".ts", ".h264", ".hevc"])
def test_video_is_sampled_by_its_presentation_times(tmp_path, suffix):
    path = write_video(tmp_path / f"clip{suffix}", codec="hevc" if suffix == ".hevc" else "h264")
    source = open_source(str(path), 2)
    assert (source.fps, source.frame_count, source.duration) == (FPS, 16, pytest.approx(4))
    assert read_ticks(source) == dict(enumerate(TICKS))
    assert list(map(read_index, sample_frames(source.read_frames(), 1))) == [0, 4, 8, 12]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".ts"])
def test_variable_frame_rate_keeps_its_times(tmp_path, suffix):
    path = write_video(tmp_path / f"clip{suffix}", VARIABLE_TICKS, bf="0")
    assert read_ticks(VideoFile(path)) == dict(enumerate(VARIABLE_TICKS))


@pytest.mark.parametrize(
    ("suffix", "first_tick"), [(".mkv", 4000), (".ts", 4000), (".ts", TS_WRAP_TICK - 12)]
)
def test_start_offset_and_wrap_are_removed(tmp_path, suffix, first_tick):
    source = VideoFile(write_video(tmp_path / f"clip{suffix}", range(first_tick, first_tick + 16)))
    assert read_ticks(source) == dict(enumerate(TICKS))
    assert source.duration == pytest.approx(4)


@pytest.mark.parametrize("first_tick", [0, 4000])
def test_joined_transport_streams_continue_in_time(tmp_path, first_tick):
    first = write_video(tmp_path / "first.ts", range(first_tick, first_tick + 16))
    second = write_video(tmp_path / "second.ts")
    (path := tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes())
    source = VideoFile(path)
    assert list(source.read_frames())[-1].timestamp == pytest.approx(7.75)
    assert source.duration == pytest.approx(8)


def test_dav_file_keeps_its_times(tmp_path):
    with (path := tmp_path / "clip.dav").open("wb") as file:
        for index, data in enumerate(encode_frames(list(map(render_index, TICKS)))):
            date = 27 << 26 | 1 << 22 | 9 << 17 | index // FPS  # year, month, day and second
            size = len(data) + 40
            header = b"DHAV", 0xFC if index else 0xFD, index, size, date, 250 * index, 8
            extensions = bytes([0x80, 0, 128 // 8, 96 // 8, 0x81, 0, 2, FPS])
            file.write(struct.pack("<4sB3xIIIHBx", *header) + extensions + data)
            file.write(struct.pack("<4sI", b"dhav", size))
    source = VideoFile(path)
    assert read_ticks(source) == dict(enumerate(TICKS))
    assert source.duration == pytest.approx(4)


def test_video_after_an_earlier_audio_stream_starts_at_zero(tmp_path):
    with (
        av.open(write_video(tmp_path / "video.mkv", range(8, 24))) as source,
        av.open(path := tmp_path / "clip.mkv", "w") as container,
    ):
        audio = container.add_stream("pcm_s16le", 8000, layout="mono")
        video = container.add_stream_from_template(source.streams.video[0])
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux(audio.encode(silence))
        for packet in source.demux():
            if packet.size:
                packet.stream = video
                container.mux(packet)
    source = VideoFile(path)
    assert read_ticks(source) == dict(enumerate(TICKS))
    assert source.duration == pytest.approx(4)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turn_count", range(4))
def test_display_matrix_is_applied(tmp_path, turn_count, is_mirrored):
    path = write_video(
        tmp_path / "clip.mp4",
        range(2),
        configure=lambda stream: stream.set_display_rotation(90 * turn_count, hflip=is_mirrored),
    )
    expected = np.rot90(render_index(0), turn_count)[:, :: -1 if is_mirrored else 1]
    image = next(VideoFile(path).read_frames()).decode_image()
    assert np.abs(image.astype(int) - expected).mean() < 10


@pytest.mark.parametrize(
    ("lens_size", "expected_width"), [(None, 256), ((512, 192), 256), ((128, 96), 128)]
)
def test_pixels_are_made_square_unless_calibrated_as_stored(tmp_path, lens_size, expected_width):
    def configure(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = write_video(tmp_path / "clip.mp4", range(2), configure=configure)
    lens = lens_size and {"size": lens_size, "centre": (64, 48), "focal": (30, 30)}
    source = open_source(str(path), 2, CameraConfig(source=str(path), lens=lens))
    assert next(source.read_frames()).decode_image().shape == (96, expected_width, 3)


def test_mp4_without_index_is_named(tmp_path):
    path = write_video(tmp_path / "clip.mp4")
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(InputError, match="has no index"):
        VideoFile(path)


def test_truncated_file_is_read_up_to_the_cut_and_named(tmp_path, caplog):
    path = write_video(tmp_path / "clip.mkv", bf="0")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    assert read_ticks(VideoFile(path)) == dict(enumerate(range(8)))
    assert "is truncated or corrupt: only 2.0 s of its 4.0 s" in caplog.text


def test_file_without_key_frame_is_named(tmp_path):
    path = write_video(tmp_path / "clip.mkv", edit=lambda packets: packets[1:8], bf="0")
    with pytest.raises(InputError, match="no intact frame"):
        list(VideoFile(path).read_frames())


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_corrupt_frames_are_skipped_until_next_key_frame(tmp_path, codec):
    access_units = encode_frames([np.roll(TEXTURE, 7 * i * i, 0) for i in range(15)], codec, 5)
    access_units[5] = access_units[5][:-600]
    (path := tmp_path / f"clip.{codec}").write_bytes(b"".join(access_units))
    frames = list(VideoFile(path).read_frames())
    assert [frame.is_key_frame for frame in frames] == [True, False, False, False, False] * 2
    assert int(frames[5].image_id) == 11
