"""Each process pays for its own imports, in memory that no other process shares."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "unused_libraries"),
    [
        ("launch.actions", {"numpy", "cv2", "pydantic", "scipy"}),
        ("nodes.detector", {"scipy", "av", "torch"}),
        ("nodes.dashboard", {"scipy", "av", "onnxruntime"}),
    ],
)
def test_process_does_not_import_unused_libraries(module, unused_libraries):
    program = f"import sys, fisheye_perception.ros.{module}; print(*sys.modules)"

    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert unused_libraries.isdisjoint(modules)
