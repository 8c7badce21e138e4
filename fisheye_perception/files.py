"""File utilities: limited reads, atomic writes, permissions, path checks and natural sorting."""

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from fisheye_perception.errors import InputError

PRIVATE_FILE_MODE = 0o600
PRIVATE_DIRECTORY_MODE = 0o700
_CHUNK_BYTES = 2**20
_STANDARD_DESCRIPTORS = {"/dev/stdout": 1, "/dev/stderr": 2}


def read_bytes_limited(path: Path, max_bytes: int) -> bytes:
    """Read a file. Raise InputError if it is unreadable or larger than `max_bytes`."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            chunks = [file.read(size)] if size <= max_bytes else []
            # A pipe or a device reports no size, and may never end.
            while size <= max_bytes and (chunk := file.read(_CHUNK_BYTES)):
                chunks.append(chunk)
                size += len(chunk)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if size > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes // 2**20} MB")
    return b"".join(chunks)


def read_file_version(path: Path) -> tuple[int, ...]:
    """Return a value that changes when a file is modified or replaced; empty if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_mtime_ns, status.st_size


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or /dev/stdout, which must not be replaced."""
    return _get_descriptor(path) is not None or (path.exists() and not path.is_file())


def open_text_output(path: Path) -> TextIO:
    """Open a UTF-8 file or a stream for writing, and create its parent directories."""
    descriptor = _get_descriptor(path)
    if descriptor is not None:
        # Opening it by name would truncate a log that the shell has opened for appending.
        return os.fdopen(os.dup(descriptor), "w", encoding="utf-8", newline="")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("w", encoding="utf-8", newline="")


def _get_descriptor(path: Path) -> int | None:
    match = re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]{1,9})", str(path))
    return int(match[1]) if match else _STANDARD_DESCRIPTORS.get(str(path))


@contextmanager
def write_atomically(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield a temporary file that replaces `path` if the block succeeds.

    It is created on entry, so that an unwritable `path` fails before the work is done.
    """
    if path.is_dir():
        raise InputError(f"{path}: is a directory; expected a file")
    if _get_descriptor(path) is not None and path.is_file():  # the shell's `>` or `>>`
        with tempfile.TemporaryDirectory() as directory, open_text_output(path) as stream:
            (temporary_path := Path(directory, path.name)).touch()
            yield temporary_path
            with temporary_path.open("rb") as file:
                shutil.copyfileobj(file, stream.buffer)
        return
    if is_stream(path):
        yield path
        return
    target = path.resolve()
    temporary_path = target.with_name(f".{os.getpid()}.{target.name}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch(mode)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error
    try:
        yield temporary_path
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a case-insensitive sort key that orders 9 before 10."""
    tokens = re.split(r"(\d+)", name.casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def list_visible_files(paths: Iterable[Path]) -> list[Path]:
    """Return `paths` in natural order, without hidden files."""
    visible_paths = [path for path in paths if not path.name.startswith(".")]
    return sorted(visible_paths, key=lambda path: get_natural_sort_key(str(path)))


def check_output_paths(inputs: Iterable[str | Path | None], outputs: Iterable[Path | None]) -> None:
    """Raise InputError if an output path equals an input path or another output path."""
    used_paths = {Path(path).resolve() for path in inputs if path}
    for output in filter(None, outputs):
        if output.resolve() in used_paths:
            raise InputError(f"{output}: this command already uses that path; choose another")
        used_paths.add(output.resolve())


def list_bag_paths(bag: Path | None) -> list[Path]:
    """Return the path of a bag and of its storage files, for `check_output_paths`."""
    if not bag:
        return []
    directory = bag.parent if bag.name == "metadata.yaml" else bag
    patterns = ("metadata.yaml", "*.mcap*", "*.db3*")
    return [bag, *(file for pattern in patterns for file in directory.glob(pattern))]


def restrict_to_owner(path: Path) -> None:
    """Remove the group's and others' permissions from a regular file or a directory.

    A missing path, another user's file and a file system without permissions are ignored.
    """
    with suppress(OSError):
        mode = path.stat().st_mode
        if mode & 0o077 and (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            path.chmod(stat.S_IMODE(mode) & ~0o077)


def copy_permissions(original: Path, copy: Path) -> None:
    """Copy the group, owner and mode. The group is first, so that no other one gains access."""
    metadata = original.stat()
    try:
        os.chown(copy, -1, metadata.st_gid)
    except OSError:
        has_group_permissions = (metadata.st_mode >> 3) & 0o7 != metadata.st_mode & 0o7
        if has_group_permissions and metadata.st_gid != copy.stat().st_gid:
            raise InputError(f"{original}: cannot be saved by a user outside its group") from None
    with suppress(OSError):  # only root can change the owner
        os.chown(copy, metadata.st_uid, -1)
    with suppress(OSError):  # the ACL inherited from the directory
        os.removexattr(copy, "system.posix_acl_access")
    with suppress(OSError):  # not every file system has permissions
        shutil.copystat(original, copy)
