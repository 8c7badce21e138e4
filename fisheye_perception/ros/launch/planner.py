"""Runs a function of `plan.py` in a new interpreter.

The launch process must not retain the plan's imports, model or DDS participant. It can have
threads, so a fork could deadlock; multiprocessing's other start methods would run `ros2` again.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

from fisheye_perception.config.snapshot import SNAPSHOT_VARIABLE, open_shared_file
from fisheye_perception.errors import InputError
from fisheye_perception.ros.launch.node_spec import NodeSpec
from fisheye_perception.ros.nodes import prepare_process


def run_plan(snapshot_path: str, plan_name: str, *args: Any, **kwargs: Any) -> list[NodeSpec]:  # noqa: ANN401
    """Return the result of the function `plan_name`, or raise its InputError."""
    # A file carries the call and then the result, since libraries print to standard output.
    with open_shared_file(pickle.dumps((plan_name, args, kwargs))) as path:
        command = [sys.executable, "-P", "-m", __name__, path]  # -P: never import from the cwd
        subprocess.run(command, env=os.environ | {SNAPSHOT_VARIABLE: snapshot_path}, check=True)
        result: list[NodeSpec] | InputError = pickle.loads(Path(path).read_bytes())
    if isinstance(result, InputError):
        raise result
    return result


def _serve_call(path: Path) -> None:
    with prepare_process():
        from fisheye_perception.ros.launch import plan

    plan_name, args, kwargs = pickle.loads(path.read_bytes())
    try:
        result = getattr(plan, plan_name)(*args, **kwargs)
    except InputError as error:
        result = error
    path.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _serve_call(Path(sys.argv[1]))
