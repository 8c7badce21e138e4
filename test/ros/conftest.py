from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from support.hosts import create_two_hosts


def pytest_pycollect_makemodule(module_path, parent):
    if not find_spec("rclpy"):
        return _SkippedModule.from_parent(parent, path=module_path)
    return None


def pytest_itemcollected(item):
    """A launch's processes share the cores with the other workers, and can take minutes."""
    item.add_marker(pytest.mark.timeout(300))


class _SkippedModule(pytest.Module):
    def collect(self):
        pytest.skip("ROS 2 is not sourced: use ./run pytest", allow_module_level=True)


@pytest.fixture(autouse=True)
def _use_own_state_directory(monkeypatch, tmp_path_factory):
    """Rooms of one name would otherwise inherit an earlier test's reference view."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def ros():
    from support.ros import RosTestHarness

    with RosTestHarness() as harness:
        yield harness


@pytest.fixture
def hosts():
    with create_two_hosts() as command_prefixes:
        yield command_prefixes


@pytest.fixture
def steady_clock(monkeypatch):
    """Replaces the timeout clock of in-process nodes, so that only the test causes timeouts."""
    from fisheye_perception.ros.nodes.base import BaseNode

    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(BaseNode, "get_steady_time", lambda _: clock.now)
    return clock
