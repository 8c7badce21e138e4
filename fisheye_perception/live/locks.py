"""Locks that keep two instances of a room apart. All end with the process.

A named lock is a socket in Linux's abstract namespace, which like loopback is common to all users
of one network namespace. A history lock is a file, since containers can share a directory.
"""

import errno
import fcntl
import hashlib
import os
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from fisheye_perception.errors import InputError

_ADDRESS_PREFIX = "\0fisheye_perception/"


def lock_room(stack: ExitStack, namespace: str) -> None:
    """Lock the counts of `namespace`, such as `/room`, or raise InputError."""
    if not try_lock_name(stack, make_topic_lock_name("live", namespace)):
        raise InputError(
            f"{namespace} is already launched on this machine, in ROS domain {_get_domain_id()} or "
            "by `fisheye serve`; stop that instance, or give this one another `name` or namespace"
        )


def lock_history(stack: ExitStack, namespace: str, path: Path) -> None:
    """Lock the history of the room `namespace`, or raise InputError.

    The lock is on a second file, because a history can be replaced while it is written.
    """
    with suppress(OSError):  # a room reports a history that it cannot write, and still counts
        lock_path = path.resolve().with_name(f".{path.resolve().name}.lock")
        lock_path.parent.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o600)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"{namespace}: another launch writes the history {path}; stop that launch or "
                "`fisheye serve`, or give this one another `history.path`"
            ) from None


def make_lock_name(lock_type: str, name: str | Path) -> str:
    """Return the name of a lock on `name`, which may exceed an address's 107 bytes."""
    return f"{lock_type}/{hashlib.sha256(os.fsencode(name)).hexdigest()}"


def make_topic_lock_name(owner_type: str, topic: str) -> str:
    """Return the name of a lock that holds only in this process's ROS domain."""
    return make_lock_name(f"{owner_type}/{_get_domain_id()}", topic)


def try_lock_name(stack: ExitStack, lock_name: str) -> bool:
    """Hold the lock until `stack` closes. Return False if it is already held."""
    lock = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    try:
        lock.bind(_ADDRESS_PREFIX + lock_name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


def is_locked(lock_name: str) -> bool:
    """Return whether any process holds the lock."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
        return client.connect_ex(_ADDRESS_PREFIX + lock_name) == 0


def _get_domain_id() -> str:
    return os.environ.get("ROS_DOMAIN_ID", "").strip().lstrip("0") or "0"
