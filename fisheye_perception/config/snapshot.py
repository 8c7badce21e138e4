"""The configuration text that a launch shares with its nodes, whenever they start.

The snapshot is an unnamed file of the launch process, which the nodes open through /proc. Only
its owner can read it, no cleanup job can delete it, and its passwords end with the launch.
Each line is one JSON entry. Lines are only appended, so that no reader needs a lock.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

SNAPSHOT_VARIABLE = "FISHEYE_CONFIG_SNAPSHOT"
MEMORY_DIRECTORY = "/dev/shm"  # works on a full disk
# A node can outlive a killed launch, whose process id can then belong to another program.
_HEADER = b"fisheye_perception snapshot\n"

# The text that the launch validated, or the last edit that a node has applied.
Revision = Literal["launched", "applied"]


@contextmanager
def open_shared_file(content: bytes = _HEADER) -> Iterator[str]:
    """Yield the path by which this user's processes open a new unnamed file, an empty snapshot."""
    with tempfile.TemporaryFile(dir=MEMORY_DIRECTORY) as file:
        file.write(content)
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


def read_snapshot(path: Path, revision: Revision) -> str | None:
    """Return a revision of the file `path`, or None if there is none, as outside a launch."""
    prefix = _make_prefix(path, revision)
    for line in reversed(_read_lines()):
        if line.startswith(prefix):
            with suppress(ValueError):  # an incomplete line
                return str(json.loads(line.removeprefix(prefix)))
    return None


def write_snapshot(path: Path, revision: Revision, text: str) -> None:
    """Store a revision of the file `path`. Outside a launch, this does nothing."""
    if _read_lines() and read_snapshot(path, revision) != text:
        with suppress(OSError), Path(os.environ[SNAPSHOT_VARIABLE]).open("ab", 0) as file:
            file.write(b"\n" + _make_prefix(path, revision) + json.dumps(text).encode())


def _make_prefix(path: Path, revision: Revision) -> bytes:
    return json.dumps([str(path.absolute()), revision]).encode()


def _read_lines() -> list[bytes]:
    with suppress(KeyError, OSError), Path(os.environ[SNAPSHOT_VARIABLE]).open("rb") as file:
        if file.read(len(_HEADER)) == _HEADER:
            return file.read().split(b"\n")
    return []
