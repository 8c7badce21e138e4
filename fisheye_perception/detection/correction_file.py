"""The file that keeps one camera's corrections across restarts. It holds no image."""

import hashlib
import os
import time
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fisheye_perception.config.room import RoomConfig
from fisheye_perception.detection.descriptor import DESCRIPTOR_LENGTH
from fisheye_perception.errors import InputError
from fisheye_perception.files import PRIVATE_FILE_MODE, read_bytes_limited, write_atomically
from fisheye_perception.state_directory import create_state_directory, get_state_directory

MAX_CORRECTIONS = 500  # of one camera
MAX_FILE_BYTES = 2**20
MAX_COORDINATE = 100  # image widths

CorrectionId = Annotated[str, Field(pattern="^[0-9a-f]{1,32}$")]
_Coordinate = Annotated[float, Field(ge=0, le=MAX_COORDINATE)]
_Side = Annotated[float, Field(gt=0, le=MAX_COORDINATE)]


class Correction(BaseModel):
    """An object that is not a person. `CorrectionState` describes the fields that it shares."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    id: CorrectionId
    timestamp: float
    xywha: tuple[_Coordinate, _Coordinate, _Side, _Side, float]
    descriptor: str = Field(pattern=f"^[0-9a-f]{{{2 * DESCRIPTOR_LENGTH}}}$")  # hexadecimal


class _Document(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1]
    corrections: list[Correction] = Field(max_length=MAX_CORRECTIONS)


def get_corrections_path(room: RoomConfig, camera_name: str) -> Path:
    """Return the file, which depends only on names, so that a camera's address may change."""
    digest = hashlib.sha256(room.qualified_name.encode()).hexdigest()[:16]
    return get_state_directory() / f"{camera_name}.{digest}.corrections.json"


def load_corrections(path: Path) -> list[Correction]:
    """Return the corrections; none if the file is absent. Raises InputError if it is invalid."""
    if not os.path.lexists(path):
        return []
    try:
        return _Document.model_validate_json(read_bytes_limited(path, MAX_FILE_BYTES)).corrections
    except ValidationError as error:
        # Another version also has other keys, so its number is the cause to report.
        cause = min(error.errors(), key=lambda entry: entry["loc"] != ("version",))
        key = ".".join(map(str, cause["loc"]))
        raise InputError(": ".join(filter(None, [str(path), key, cause["msg"]]))) from None


def save_corrections(path: Path, corrections: list[Correction]) -> None:
    """Replace the file by one that only its owner can read, or raise InputError."""
    if len(corrections) > MAX_CORRECTIONS:
        raise InputError(
            f"the camera would have {len(corrections)} corrections, more than the limit of "
            f"{MAX_CORRECTIONS}; undo some first"
        )
    try:
        create_state_directory()
        with (
            write_atomically(path, PRIVATE_FILE_MODE) as temporary_path,
            temporary_path.open("w") as file,
        ):
            file.write(_Document(version=1, corrections=corrections).model_dump_json())
            file.flush()
            os.fsync(file.fileno())  # a power failure must not leave an empty file
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from error


def rename_invalid_file(path: Path) -> None:
    """Keep the file under another name, or raise InputError."""
    try:
        path.rename(f"{path}.{time.time_ns()}.invalid")
    except OSError as error:
        raise InputError(f"{path}: cannot be renamed: {error.strerror}") from error
