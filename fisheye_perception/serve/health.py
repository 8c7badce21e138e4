"""Reports faults to the log, and liveness to systemd or a container's health check."""

import logging
import os
import socket
from contextlib import suppress
from pathlib import Path

from fisheye_perception.faults import Fault, FaultCode

MIN_FAULT_SECONDS = 5.0  # a shorter fault, as while a camera connects, is not logged

log = logging.getLogger(__name__)


class FaultLog:
    """Logs each lasting fault once, and the end of the last one."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._start_times: dict[tuple[FaultCode, str | None], float] = {}
        self._logged_faults: list[Fault] = []

    def update(self, faults: list[Fault], now: float) -> None:
        """Take the current faults. `now` is on a steady clock."""
        keys = [(fault.code, fault.camera) for fault in faults]
        self._start_times = {key: self._start_times.get(key, now) for key in keys}
        faults = [
            fault
            for fault in faults
            if now - self._start_times[fault.code, fault.camera] >= MIN_FAULT_SECONDS
        ]
        for fault in faults:
            if fault not in self._logged_faults:
                log.warning("%s: %s", self._name, fault)
        if self._logged_faults and not keys:
            log.info("%s: no faults remain", self._name)
        self._logged_faults = faults


def notify_systemd(state: str) -> None:
    """Send a line of the sd_notify protocol, if systemd has asked for them."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
        is_abstract = address.startswith("@")
        address = "\0" + address[1:] if is_abstract else address
        client.sendto(state.encode(), socket.MSG_DONTWAIT, address)


def send_heartbeat(path: Path | None) -> None:
    """Restart systemd's watchdog, and set the modification time of `path`."""
    notify_systemd("WATCHDOG=1")
    if path:
        with suppress(OSError):  # the health check then fails, which reports it
            path.touch()
