"""Cameras on loopback: a real RTSP server, and MJPEG over HTTP."""

import atexit
import itertools
import random
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import pytest
import yaml

PASSWORD = "hunter2"
PORTS = range(10_000, 12_000)  # below those of the tests' ROS domains, and the ephemeral range

needs_mediamtx = pytest.mark.skipif(
    not shutil.which("mediamtx"), reason="mediamtx is not on PATH; conda-forge has it"
)


def find_free_port():
    """Return an unused TCP and UDP port, locked against other pytest processes until exit."""
    for port in random.Random().sample(PORTS, len(PORTS)):
        with suppress(OSError), ExitStack() as stack:
            lock = stack.enter_context(socket.socket(socket.AF_UNIX))
            lock.bind(f"\0fisheye_test_port_{port}")  # an abstract name leaves no file
            socket.create_server(("127.0.0.1", port)).close()
            with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
                udp_socket.bind(("127.0.0.1", port))
            atexit.register(stack.pop_all().close)
            return port
    raise RuntimeError(f"every port in {PORTS} is in use")


def make_rtsp_url(port, password=PASSWORD):
    return f"rtsp://admin:{password}@127.0.0.1:{port}/main"


@contextmanager
def serve_rtsp_camera(directory, port, render_image, corrupt_packet=lambda data: data):
    """Serve `render_image(timestamp)` as H.264 at 10 fps, and yield the server process."""
    permissions = [{"action": "publish"}, {"action": "read"}]
    settings = {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "readTimeout": "60s",  # keeps the publisher connected while a test suspends the server
        "authInternalUsers": [{"user": "admin", "pass": PASSWORD, "permissions": permissions}],
        "paths": {"main": {}},
    } | dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False)
    (directory / "mediamtx.yml").write_text(yaml.safe_dump(settings))
    server = subprocess.Popen(["mediamtx"], cwd=directory, stdout=subprocess.PIPE, text=True)
    stop_event = threading.Event()

    def run_publisher():
        try:
            _publish_video(make_rtsp_url(port), render_image, corrupt_packet, stop_event)
        finally:
            server.kill()  # unblocks `_read_until` if publishing failed

    publisher = threading.Thread(target=run_publisher)
    try:
        _read_until(server, "[RTSP]")
        publisher.start()
        _read_until(server, "is publishing")
        yield server
    finally:
        stop_event.set()
        server.kill()
        print(server.communicate()[0])
        if publisher.is_alive():
            publisher.join()


def _read_until(server, text):
    lines = []
    for line in server.stdout:
        if text in line:
            return
        lines.append(line)
    pytest.fail("".join(lines))


def _publish_video(url, render_image, corrupt_packet, stop_event):
    options = {"rtsp_transport": "tcp"}
    with suppress(av.FFmpegError), av.open(url, "w", "rtsp", options) as container:
        stream = container.add_stream("h264", 10, options={"tune": "zerolatency", "g": "5"})
        stream.codec_context.height, stream.codec_context.width = render_image(0).shape[:2]
        start_time = time.time()
        for index in itertools.count():
            due_time = start_time + index / 10
            if stop_event.wait(due_time - time.time()):
                return
            for packet in stream.encode(
                av.VideoFrame.from_ndarray(render_image(due_time), "bgr24")
            ):
                packet.update(corrupt_packet(bytes(packet)))
                container.mux(packet)


@contextmanager
def serve_mjpeg_camera(jpeg):
    """Serve `jpeg` at 10 fps, and yield the URL."""
    stop_event = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            with suppress(OSError):
                while not stop_event.wait(0.1):
                    self.wfile.write(header.encode() + jpeg + b"\r\n")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/video"
        finally:
            stop_event.set()
            server.shutdown()
