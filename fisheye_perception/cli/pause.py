"""`fisheye pause` and `fisheye resume`."""

from pathlib import Path

from fisheye_perception.config.building import is_building_file, load_building_config
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.errors import InputError
from fisheye_perception.live.pause import PauseMarker, request_pause


def pause(room_or_building: Path, /, *, namespace: str = "") -> None:
    """Stop counting and disconnect the cameras, until `resume`. A restart keeps the pause.

    Parameters
    ----------
    room_or_building
        The room file or building file that is served or launched on this machine.
    namespace
        The ROS namespace, if the launch has one.
    """
    _set_paused(room_or_building, namespace, True)


def resume(room_or_building: Path, /, *, namespace: str = "") -> None:
    """End a pause.

    Parameters
    ----------
    room_or_building
        The room file or building file that is served or launched on this machine.
    namespace
        The ROS namespace, if the launch has one.
    """
    _set_paused(room_or_building, namespace, False)


def _set_paused(path: Path, namespace: str, is_paused: bool) -> None:
    """A room that fails does not keep the others from following."""
    if is_building_file(path):
        building = load_building_config(path)
        rooms, error_messages = building.rooms, list(building.errors.values())
    else:
        rooms, error_messages = {path: load_room_config(path)}, []
    state = "paused" if is_paused else "resumed"
    for room_path, room in rooms.items():
        name = room.with_namespace(namespace).qualified_name
        try:
            is_running = request_pause(PauseMarker(room_path, name), is_paused)
        except InputError as error:
            error_messages.append(f"{name}: {error}")
        else:
            note = "" if is_running else " from its next start; it is not running here"
            print(f"{name}: {state}{note}")
    if error_messages:
        raise InputError("; ".join(error_messages))
