"""Scripted cameras on loopback: RTSP that sends exactly what a test queues, and snapshots."""

import queue
import re
import socketserver
import ssl
import struct
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import av
import cv2
import numpy as np

FRAGMENT_BYTES = 1000
TEXTURE = cv2.resize(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8), (128, 96))


def render_index(index):
    """Return a moving texture with a corner that `read_index` decodes."""
    image = np.roll(TEXTURE, index, 0)
    image[:16, :16] = 10 * index
    return image


def read_index(frame):
    return round(frame.decode_image()[2:12, 2:12].mean() / 10)


def get_encoder_options(codec, key_interval, **options):
    parameters = f"keyint={key_interval}:scenecut=0"
    if codec == "hevc":
        return {"x265-params": f"{parameters}:log-level=none:pools=1:open-gop=0:ctu=16", **options}
    return {"x264-params": parameters, **options}


def encode_frames(images, codec="h264", key_interval=100, has_b_frames=False):
    """Return each image's access unit, in Annex B format."""
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width = images[0].shape[:2]
    encoder.pix_fmt = "yuv420p"
    encoder.framerate = 25
    encoder.thread_count = 1
    options = {} if has_b_frames else {"tune": "zerolatency"}
    encoder.options = get_encoder_options(codec, key_interval, **options)
    frames = [av.VideoFrame.from_ndarray(image, "bgr24") for image in images]
    return [bytes(packet) for frame in [*frames, None] for packet in encoder.encode(frame)]


def packetize(access_unit, codec):
    """Yield the RTP payloads of RFC 6184 or RFC 7798."""
    for unit in re.split(b"\0?\0\0\1", access_unit)[1:]:
        if len(unit) <= FRAGMENT_BYTES:
            yield unit
            continue
        if codec == "h264":
            header, unit_type, body = bytes([unit[0] & 0xE0 | 28]), unit[0] & 0x1F, unit[1:]
        else:
            header, unit_type, body = bytes([49 << 1, unit[1]]), unit[0] >> 1, unit[2:]
        for start in range(0, len(body), FRAGMENT_BYTES):
            end = start + FRAGMENT_BYTES
            flags = (0x80 if start == 0 else 0) | (0x40 if end >= len(body) else 0)
            yield header + bytes([flags | unit_type]) + body[start:end]


@contextmanager
def _serve(handler_type, certificate_path):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler_type) as server:
        server.daemon_threads = True
        if certificate_path:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate_path, certificate_path.with_suffix(".key"))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"{'s' if certificate_path else ''}://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


class RtspCamera:
    """Sends the frames of `send_frame` to its client. `url` is set by `serve`."""

    def __init__(self, codec="h264"):
        self.session_count = 0
        self._codec = codec
        self._payloads = queue.Queue()

    def send_frame(self, timestamp, access_unit):
        for payload in packetize(access_unit, self._codec):
            self._payloads.put((round(90_000 * (timestamp + 1)), payload))

    def end_session(self):
        self._payloads.put(None)

    @contextmanager
    def serve(self, certificate_path=None):
        camera = self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                with suppress(OSError):
                    camera._run_session(self.rfile, self.wfile)

        with _serve(Handler, certificate_path) as address:
            self.url = f"rtsp{address}/secret-path"
            try:
                yield self
            finally:
                self.end_session()

    def _run_session(self, reader, writer):
        encoding = {"h264": "H264", "hevc": "H265"}[self._codec]
        description = f"v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 {encoding}/90000\r\n"
        request = ""
        while not request.startswith("PLAY"):
            request = ""
            while (line := reader.readline().decode()).strip():
                request += line
            if not line:
                return
            body = description if request.startswith("DESCRIBE") else ""
            writer.write(
                f"RTSP/1.0 200 OK\r\n{re.search(r'CSeq: [0-9]+', request)[0]}\r\nSession: 1\r\n"
                "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
                f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )
        self.session_count += 1
        for number, (ticks, payload) in enumerate(iter(self._payloads.get, None)):
            packet = struct.pack(">BBHII", 0x80, 96, number, ticks, 1) + payload
            writer.write(struct.pack(">cBH", b"$", 0, len(packet)) + packet)


@contextmanager
def serve_snapshots(get_content, certificate_path=None, has_length=True):
    """Answer each request with `get_content()`, and yield the URL without a path."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content = get_content()
            self.send_response(200)
            if has_length:
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with _serve(Handler, certificate_path) as address:
        yield f"http{address}"
