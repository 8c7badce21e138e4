"""Source URLs and the secrets in them: classification, `${NAME}` expansion and redaction.

Variables are expanded at the point of use, so only the host that needs a secret has to define it.
"""

import os
import re
from pathlib import Path
from urllib.parse import quote

from fisheye_perception.errors import InputError
from fisheye_perception.errors import redact_text as redact_text

STREAM_SCHEMES = ("rtsp", "rtsps", "http", "https")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
_PASSWORD = re.compile(
    r"""
    :(?!//).+@
    | (pass\w*|pwd|token|key|secret|auth)=[^&]
    | [^/]/[a-z0-9]{16,}  # an access token as a path segment
    """,
    re.IGNORECASE | re.VERBOSE,
)


def get_url_scheme(source: str) -> str | None:
    """Return the lowercase scheme of a URL, or None for a path."""
    match = _SCHEME.match(source)
    return match[1].lower() if match else None


def is_url(source: str) -> bool:
    """Return whether `source` is a URL, or starts with a variable that is assumed to hold one."""
    return get_url_scheme(source) is not None or source.startswith("${")


def is_device(source: str) -> bool:
    """Return whether `source` names a V4L2 device, connected or not."""
    return source.startswith(("/dev/video", "/dev/v4l/")) or Path(source).is_char_device()


def is_live(source: str) -> bool:
    """Return whether `source` is a stream or a device, as opposed to a recording."""
    return is_url(source) or is_device(source)


def redact_url(address: str) -> str:
    """Return only the scheme, host and port of a URL. Any other part of it can be a secret.

    The path of a file or a device is returned unchanged.
    """
    if is_url(address):
        return redact_text(re.sub(r"\s", "%20", address.strip()))
    return address if os.path.lexists(address) else redact_text(address)


def has_password(url: str) -> bool:
    """Return whether a URL appears to contain a literal password or access token."""
    return bool(_PASSWORD.search(_VARIABLE.sub("", url)))


def expand_variables(text: str) -> str:
    """Substitute each `${NAME}`, raising InputError if it is unset. Never log the result."""
    return _VARIABLE.sub(_require_variable, text)


def expand_url(url: str) -> str:
    """Like `expand_variables`, but percent-encode values in the credentials and the query."""

    def substitute_variable(match: re.Match[str]) -> str:
        prefix, suffix = url[: match.start()], url[match.end() :]
        is_query_value = "?" in prefix and prefix.endswith("=")
        if "://" in url and ("@" in suffix or is_query_value):
            return quote(_require_variable(match), safe="")
        return _require_variable(match)

    return _VARIABLE.sub(substitute_variable, url)


def find_unset_variables(text: str) -> list[str]:
    """Return the names of the variables in `text` that are unset or empty."""
    return [name for name in dict.fromkeys(_VARIABLE.findall(text)) if not _get_variable(name)]


def _get_variable(name: str) -> str:
    # An environment file with CRLF line endings leaves a carriage return on each value.
    return os.environ.get(name, "").rstrip("\r\n")


def _require_variable(match: re.Match[str]) -> str:
    if not (value := _get_variable(match[1])):
        raise InputError(f"the environment variable {match[1]} is not set")
    return value
