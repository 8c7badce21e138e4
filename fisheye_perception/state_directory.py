"""The user's state directory: files that cannot be beside a room file, and links to those that are.

The links let a room file that was moved to another directory find the files that it left behind.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from fisheye_perception.files import PRIVATE_DIRECTORY_MODE

_LINK_SUFFIX = ".link"


def get_state_directory() -> Path:
    """Return the directory, which may not exist."""
    # Unlike Path.expanduser, this does not raise for a user without a home directory.
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    return Path(state_home, "fisheye_perception")


def get_state_path(path: Path, suffix: str = "") -> Path:
    """Return the path in the state directory that corresponds to `path`."""
    digest = hashlib.sha256(os.fsencode(path.parent.resolve())).hexdigest()[:16]
    return get_state_directory() / f"{digest}.{path.name}{suffix}"


def create_state_directory() -> None:
    """Create the directory for its owner alone, or raise OSError."""
    get_state_directory().mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)


def register_file(path: Path) -> None:
    """Add `path` to `list_registered_files` if possible, and delete the links to missing files."""
    with suppress(OSError):
        create_state_directory()
        for link in get_state_directory().glob(f"*{_LINK_SUFFIX}"):
            if not os.path.exists(link):  # noqa: PTH110
                link.unlink(missing_ok=True)
        get_state_path(path, _LINK_SUFFIX).symlink_to(path.parent.resolve() / path.name)


def unregister_file(path: Path) -> None:
    """Remove `path` from `list_registered_files` if possible."""
    with suppress(OSError):
        get_state_path(path, _LINK_SUFFIX).unlink()


def list_registered_files() -> list[Path]:
    """Return the registered files that exist and are readable."""
    paths = []
    with suppress(OSError):
        for link in get_state_directory().glob(f"*{_LINK_SUFFIX}"):
            if os.access(link, os.R_OK):
                paths.append(link.readlink())
    return paths
