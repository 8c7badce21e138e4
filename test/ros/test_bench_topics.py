import json

import pytest
from support.common import read_demo_images, run_cli_process, save_room, save_video

pytest.importorskip("rclpy", reason="ROS 2 is not sourced: use ./run pytest")

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds the input, the output and the TMPDIR of one run on a small camera."""
    directory = tmp_path_factory.mktemp("bench")
    (directory / "tmp").mkdir()
    images = [image[::2, ::2].copy() for image in read_demo_images("camera_1", 8)]
    camera = {"source": str(save_video(directory / "door.mp4", images, 2))}
    room_path = save_room(directory, {"cameras": {"door": camera}})
    options = ["--through", "ros", "--scale", 1, "--seconds", 2, "-o", directory / "bench.json"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(directory / "tmp"))
        assert "Capture to count" in run_cli_process("bench", room_path, *options)
    return directory


@pytest.fixture(scope="module")
def results(directory):
    return json.loads((directory / "bench.json").read_text())


def test_every_node_is_timed(results):
    timings = {row["stage"]: row for row in results["timings"]}

    frame_counts = {stage: row["frames"] for stage, row in timings.items()}
    assert frame_counts == {"read": 4, "detect": 4, "track": 20, "fuse": 20, "chain": 4}
    assert [*results["skipped"]] == ["count through ros"]
    # On a loaded machine, the live room may publish nothing within its window.
    for stage in ("detect", "track", "fuse"):
        assert timings[stage]["ms"] > 0 and timings[stage]["cpu_ms"] > 0
    assert timings["read"]["cpu_ms"] <= timings["chain"]["cpu_ms"]


def test_live_comparison_agrees_with_the_chain_timing(results):
    [live] = results["live"]
    [chain] = [row for row in results["timings"] if row["stage"] == "chain"]

    assert [*live] == ["scale", "delay_ms", "handled", "cores", "offline_cores", "cpu_ratio"]
    assert live["delay_ms"] == chain["ms"]
    assert live["cores"] == pytest.approx(chain["cpu_ms"] * results["room"]["rate"] / 1000)
    assert 0 <= live["handled"] <= 1
    ratio = pytest.approx(live["cores"] / live["offline_cores"])
    assert live["cpu_ratio"] == (ratio if live["handled"] >= 0.95 else None)


def test_idle_cpu_use_is_reported_for_each_executable(results):
    idle_cores = results["idle_cores"]

    assert [*idle_cores] == ["camera_driver", "detector", "tracker", "fusion"]
    assert all(0 <= cores < 1 for cores in idle_cores.values())


def test_no_temporary_file_is_left(directory):
    assert not any((directory / "tmp").iterdir())
