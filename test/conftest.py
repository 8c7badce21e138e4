import os
import signal
from pathlib import Path

from support.domains import reserve_domain_id

# Set before any node starts: one domain per pytest process, and no traffic beyond this machine.
os.environ["ROS_DOMAIN_ID"] = str(reserve_domain_id())
os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
os.environ["ROS_PYTHON_CHECK_FIELDS"] = "1"
os.environ.pop("ROS_STATIC_PEERS", None)
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as in every entry point
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pytest
from support.common import DEMO_DIRECTORY, read_demo_images, save_random_rapid

from fisheye_perception.config.loader import load_room_config
from fisheye_perception.config.room import ModelConfig
from fisheye_perception.detection import onnx_engine
from fisheye_perception.detection.registry import load_model
from fisheye_perception.runtime import get_cpu_count

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="The seed of the `rng` fixture.")


def pytest_xdist_auto_num_workers(config):
    """Named files run in this process. Directories often wait, so they get a spare worker."""
    has_only_directories = all(Path(path).is_dir() for path in config.option.file_or_dir)
    return min(get_cpu_count() + 1, 8) if has_only_directories else 0


@pytest.fixture(scope="session", autouse=True)
def _limit_inference_threads(worker_id):
    """The workers already occupy the cores, and a model's threads spin while they wait."""
    with pytest.MonkeyPatch.context() as patch:
        if worker_id != "master":
            patch.setattr(onnx_engine, "get_cpu_count", lambda: 1)
        yield


@pytest.fixture(scope="session", autouse=True)
def _isolate_state_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture
def rng(request):
    return np.random.default_rng(request.config.getoption("--seed"))


@pytest.fixture(scope="session")
def model():
    return load_model(ModelConfig())


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """RAPiD with random weights, in its authors' file format."""
    return save_random_rapid(tmp_path_factory.mktemp("rapid") / "rapid.ckpt")


@pytest.fixture(scope="session")
def demo_room():
    return load_room_config(DEMO_DIRECTORY / "room.yaml")


@pytest.fixture(scope="session")
def demo_image():
    """The first camera's first frame."""
    return read_demo_images("camera_1", 1)[0]
