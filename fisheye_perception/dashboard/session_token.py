"""The token that protects images and edits when the room file has no `dashboard.token`.

It is passed in the environment, which other users cannot read, unlike arguments and parameters.
"""

import os
import secrets
import stat
from typing import TextIO

TOKEN_VARIABLE = "FISHEYE_SESSION_TOKEN"  # set by a launch, so that a respawn keeps the token
TOKEN_BYTES = 16


def generate_token() -> str:
    """Return a random token that needs no escaping in a URL."""
    return secrets.token_hex(TOKEN_BYTES)


def make_stream_private(stream: TextIO) -> bool:
    """Restrict `stream` to its owner if it is a file. Return False if others can still read it."""
    try:
        mode = os.fstat(stream.fileno()).st_mode
    except (OSError, ValueError):  # an in-memory or closed stream
        return True
    if not (stat.S_ISREG(mode) and mode & (stat.S_IRGRP | stat.S_IROTH)):
        return True
    try:
        os.fchmod(stream.fileno(), mode & stat.S_IRWXU)
    except OSError:
        return False
    # Some file systems ignore the mode without an error.
    return not os.fstat(stream.fileno()).st_mode & stat.S_IROTH
