"""Starts a dashboard's server, and tells the user its address."""

import logging
import os
import sys
from collections.abc import Callable
from ipaddress import ip_address

from flask import Flask

from fisheye_perception.config.outputs import DashboardConfig
from fisheye_perception.dashboard.server import DashboardServer
from fisheye_perception.dashboard.session_token import (
    TOKEN_VARIABLE,
    generate_token,
    make_stream_private,
)
from fisheye_perception.faults import Fault, FaultCode

log = logging.getLogger(__name__)


def get_session_token(config: DashboardConfig) -> str:
    """Return the launch's token or a new one. It is empty if `config` has its own."""
    return "" if config.token else os.environ.get(TOKEN_VARIABLE, generate_token())


class DashboardListener:
    """Serves `app` at `config.address`, and retries a `port` that is in use.

    `session_token` is None for a page without images and editing.
    """

    def __init__(
        self,
        app: Flask,
        config: DashboardConfig,
        port: int,
        session_token: str | None,
        log_info: Callable[[str], object],
        log_warning: Callable[[str], object] = log.warning,
    ) -> None:
        self._app = app
        self._config = config
        self._port = port
        self._session_token = session_token
        self._log_info = log_info
        self._log_warning = log_warning
        self._server: DashboardServer | None = None
        self._fault: Fault | None = None

    def ensure_listening(self) -> None:
        """Start the server, unless it runs. Call this periodically."""
        if self._server:
            return
        try:
            self._server = DashboardServer(self._app, self._config.address, self._port)
        except OSError as error:
            message = "the dashboard cannot listen, and retries; check the `dashboard` key"
            detail = f"{self._config.address}, port {self._port}: {os.strerror(error.errno or 0)}"
            fault = Fault(FaultCode.OUTPUT_ERROR, message, detail=detail)
            if fault != self._fault:
                self._log_warning(str(fault))
            self._fault = fault
        else:
            self._fault = None
            self._announce_address()

    def get_faults(self) -> list[Fault]:
        """Return an OUTPUT_ERROR while the server cannot listen."""
        return [self._fault] if self._fault else []

    def close(self) -> None:
        """Close every connection, and release the port."""
        if self._server:
            self._server.close()

    def _announce_address(self) -> None:
        address = ip_address(self._config.address)
        host = f"[{address}]" if address.version == 6 else str(address)
        location = f"http://{host}:{self._port}"
        if address.is_unspecified:
            location = f"http://localhost:{self._port}, and on every other address of this machine"
        self._log_info(f"the dashboard is at {location}")
        if self._session_token and make_stream_private(sys.stderr):
            # A logger would copy the token to /rosout and to files. A browser sends no fragment.
            url = f"{location}/#token={self._session_token}"
            print(f"For images and editing, open {url}", file=sys.stderr, flush=True)
        elif self._session_token is not None and not self._config.token:
            self._log_warning(
                "other users can read this output, so images and editing need `dashboard.token`"
            )
