"""Counts and locates people from ceiling fisheye cameras.

The names in `__all__` are the public interface. Each is imported on first use, because every node
and every subscriber to the messages imports this module.
"""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING

# A checkout on sys.path would otherwise hide the messages that colcon generates in `.msg`.
__path__ = extend_path(__path__, __name__)
__version__ = "0.6.0"
__all__ = [
    "Boxes",
    "DeskState",
    "Detector",
    "Fault",
    "FaultCode",
    "FusionResult",
    "InputError",
    "LineTotals",
    "Occupancy",
    "Person",
    "Pipeline",
    "RoomConfig",
    "RoomResult",
    "Status",
    "Tracker",
    "ZoneState",
    "count_people",
    "load_room_config",
]

if TYPE_CHECKING:
    from fisheye_perception.api import Detector, Pipeline, Tracker, count_people, load_room_config
    from fisheye_perception.config.room import RoomConfig
    from fisheye_perception.errors import InputError
    from fisheye_perception.faults import Fault, FaultCode
    from fisheye_perception.types import (
        Boxes,
        DeskState,
        FusionResult,
        LineTotals,
        Occupancy,
        Person,
        RoomResult,
        Status,
        ZoneState,
    )
else:  # a type checker that saw `__getattr__` would accept any misspelled name

    def __getattr__(name: str) -> object:
        if name in __all__:
            for module_name in ("errors", "faults", "types", "api"):  # the lightest first
                if value := getattr(import_module(f"{__name__}.{module_name}"), name, None):
                    globals()[name] = value
                    return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
