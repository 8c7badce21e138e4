import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

NOBODY_UID = 65534


@contextmanager
def unprivileged_directory():
    """Yield a temporary directory. Root ignores permissions, so it runs as `nobody` meanwhile."""
    is_root = os.getuid() == 0
    if is_root:
        os.setresuid(NOBODY_UID, NOBODY_UID, 0)
    try:
        with tempfile.TemporaryDirectory(dir="/tmp") as directory:
            yield Path(directory)
    finally:
        if is_root:
            os.setresuid(0, 0, 0)
