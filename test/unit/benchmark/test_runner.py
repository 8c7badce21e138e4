import sys

import pytest
from support.common import read_demo_config, run_cli

from fisheye_perception import benchmark
from fisheye_perception.benchmark import stages
from fisheye_perception.benchmark.results import TARGETS
from fisheye_perception.benchmark.runner import BenchmarkRunner
from fisheye_perception.config.loader import parse_room_config


def plan_skipped(room, directory, interface):
    runner = BenchmarkRunner(room, directory, TARGETS, [1], duration=1, round_count=1)
    runner.plan_steps([interface])
    return runner.results.skipped


def test_ros_interface_is_skipped_without_ros(demo_room, tmp_path, monkeypatch):
    monkeypatch.delattr(benchmark, "topics", raising=False)
    monkeypatch.setitem(sys.modules, "fisheye_perception.benchmark.topics", None)

    skipped = plan_skipped(demo_room, tmp_path, "ros")

    assert [*skipped] == ["ros"]
    assert "needs ROS" in skipped["ros"]


def test_image_stages_are_skipped_for_a_camera_with_a_topic(tmp_path):
    room = parse_room_config({"cameras": {"door": {"topic": "/image"}}}, tmp_path)

    skipped = plan_skipped(room, tmp_path, "library")

    assert [*skipped] == [f"{stage} through library" for stage in ("read", "detect", "chain")]


def test_fusion_is_skipped_if_it_needs_appearance_features(tmp_path):
    raw_config = read_demo_config() | {"fusion": {"method": "paper", "features": ["ch", "cbd"]}}

    skipped = plan_skipped(parse_room_config(raw_config, tmp_path), tmp_path, "library")

    assert [*skipped] == ["fuse through library", "count through library"]


def test_start_target_times_help_and_one_frame_of_each_command(demo_room, tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "run_command", run_cli)  # in this process, which is faster
    runner = BenchmarkRunner(demo_room, tmp_path, ["start"], [1], duration=1, round_count=1)

    for run_step in runner.plan_steps(["command"]):
        run_step()

    commands = [f"{stage}, one frame" for stage in ("detect", "track", "fuse")]
    assert [*runner.results.start] == ["--help", "count --help", *commands]


@pytest.mark.parametrize("scale", [0, 31])
def test_scale_out_of_range_is_rejected(scale):
    assert f"from 1 to 30, not {scale}" in run_cli("bench", "--scale", scale, fails=True)
