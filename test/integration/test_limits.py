"""Inputs at and beyond the documented limits take bounded memory and work."""

import json
import resource
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
from support.common import ROOT_DIRECTORY, make_boxes, run_cli

from fisheye_perception.config.loader import parse_yaml
from fisheye_perception.errors import InputError
from fisheye_perception.fusion.baseline import match_greedily
from fisheye_perception.fusion.fusion import MultiCameraFusion
from fisheye_perception.types import MAX_BOXES, CameraObservation

MEMORY_LIMIT_BYTES = 500 * 2**20
TRACK_ARGUMENTS = ("track", "--fps", "2", "-o", "out.json")
NESTED_ALIASES = "a0: &a0 [1]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)
)


def run_with_memory_limit(directory, *arguments):
    set_limit = partial(resource.setrlimit, resource.RLIMIT_DATA, [MEMORY_LIMIT_BYTES] * 2)
    command = [sys.executable, ROOT_DIRECTORY / "scripts/fisheye", *arguments]
    return subprocess.run(
        command, cwd=directory, preexec_fn=set_limit, stderr=subprocess.PIPE, text=True
    )


def make_stacked_xywha(rng, count):
    return rng.normal([600, 500, 40, 80, 0], 3, (count, 5))


@pytest.mark.parametrize(
    ("arguments", "name", "content", "message"),
    [
        (TRACK_ARGUMENTS, "large.json", None, "limit of 512 MB"),
        (TRACK_ARGUMENTS, "errors.json", json.dumps([{}] * 10**6), "annotations.0.image_id"),
        (["count"], "room.yaml", NESTED_ALIASES + "version: *a12", "line 6: aliases"),
    ],
    ids=["size", "errors", "aliases"],
)
def test_file_beyond_limit_is_rejected_in_bounded_memory(
    tmp_path, arguments, name, content, message
):
    with (tmp_path / name).open("w") as file:
        file.write(content) if content else file.truncate(2**30)
    process = run_with_memory_limit(tmp_path, *arguments, name)
    assert (process.returncode, process.stderr.count("\n")) == (1, 1), process.stderr
    assert message in process.stderr


def test_too_many_cameras_are_rejected_before_reading(tmp_path):
    cameras = [f"camera_{index}={tmp_path}/absent.json" for index in range(33)]
    options = ["--fps", 2, "--height", 3, "-o", tmp_path / "room.yaml"]
    assert "at most 32" in run_cli("calibrate", *cameras, *options, fails=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [("a: &a {b: *a}", "line 1: aliases"), ("a: 1\nb: !!int many", "line 2: .*tag")],
)
def test_recursive_or_mistagged_yaml_error_names_line(text, message):
    with pytest.raises(InputError, match=message):
        parse_yaml(text)


def test_yaml_aliases_within_limit_are_expanded():
    assert parse_yaml("a: &a {x: [1]}\nb: {<<: *a, y: *a}")["b"] == {"x": ["1"], "y": {"x": ["1"]}}


@pytest.mark.parametrize("method", ["default", "association"])
def test_stacked_boxes_at_limit_are_tracked_in_bounded_memory(tmp_path, rng, method):
    xywha = make_stacked_xywha(rng, 2 * MAX_BOXES).tolist()
    annotations = [{"image_id": index % 2, "bbox": box} for index, box in enumerate(xywha)]
    (tmp_path / "stack.json").write_text(json.dumps(annotations))
    process = run_with_memory_limit(tmp_path, *TRACK_ARGUMENTS, "stack.json", "--method", method)
    assert process.returncode == 0, process.stderr
    tracks = json.loads((tmp_path / "out.json").read_text())["annotations"]
    assert MAX_BOXES <= len({track["person_id"] for track in tracks}) < 1.1 * MAX_BOXES


def test_stacked_boxes_at_limit_are_fused_in_bounded_memory(demo_room, rng):
    fusion = MultiCameraFusion(demo_room)
    tracemalloc.start()
    try:
        for timestamp in (0, 0.5):
            observation = CameraObservation(
                timestamp, make_boxes(make_stacked_xywha(rng, MAX_BOXES))
            )
            result = fusion.update(timestamp, {"camera_1": observation})
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 200 * 2**20
    assert result.boxes["camera_1"].ids.max() < 1.1 * MAX_BOXES


@pytest.mark.parametrize("shape", [(1500, 1000), (60, 90)])
def test_greedy_matching_is_quadratic_when_all_rows_prefer_one_column(rng, shape):
    class CountingArray(np.ndarray):
        def argmax(self, axis=None):
            scanned_sizes.append(self.size)
            return np.asarray(self).argmax(axis)

    scanned_sizes = []
    row_ranks, column_ranks = (rng.permutation(length) for length in shape)
    scores = -np.add.outer(row_ranks, column_ranks).astype(float)
    matches = match_greedily(scores.view(CountingArray))
    assert scores.size <= sum(scanned_sizes) < 20 * scores.size
    assert sorted(row_ranks[matches.query_indices]) == list(range(min(shape)))
    assert (row_ranks[matches.query_indices] == column_ranks[matches.gallery_indices]).all()
