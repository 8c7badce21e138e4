"""What a process runs with: the processor, the shipped model files and process-wide settings."""

import ctypes
import gc
import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

_CPU_INFO_PATH = Path("/proc/cpuinfo")
_M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
_M_MMAP_THRESHOLD = -3

MODEL_DIRECTORY = Path(__file__).parent / "models"
PARAMETERS_PATH = MODEL_DIRECTORY / "parameters.json"


def get_cpu_count() -> int:
    """Return the number of cores that this process may run on."""
    get_affinity = getattr(os, "sched_getaffinity", None)
    return len(get_affinity(0)) if get_affinity else os.cpu_count() or 1


@cache
def has_cpu_flag(name: str) -> bool:
    """Return whether any of the processor's flags contains `name`."""
    return _CPU_INFO_PATH.exists() and name in _CPU_INFO_PATH.read_text()


def configure_process() -> None:
    """Apply process-wide settings. An entry point calls this before it imports NumPy."""
    # The matrices are small, and BLAS's idle threads spin on the cores that the model needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Reuse the memory of freed images: new pages can cost more than decoding an image.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


@contextmanager
def freeze_gc() -> Iterator[None]:
    """Exempt the objects that exist after the block, such as imports, from garbage collection."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@cache
def load_parameters(section: str) -> dict[str, float]:
    """Return one section of `PARAMETERS_PATH`, which tools/refit.py fits to the shipped weights."""
    return json.loads(PARAMETERS_PATH.read_text(encoding="utf-8"))[section]
