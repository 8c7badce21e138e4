"""The nodes. Each converts messages, calls one stage of the pipeline, and publishes."""

import signal
from contextlib import AbstractContextManager

from fisheye_perception.runtime import configure_process, freeze_gc


def prepare_process() -> AbstractContextManager[None]:
    """Return the context in which an executable imports its node, and with it NumPy."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback for Ctrl-C during the imports
    configure_process()
    return freeze_gc()
