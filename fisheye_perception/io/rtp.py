"""Assembles H.264 and H.265 frames from RTP payloads, without waiting for the next frame.

FFmpeg ignores RTP's marker bit, so its parser ends a frame only when the next one starts. That
makes a camera that idles at one frame per second a second late. Here, a pause also ends a frame.
"""

import math
from collections.abc import Iterator
from concurrent.futures import Executor, wait

import av

from fisheye_perception.io.decoder import get_packet_time

ACCESS_UNIT_DELIMITERS = {"h264": b"\0\0\0\1\x09\xf0", "hevc": b"\0\0\0\1\x46\x01\x50"}
PAUSE_SECONDS = 0.2
_START_CODE = b"\0\0\0\1"
_MAX_HEADER_BYTES = 6  # the start code and NAL header that precede a first fragment


def assemble_frames(
    payloads: Iterator[av.Packet], stream: av.VideoStream, executor: Executor
) -> Iterator[av.Packet]:
    """Yield a packet for each frame of `payloads`, which were demuxed with `fflags=noparse`.

    `executor` reads ahead during a pause. Shut it down before closing the container.
    """
    parser = av.CodecContext.create(stream.codec_context.name, "r")
    previous: av.Packet | None = None
    frame_interval = math.inf
    fragment_size = 0

    def parse(data: bytes) -> Iterator[av.Packet]:
        for packet in parser.parse(data):
            if previous is not None:
                packet.pts, packet.time_base = previous.pts, previous.time_base
                yield packet

    payload = next(payloads, None)
    while payload is not None and payload.size:
        data = bytes(payload)
        yield from parse(data)
        if previous is not None and not data.startswith(_START_CODE):
            fragment_size = previous.size
        if previous is not None and payload.pts != previous.pts:
            frame_interval = (get_packet_time(payload) or 0) - (get_packet_time(previous) or 0)
        previous = payload
        # A network stall must not end a frame early. A full-size fragment is followed by another,
        # the first frame shows that size, and a fast camera needs no pause.
        may_continue = abs(len(data) - fragment_size) <= _MAX_HEADER_BYTES or (
            not fragment_size and frame_interval == math.inf
        )
        if frame_interval > PAUSE_SECONDS and not may_continue:
            future = executor.submit(next, payloads, None)
            if not wait([future], PAUSE_SECONDS).done:
                yield from parse(ACCESS_UNIT_DELIMITERS[parser.name])
            payload = future.result()
        else:
            payload = next(payloads, None)
