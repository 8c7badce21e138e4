"""`fisheye serve`."""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from fisheye_perception.cli.options import install_stop_handlers
from fisheye_perception.serve.supervisor import serve_file


class _LevelFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return prefix + super().format(record)


def serve(
    room_or_building: Path,
    /,
    *,
    heartbeat: Annotated[Path | None, Parameter(env_var="FISHEYE_HEARTBEAT")] = None,
) -> None:
    """Run a room or a building, with its dashboard and outputs, without ROS. Ctrl-C ends it.

    Parameters
    ----------
    room_or_building
        A room file, or a building file.
    heartbeat
        Touch this file while a room's pipeline runs, for a container's health check.
    """
    os.umask(0o077)  # for every file that a room stores
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_LevelFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("fisheye_perception.serve").setLevel(logging.INFO)
    logging.getLogger("waitress").setLevel(logging.ERROR)  # it lists idle threads at the exit
    serve_file(room_or_building.absolute(), install_stop_handlers(), heartbeat)
