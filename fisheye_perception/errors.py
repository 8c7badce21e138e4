"""The one exception that users see without a traceback, and the redaction of its message."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError
    from pydantic_core import ErrorDetails

_URL_IN_TEXT = re.compile(
    r"""
    (?:
        (?<![A-Za-z0-9+.-])(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*)://
        | (?P<path_scheme>(?i:rtsps?|https?|mqtts?)):/  # pathlib collapses the two slashes
        | (?<![^\s'"`/=])(?=
            (?!\d)[^\s:/'"`=]+:\S{0,500}@  # without a scheme: user:password@host
            | [\w-]+(?:\.[\w-]+)+:\d+[/?]  # host:port/path
            | \$\{\w+\}[/?]
        )
    )
    (?P<rest>(?:.{0,500}@)?\S*?)  # a password may contain spaces
    (?=[:,;.'"`)]{0,4}(?:\s|$))
    """,
    re.VERBOSE,
)
_AUTHORITY = re.compile(
    r"(?:[^/?#]*@)?"
    r"(?P<host>(?:[\w.${}-]+|\[[\w:.%]+\])(?::(?:\d{1,5}|\$\{\w+\}))?)"
    r"(?:[/?#][^@]*)?"
)


class InputError(Exception):
    """A file, argument or message from the user is invalid. The message names it.

    The message passes through `redact_text`, since any argument or key can be a misplaced URL.
    """

    def __init__(self, message: str) -> None:
        super().__init__(redact_text(message))


def redact_text(text: str) -> str:
    """Reduce each URL in a message to its scheme, host and port."""
    return _URL_IN_TEXT.sub(_format_origin, text)


def _format_origin(url: re.Match[str]) -> str:
    scheme = url["scheme"] or url["path_scheme"]
    # An `@` after a `/` leaves it ambiguous whether the text before it is a host or a password.
    authority = _AUTHORITY.fullmatch(url["rest"])
    host = authority["host"] if authority else "***" if url["rest"] else ""
    return f"{scheme}://{host}" if scheme else host


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Prefix an InputError with the file or key that caused it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {error}") from None


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import of an optional library to an InputError that names `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{error.name} is not installed: put FISHEYE_EXTRAS={extra} before ./run once, "
            f"or install the package's `{extra}` extra"
        ) from error


def make_missing_ros_error(feature: str, error: ImportError, alternative: str = "") -> InputError:
    """Return the error for a `feature` that needs ROS. `alternative` works without it."""
    message = f"{feature} needs ROS, and {error.name} is not installed. Put ./run before it"
    return InputError(f"{message}, or {alternative}" if alternative else message)


def format_validation_error(error: "ValidationError") -> str:
    """Return the first error as `key.path: cause`, without the value, which may be a password."""
    # A misspelled key is also a missing key, and the misspelling is the cause.
    first = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    return format_error_details(first)


def format_error_details(details: "ErrorDetails") -> str:
    """Return one entry of a ValidationError as `key.path: cause`."""
    limits = details.get("ctx", {})
    cause = {
        "too_long": f"has too many entries; give at most {limits.get('max_length')}",
        "too_short": f"has too few entries; give at least {limits.get('min_length')}",
        "extra_forbidden": "unknown key",
        "missing": "is required",
        "model_type": "should hold keys and values",
        "dict_type": "should hold keys and values",
    }.get(details["type"], details["msg"].removeprefix("Value error, "))
    key_path = ".".join(str(part) for part in details["loc"] if part != "[key]")
    return f"{key_path}: {cause}" if key_path else cause
