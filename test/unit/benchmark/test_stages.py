import numpy as np
import pytest

from fisheye_perception.benchmark import stages
from fisheye_perception.benchmark.workload import Workload
from fisheye_perception.errors import InputError
from fisheye_perception.io.frame import Frame
from fisheye_perception.io.image_codec import encode_jpeg
from fisheye_perception.occupancy.counter import OccupancyCounter
from fisheye_perception.pipeline.detection_stage import DetectionStage
from fisheye_perception.pipeline.fusion_stage import FusionStage
from fisheye_perception.tracking.tracker import Tracker


@pytest.mark.parametrize(
    ("stage", "owner", "method_name", "frame_count"),
    [
        ("read", Frame, "decode_image", 2),
        ("detect", DetectionStage, "update", 2),
        ("track", Tracker, "update", 10),
        ("fuse", FusionStage, "fuse", 10),
        ("count", OccupancyCounter, "update", 10),
        ("chain", FusionStage, "fuse", 2),
    ],
)
def test_timed_job_processes_exactly_the_reported_frames(
    demo_room, tmp_path, monkeypatch, stage, owner, method_name, frame_count
):
    room = demo_room.model_copy(update={"cameras": {"camera_1": demo_room.cameras["camera_1"]}})
    benchmark = stages.create_library_benchmark(stage, Workload(room, tmp_path, duration=1))
    if benchmark.setup:
        benchmark.setup()
    method = getattr(owner, method_name)
    calls = []
    monkeypatch.setattr(owner, method_name, lambda *args: calls.append(args) or method(*args))

    benchmark.job()

    assert len(calls) == benchmark.frame_count == frame_count


def test_detection_of_blank_images_is_not_timed(demo_room, model):
    jpeg = encode_jpeg(np.zeros((1024, 1024, 3), np.uint8))

    with pytest.raises(InputError, match="detection cannot be timed"):
        stages.create_detection_benchmark(demo_room, model, [[jpeg]], fps=2)
