"""The waitress server that runs a dashboard's application."""

import logging
import socket
import threading
from contextlib import suppress
from typing import Any

import waitress.wasyncore
from flask import Flask

MAX_CONNECTIONS = 64
MAX_HEADER_BYTES = 2**16  # every server on localhost shares its cookies with this one
MAX_BODY_BYTES = 2**20
MAX_UNSENT_BYTES = 2**16  # per connection; above it, the next response waits
IDLE_TIMEOUT_SECONDS = 20


class _Listener(socket.socket):
    """Disconnects the oldest client past MAX_CONNECTIONS, where waitress would stop accepting."""

    _connections: tuple[socket.socket, ...] = ()

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        self._connections = *(item for item in self._connections if item.fileno() >= 0), connection
        for excess_connection in self._connections[:-MAX_CONNECTIONS]:
            with suppress(OSError):
                excess_connection.shutdown(socket.SHUT_RDWR)
        return connection, address


class DashboardServer:
    """Serves `app` on background threads until `close`. Raises OSError if it cannot listen."""

    def __init__(self, app: Flask, address: str, port: int) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        is_dual_stack = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        listener = socket.create_server(
            (address, port), family=family, dualstack_ipv6=is_dual_stack
        )
        self.port: int = listener.getsockname()[1]
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns at each page load
        self._socket_map: dict[int, Any] = {}
        self._server: Any = waitress.create_server(
            app,
            self._socket_map,
            sockets=[_Listener(fileno=listener.detach())],
            threads=MAX_CONNECTIONS,  # a client that does not read its responses blocks one
            connection_limit=2 * MAX_CONNECTIONS,
            clear_untrusted_proxy_headers=False,  # AccessPolicy detects a proxy by these headers
            max_request_header_size=MAX_HEADER_BYTES,
            max_request_body_size=MAX_BODY_BYTES,
            outbuf_high_watermark=MAX_UNSENT_BYTES,
            channel_timeout=IDLE_TIMEOUT_SECONDS,
            cleanup_interval=1,
            log_socket_errors=False,
        )
        self._is_closing = False
        self._thread = threading.Thread(target=self._run_event_loop, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Close every connection, and release the port."""
        self._is_closing = True
        self._server.pull_trigger()
        self._thread.join()
        self._server.task_dispatcher.shutdown(timeout=0.5)
        waitress.wasyncore.close_all(self._socket_map)

    def _run_event_loop(self) -> None:
        """Replaces the server's `run`, which another thread cannot stop."""
        while not self._is_closing:
            waitress.wasyncore.loop(timeout=1, use_poll=True, map=self._socket_map, count=1)
