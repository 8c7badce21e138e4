"""A ROS domain that no other pytest process on this machine uses."""

import atexit
import os
import socket
from contextlib import suppress

DOMAIN_IDS = range(20, 100)  # their ports are below Linux's ephemeral range


def reserve_domain_id():
    """Return a domain id, and lock it until this process exits.

    The workers of one run start from consecutive ids. The lock separates concurrent runs.
    """
    worker_name = os.environ.get("PYTEST_XDIST_WORKER")
    offset = os.getppid() + 1 + int(worker_name.removeprefix("gw")) if worker_name else os.getpid()
    lock = socket.socket(socket.AF_UNIX)
    atexit.register(lock.close)
    for index in range(offset, offset + len(DOMAIN_IDS)):
        domain_id = DOMAIN_IDS[index % len(DOMAIN_IDS)]
        with suppress(OSError):
            lock.bind(f"\0fisheye_test_domain_{domain_id}")  # an abstract name leaves no file
            return domain_id
    raise RuntimeError(f"other pytest processes hold every ROS domain in {DOMAIN_IDS}")
