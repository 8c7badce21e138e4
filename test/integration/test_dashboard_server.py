"""The limits of the waitress server, over loopback sockets."""

import socket
import threading
from contextlib import ExitStack, closing

import pytest
from support.dashboards import SESSION_TOKEN, DashboardHarness, send_request

from fisheye_perception.dashboard import server
from fisheye_perception.dashboard.server import DashboardServer

IMAGE_REQUEST = (
    "GET /api/image?camera=door HTTP/1.1\r\nHost: localhost\r\n"
    f"Authorization: Bearer {SESSION_TOKEN}\r\n\r\n"
).encode()


@pytest.fixture
def dashboard(tmp_path):
    with DashboardHarness(tmp_path) as dashboard:
        yield dashboard


def connect_to_server(dashboard):
    return socket.create_connection(("127.0.0.1", dashboard.port), timeout=30)


@pytest.mark.parametrize("header", ["Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host"])
def test_proxy_header_reaches_the_access_policy(dashboard, header):
    assert send_request(dashboard.port, "/metrics")[0] == 200
    assert send_request(dashboard.port, "/metrics", **{header: "room.test"})[0] == 403


@pytest.mark.parametrize(
    ("content_length", "expected_statuses"),
    [(str(server.MAX_BODY_BYTES + 1), {413}), ("9" * 5000, {400, 413}), ("-1", {400})],
    ids=["over_limit", "5000_digits", "negative"],
)
def test_invalid_content_length_is_rejected(dashboard, content_length, expected_statuses):
    status, _ = send_request(dashboard.port, "/api/layout", b"", Content_Length=content_length)

    assert status in expected_statuses


def test_headers_are_accepted_up_to_the_limit(dashboard):
    assert (
        send_request(dashboard.port, "/", Cookie="x" * (server.MAX_HEADER_BYTES - 1000))[0] == 200
    )

    with connect_to_server(dashboard) as client:
        client.sendall(b"GET / HTTP/1.1\r\nCookie: ".ljust(server.MAX_HEADER_BYTES, b"x"))
        assert client.recv(100).split()[1] == b"431"


def test_oldest_connection_is_closed_at_the_connection_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "IDLE_TIMEOUT_SECONDS", 3600)
    with DashboardHarness(tmp_path) as dashboard, ExitStack() as stack:
        client_count = 3 * server.MAX_CONNECTIONS
        clients = [stack.enter_context(connect_to_server(dashboard)) for _ in range(client_count)]

        assert send_request(dashboard.port, "/api/occupancy")[0] == 200
        assert clients[-server.MAX_CONNECTIONS].recv(1) == b""
        clients[-1].sendall(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert clients[-1].recv(100).split()[1] == b"200"


@pytest.mark.parametrize(
    "data",
    [b"GET / HT", IMAGE_REQUEST * 100],
    ids=["incomplete_request", "unread_responses"],
)
def test_slow_clients_block_no_other_client(tmp_path, monkeypatch, data):
    monkeypatch.setattr(server, "IDLE_TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 6)
    with DashboardHarness(tmp_path) as dashboard, ExitStack() as stack:
        dashboard.published_values["image", "door"] = bytes(2**20)
        for _ in range(3 * server.MAX_CONNECTIONS):
            stack.enter_context(connect_to_server(dashboard)).sendall(data)
            assert send_request(dashboard.port, "/api/occupancy")[0] == 200


def test_idle_connection_is_closed_after_the_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "IDLE_TIMEOUT_SECONDS", 0)
    with DashboardHarness(tmp_path) as dashboard, connect_to_server(dashboard) as client:
        assert client.recv(1) == b""


def test_port_in_use_raises_without_leaking_threads(dashboard):
    threads = set(threading.enumerate())

    with pytest.raises(OSError, match="in use"):
        DashboardServer(dashboard.app, "127.0.0.1", dashboard.port)

    assert set(threading.enumerate()) <= threads


def test_close_disconnects_clients_and_releases_the_port(dashboard):
    with connect_to_server(dashboard) as client:
        assert send_request(dashboard.port, "/metrics")[0] == 200  # `client` is accepted by now
        dashboard.stop_server()
        assert client.recv(1) == b""

    with closing(DashboardServer(dashboard.app, "127.0.0.1", dashboard.port)):
        assert send_request(dashboard.port, "/metrics")[0] == 200
