"""The ROS namespace that a room or a building runs under: `/site`, or empty for the root."""

import re
from collections.abc import Iterable
from pathlib import Path

from fisheye_perception.errors import InputError

_NAMESPACE_PATTERN = re.compile(r"(/[A-Za-z_]\w*)*", re.ASCII)


def normalize_namespace(namespace: str) -> str:
    """Return `namespace` with a leading and no trailing slash. Raise InputError if invalid."""
    normalized = f"/{namespace.removeprefix('/')}".removesuffix("/")
    if not _NAMESPACE_PATTERN.fullmatch(normalized):
        raise InputError(
            f"the namespace is {namespace!r}; expected names of ASCII letters, digits and "
            "underscores that start with no digit, as in /site/floor_2"
        )
    return normalized


def get_parent_namespace(node_namespace: str, own_names: Iterable[str]) -> str:
    """Return a node's namespace without the first of `own_names` that it ends in.

    A launch puts a node in `/site/room`, and a user may put it in `/site`. Both mean `/site`.
    """
    name = next((name for name in own_names if node_namespace.endswith(f"/{name}")), "")
    return node_namespace.removesuffix(f"/{name}")


def qualify_path(path: str, namespace: str) -> str:
    """Insert a namespace before the extension: `/site/a` turns `h.db` into `h.site.a.db`."""
    suffix = Path(path).suffix
    return path.removesuffix(suffix) + namespace.replace("/", ".") + suffix
