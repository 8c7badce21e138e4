"""Small JSON files beside a history, which a lock on the database does not affect.

If the history's directory is read-only, they are in the user's state directory.
"""

import errno
import os
from contextlib import suppress
from pathlib import Path

from fisheye_perception.errors import InputError
from fisheye_perception.files import PRIVATE_FILE_MODE, write_atomically
from fisheye_perception.history.database import HistoryError, convert_storage_errors
from fisheye_perception.state_directory import create_state_directory, get_state_path

RESERVED_BYTES = 4096  # of padding, into which the content can grow on a full disk
_READ_ONLY_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS)


def write_sidecar(history_path: Path, suffix: str, content: bytes) -> None:
    """Save `content` durably, or raise HistoryError."""
    path, fallback_path = get_sidecar_paths(history_path, suffix)
    with convert_storage_errors(path):
        if history_path.exists() and not history_path.is_file():
            raise HistoryError(history_path, "is not a regular file")
        try:
            _replace_file(path, content)
        except OSError as error:
            if error.errno not in _READ_ONLY_ERRORS:
                raise
            create_state_directory()
            _replace_file(fallback_path, content)
        else:
            with suppress(OSError):
                fallback_path.unlink()


def get_sidecar_paths(history_path: Path, suffix: str) -> tuple[Path, Path]:
    """Return the path beside the history, and the fallback in the state directory."""
    return Path(f"{history_path}{suffix}"), get_state_path(history_path, suffix)


def _replace_file(path: Path, content: bytes) -> None:
    try:
        with write_atomically(path, PRIVATE_FILE_MODE) as temporary_path:
            _overwrite_file(temporary_path, content + b" " * RESERVED_BYTES)
    except (OSError, InputError) as error:
        if not path.exists():
            raise error.__cause__ or error from None
        size = path.stat().st_size
        with path.open("ab") as file:  # if the disk is full, this fails before any content is lost
            file.write(b" " * (len(content) - size))
        _overwrite_file(path, content.ljust(size))  # needs no new block


def _overwrite_file(path: Path, content: bytes) -> None:
    with path.open("r+b") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
