"""The requests that list and edit a camera's corrections, and their result."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

NO_IMAGES_MESSAGE = (
    "its boxes come from an external detector, without the images that corrections need"
)

type Xywha = tuple[float, ...]  # as `Boxes.xywha`, but in image widths, whatever the resolution


class CorrectionAction(IntEnum):
    """What a request does. The values are those of EditCorrections.srv."""

    LIST = 0
    ADD_BOX = 1  # the box shows no person
    ADD_ALL = 2  # the room is empty
    REMOVE = 3
    REMOVE_ALL = 4


class CorrectionRequest(NamedTuple):
    """`ADD_BOX` uses `xywha`, and `REMOVE` uses `ids`."""

    action: CorrectionAction = CorrectionAction.LIST
    xywha: Xywha = (0.0,) * 5
    ids: tuple[str, ...] = ()


class CorrectionState(NamedTuple):
    """One corrected object. It `is_active` while it looks as it did at `timestamp`.

    The objects of one request share an `id`.
    """

    id: str
    timestamp: float
    xywha: Xywha
    is_active: bool


class CorrectionList(NamedTuple):
    """A camera's corrections. `file_error` says why its file cannot be used, if so."""

    corrections: list[CorrectionState]
    file_error: str = ""


# Sends a request to the named camera's detector. It is thread-safe, and raises InputError.
type CorrectionClient = Callable[[str, CorrectionRequest], CorrectionList]
