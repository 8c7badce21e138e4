"""Calls cv_bridge in another interpreter, since Debian builds it only for its own Python.

Run as a script, this file serves the calls. Both ends exchange built-in types alone, because
their versions of NumPy and of the messages differ.
"""

import pickle
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np

IMAGE_FIELDS = ("height", "width", "encoding", "is_bigendian", "step", "format")
SYSTEM_PYTHON = ["/usr/bin/python3", "-I"]  # -I ignores this environment's PYTHONPATH


@contextmanager
def start_cv_bridge():
    """Yield `call(method_name, image_or_message, option)`, or None if cv_bridge is missing."""
    command = [sys.executable, "-P"] if find_spec("cv_bridge") else SYSTEM_PYTHON
    check = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('cv_bridge'))"
    try:
        subprocess.run([*command, "-c", check], check=True)
    except (OSError, subprocess.CalledProcessError):
        yield None
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, __file__], **pipes) as process:

        def call(method_name, value, option):
            _send(process.stdin, (method_name, _pack(value), option))
            return _unpack(pickle.load(process.stdout))

        yield call


def _send(stream, value):
    pickle.dump(value, stream, protocol=4)
    stream.flush()


def _pack(value):
    if isinstance(value, np.ndarray):
        return value.tobytes(), value.dtype.str, value.shape
    fields = {name: getattr(value, name) for name in IMAGE_FIELDS if hasattr(value, name)}
    return fields | {"data": bytes(value.data)}


def _unpack(value):
    from sensor_msgs.msg import CompressedImage, Image

    if isinstance(value, tuple):
        data, dtype, shape = value
        return np.frombuffer(data, dtype).reshape(shape).copy()
    return (Image if "encoding" in value else CompressedImage)(**value)


def _serve():
    from cv_bridge import CvBridge

    while sys.stdin.buffer.peek():
        method_name, value, option = pickle.load(sys.stdin.buffer)
        _send(sys.stdout.buffer, _pack(getattr(CvBridge(), method_name)(_unpack(value), option)))


if __name__ == "__main__":
    _serve()
