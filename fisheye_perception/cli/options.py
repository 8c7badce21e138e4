"""Options, argument parsing and signal handling that several commands share."""

import math
import signal
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from threading import Event
from typing import Annotated

from cyclopts import Parameter

from fisheye_perception.config.secrets import redact_url
from fisheye_perception.errors import InputError
from fisheye_perception.timing import MAX_RATE, MIN_RATE


def make_range_validator(minimum: float, maximum: float) -> Callable[[type, float | None], None]:
    """Return a Cyclopts validator for a number. NaN is in no range."""

    def validate_range(_: type, value: float | None) -> None:
        if value is not None and not minimum <= value <= maximum:
            raise ValueError(f"It must be from {minimum:g} to {maximum:g}.")

    return validate_range


OUTPUT = Parameter(name=["--output", "-o"])
FPS = Parameter(validator=make_range_validator(MIN_RATE, MAX_RATE))
Output = Annotated[Path, OUTPUT]
Fps = Annotated[float, FPS]
Score = Annotated[float, Parameter(validator=make_range_validator(0, 1))]
StepCount = Annotated[int, Parameter(validator=make_range_validator(1, 10**7))]
Duration = Annotated[
    float | None, Parameter(name="--seconds", validator=make_range_validator(0.001, math.inf))
]
Topics = Annotated[list[str] | None, Parameter(name="--topic")]


def parse_named_values(
    arguments: Iterable[str], value_name: str, allowed_names: Collection[str] | None = None
) -> dict[str, str]:
    """Parse one NAME=VALUE argument per camera. `value_name` stands for VALUE in an error."""
    values: dict[str, str] = {}
    for argument in arguments:
        name, _, value = argument.partition("=")
        is_allowed = name.isidentifier() if allowed_names is None else name in allowed_names
        if not value or not is_allowed or name in values:
            expected = "camera, with a NAME such as front_door"
            if allowed_names:
                expected = f"NAME of {', '.join(allowed_names)}"
            raise InputError(
                f"{redact_url(argument)!r}: give NAME={value_name}, once for each {expected}"
            )
        values[name] = value
    return values


def install_stop_handlers() -> Event:
    """Return an event that SIGINT, SIGTERM and SIGHUP set, instead of ending the process."""
    stop_event = Event()
    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal_numbers.append(signal.SIGHUP)
    for signal_number in signal_numbers:
        signal.signal(signal_number, lambda *_: stop_event.set())
    return stop_event
