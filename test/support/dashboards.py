"""The real dashboard application without ROS, with a fake clock and fake publishers."""

import http.client
import json
import shutil
from contextlib import closing, contextmanager

import pytest

from fisheye_perception.config.loader import load_room_config
from fisheye_perception.dashboard.app import DashboardApp
from fisheye_perception.dashboard.server import DashboardServer
from fisheye_perception.dashboard.state import TopicCache
from fisheye_perception.occupancy.counter import make_initial_occupancy

SINGLE_CAMERA_YAML = (
    "cameras:\n  door:\n    source: rtsp://admin:hunter2@camera.example/main  # the door\n"
)
SESSION_TOKEN = "0123456789abcdef"
TRIANGLE = [[0.1, 0.1], [0.5, 0.1], [0.5, 0.5]]


def make_shape(name, shape_type="zone", camera=None, points=TRIANGLE, capacity=None):
    shape = {"type": shape_type, "name": name, "camera": camera}
    return shape | {"points": points, "capacity": capacity}


def send_request(port, path, body=None, **headers):
    """Return the status and the content of a GET, or with a body of a POST, on loopback."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers = {"Content-Type": "application/json"} | headers
    content = body if isinstance(body, bytes | None) else json.dumps(body)
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", path, content, headers)
        response = connection.getresponse()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, json.load(response) if is_json else response.read()


class DashboardHarness:
    """`published_values` are stored in the topic cache before each request, if subscribed."""

    def __init__(self, directory, room_yaml=SINGLE_CAMERA_YAML, **app_options):
        self.path = directory / "room.yaml"
        self.path.write_text(room_yaml)
        self.now = 0.0
        self.occupancy = make_initial_occupancy(0.0, self.load_room())
        self.published_values = {}
        self.topic_cache = TopicCache(lambda: None, clock=lambda: self.now)
        self.app = DashboardApp(
            self.path,
            lambda: self.occupancy,
            self.topic_cache,
            session_token=SESSION_TOKEN,
            **app_options,
        )
        self.app.before_request(self._publish_values)
        self.client = self.app.test_client()
        self.client.environ_base["HTTP_AUTHORIZATION"] = f"Bearer {SESSION_TOKEN}"
        self.server = None

    def __enter__(self):
        self.server = DashboardServer(self.app, "127.0.0.1", 0)
        self.port = self.server.port
        return self

    def __exit__(self, *_):
        self.stop_server()

    def stop_server(self):
        if self.server:
            self.server.close()
        self.server = None

    def load_room(self):
        return load_room_config(self.path)

    def _publish_values(self):
        for topic, value in self.published_values.copy().items():
            self.topic_cache.store_value(topic, value)


@contextmanager
def launch_browser():
    """Yield a Chromium that resolves `*.test` to loopback, and no other name."""
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the `test` extra")
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    rules = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    arguments = ["--disable-background-networking", "--no-proxy-server", rules]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable, args=arguments)
