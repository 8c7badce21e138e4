"""Runs a model file through ONNX Runtime."""

import os
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import cv2

from fisheye_perception.errors import InputError
from fisheye_perception.runtime import get_cpu_count, has_cpu_flag
from fisheye_perception.types import Array

FORMAT_KEY = "fisheye_perception_format"
REDUCED_RANGE_KEY = "fisheye_perception_reduced_range"  # present if the weights have 7 bits
INPUT_NAME = "pictures"  # stored in the model files
COMPACT_FORMAT = "1"
RAPID_FORMAT = "rapid-1"
ULTRALYTICS_FORMAT = "ultralytics"  # recognized by its metadata, and run by `YoloNetwork`


@cache
def import_onnxruntime() -> ModuleType:
    """Import ONNX Runtime without telemetry, and with a smaller memory arena."""
    # Otherwise its import stores an id of this machine, and reports to its vendor.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    # The default arena doubles whenever it is full, which wastes 40 MB in every detector.
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    arena_config = onnxruntime.OrtArenaCfg({"arena_extend_strategy": 1})
    onnxruntime.create_and_register_allocator(memory, arena_config)
    return onnxruntime


class OnnxEngine:
    """One loaded model. `thread_count` of 0 means every core that this process may use."""

    def __init__(self, path: Path, thread_count: int = 0) -> None:
        self.session = _create_session(path, thread_count)
        metadata = self.session.get_modelmeta().custom_metadata_map
        is_ultralytics = "task" in metadata and "names" in metadata
        self.format = ULTRALYTICS_FORMAT if is_ultralytics else metadata.get(FORMAT_KEY)
        if not is_ultralytics and self.format not in (COMPACT_FORMAT, RAPID_FORMAT):
            raise InputError(
                f"{path}: not a model from this release's `fisheye train` or `export`, "
                "nor an Ultralytics export with the metadata `task` and `names`"
            )
        # Without VNNI the fast sums overflow with 8-bit weights. The safe ones are slower.
        may_overflow = self.format != RAPID_FORMAT and REDUCED_RANGE_KEY not in metadata
        if may_overflow and not has_cpu_flag("_vnni"):
            self.session = _create_session(path, thread_count, prevents_overflow=True)
        self._is_bgra = self.session.get_inputs()[0].shape[-1] == 4

    def __call__(self, image: Array) -> Array:
        """Return the network's output for one image."""
        if self._is_bgra:
            image = cv2.cvtColor(image, cv2.COLOR_BGR2BGRA)
        return self.session.run(None, {INPUT_NAME: image[None]})[0][0]


def _create_session(path: Path, thread_count: int, prevents_overflow: bool = False) -> Any:  # noqa: ANN401
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count or get_cpu_count()
    options.log_severity_level = 4  # errors are reported once, as exceptions
    options.enable_mem_pattern = False  # it doubles the memory, and is no faster
    options.add_session_config_entry("session.use_env_allocators", "1")
    # On busy cores, threads that spin while they wait for each other double the CPU time.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.x64quantprecision", str(int(prevents_overflow)))
    try:
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no narrower base class
        cause = " ".join(str(error).rpartition(" failed:")[2].split())
        raise InputError(f"{path}: not a readable ONNX model ({cause})") from error
