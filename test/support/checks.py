from dataclasses import replace
from pathlib import Path

from fisheye_perception.checks.cameras import ProbeResult
from fisheye_perception.checks.results import OK, SKIPPED
from fisheye_perception.config.loader import parse_room_config
from fisheye_perception.geometry.image_circle import Circle
from fisheye_perception.io.image_codec import encode_jpeg

LENS = {"size": [1024, 1024], "centre": [512, 512], "focal": [320, 320]}
CIRCLE = Circle((512, 512), (495, 495))


def make_room(camera_count=1, camera=(), **raw_config):
    """Return a room of identical cameras named a, b and c."""
    cameras = dict.fromkeys("abc"[:camera_count], {"source": "a.mp4"} | dict(camera))
    return parse_room_config({"cameras": cameras} | raw_config, Path(), allow_uncalibrated=True)


def make_probe(*images, **overrides):
    jpegs = list(enumerate(map(encode_jpeg, images)))
    return replace(ProbeResult(None, True, (1024, 1024), 10, jpegs, circle=CIRCLE), **overrides)


def select_problems(results):
    """Return the results that are not OK. Each warning and failure must have advice."""
    problems = [result for result in results if result.status is not OK]
    assert all(result.advice for result in problems if result.status is not SKIPPED)
    return problems


def assert_single_problem(results, status, text):
    [problem] = select_problems(results)
    assert problem.status is status
    assert text in problem.message
