"""The marker file that keeps a room paused across launches, and requests to follow it."""

import logging
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from fisheye_perception import state_directory
from fisheye_perception.errors import InputError
from fisheye_perception.faults import Fault, FaultCode
from fisheye_perception.files import PRIVATE_FILE_MODE
from fisheye_perception.live.locks import is_locked, make_lock_name, try_lock_name

REQUEST_TIMEOUT_SECONDS = 10.0
_POLL_INTERVAL_SECONDS = 0.05
_STATE_NAMES = {False: "counting", True: "paused"}

log = logging.getLogger(__name__)


class PauseMarker:
    """A file beside the room file or, if that directory is read-only, in the user's state.

    It is named after the room, so it outlasts renaming the room file and changing the ROS domain.
    It contains the room file's name, by which a file that was moved to another directory finds it.
    `room_name` is the qualified name, so each namespace has its own pause.
    """

    def __init__(self, config_path: Path, room_name: str) -> None:
        self._config_path = config_path.resolve()
        self._path = self._config_path.with_name(f".{room_name.replace('/', '.')}.paused")
        self._paths = self._path, state_directory.get_state_path(self._path)

    def exists(self) -> bool:
        """Return whether the room is paused."""
        return any(map(os.path.exists, self._paths)) or bool(self._find_orphans())

    def store(self, is_paused: bool) -> None:
        """Create or remove the marker. Raise InputError if that is impossible."""
        if is_paused:
            self._create_marker()
        else:
            for path in self._paths:
                with suppress(OSError):
                    path.unlink()
            # An orphan stays in its directory, where a renamed room file may still need it.
            for path in self._find_orphans():
                state_directory.unregister_file(path)
        if self.exists() != is_paused:
            action = "create" if is_paused else "remove"
            raise InputError(f"cannot {action} {' or '.join(map(str, self._paths))}")

    def get_lock_name(self, lock_type: str) -> str:
        """Return the name of a lock that belongs to this marker."""
        return make_lock_name(lock_type, self._path)

    def _create_marker(self) -> None:
        with suppress(OSError):
            state_directory.create_state_directory()
        for path in self._paths:
            with suppress(OSError):
                path.touch(PRIVATE_FILE_MODE)
                path.write_bytes(os.fsencode(self._config_path.name))
            if os.path.exists(path):  # noqa: PTH110
                break
        state_directory.register_file(self._path)

    def _find_orphans(self) -> list[Path]:
        """Return this room's markers in directories that lack its room file."""
        file_name = self._config_path.name
        orphans = []
        for path in state_directory.list_registered_files():
            with suppress(OSError):
                is_orphan = path.name == self._path.name and not path.with_name(file_name).exists()
                if is_orphan and path.read_bytes() == os.fsencode(file_name):
                    orphans.append(path)
        return orphans


class PauseStore:
    """Stores the pause of the process that counts a room, and shows it as a lock."""

    def __init__(self, marker: PauseMarker) -> None:
        self._marker = marker
        self._state_lock = ExitStack()
        self._is_paused: bool | None = None
        self.fault: Fault | None = None

    def store(self, is_paused: bool) -> None:
        """Record that the room has this state. A storage error becomes `fault`."""
        self.fault = None
        try:
            self._marker.store(is_paused)
        except InputError as error:
            message = f"the next launch will {'not ' if is_paused else ''}start paused"
            self.fault = Fault(FaultCode.OUTPUT_ERROR, message, detail=str(error))
            log.error("%s", self.fault)
        self._is_paused = is_paused
        self._state_lock.close()
        try_lock_name(self._state_lock, self._marker.get_lock_name(_STATE_NAMES[is_paused]))

    def read_request(self) -> bool | None:
        """Return the state that `request_pause` is waiting for, or None if there is no change.

        A marker that disappears by itself, as when its directory is replaced, resumes nothing.
        """
        if not is_locked(self._marker.get_lock_name("request")):
            return None
        is_paused = self._marker.exists()
        return None if is_paused == self._is_paused else is_paused

    def close(self) -> None:
        """Release the lock."""
        self._state_lock.close()


def request_pause(
    marker: PauseMarker, is_paused: bool, timeout: float = REQUEST_TIMEOUT_SECONDS
) -> bool:
    """Store the state, wait until a running room has it, and return whether the room is running.

    Any user can take a lock, so the request only makes the room read the marker, which file
    permissions protect. Raises InputError if the room has not followed after `timeout` seconds.
    """
    is_running = any(is_locked(marker.get_lock_name(name)) for name in _STATE_NAMES.values())
    marker.store(is_paused)
    previous_state = _STATE_NAMES[not is_paused]
    deadline = time.monotonic() + timeout
    with ExitStack() as stack:
        while is_locked(marker.get_lock_name(previous_state)):
            if time.monotonic() > deadline:
                raise InputError(
                    f"the room is still {previous_state} after {timeout:g} s; run this command as "
                    "the user who runs the room, with the same XDG_STATE_HOME, or see its log"
                )
            try_lock_name(stack, marker.get_lock_name("request"))
            time.sleep(_POLL_INTERVAL_SECONDS)
    return is_running
