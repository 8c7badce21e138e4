"""Which boxes of a box file `fisheye fuse` counts."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
from support.common import make_boxes, parse_csv, run_cli, save_room

from fisheye_perception.cli import fuse
from fisheye_perception.datasets.box_file import BoxFrame, read_box_file, write_box_file
from fisheye_perception.faults import Fault, FaultCode

LEFT_HALF = [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]


def make_frames(score):
    boxes = make_boxes([[300, 512, 60, 120, 90], [700, 512, 60, 120, 90]], score)
    return [BoxFrame(index, f"{index}.jpg", boxes) for index in range(8)]


def fuse_frames(directory, frames, **camera):
    room = save_room(directory, {"cameras": {"a": {"topic": "/a", **camera}}})
    write_box_file(directory / "boxes.json", frames)
    run_cli("fuse", room, f"a={directory / 'boxes.json'}", "--fps", 2, "-o", directory / "fused")
    return parse_csv((directory / "fused/counts.csv").read_text())


@pytest.mark.parametrize(("score", "expected"), [(0.1, "0"), (0.9, "2")])
def test_weak_detections_are_not_people(tmp_path, score, expected):
    assert {row["count"] for row in fuse_frames(tmp_path, make_frames(score))} == {expected}


def test_rooms_exclusions_apply(tmp_path):
    rows = fuse_frames(tmp_path, make_frames(0.9), exclude={"left": LEFT_HALF})
    assert {row["count"] for row in rows} == {"1"}


def test_wholly_excluded_image_is_unknown(tmp_path):
    rows = fuse_frames(
        tmp_path, make_frames(0.9), exclude={"all": [[0, 0], [1, 0], [1, 1], [0, 1]]}
    )
    assert {(row["count"], row["status"]) for row in rows} == {("", "UNKNOWN")}


def test_obscured_frames_are_counted_as_degraded(tmp_path):
    frames = make_frames(0.9)
    frames[-1] = replace(frames[-1], faults=(Fault(FaultCode.VIEW_OBSCURED, "obscured"),))
    rows = fuse_frames(tmp_path, frames)
    assert [(row["count"], row["status"]) for row in rows[-2:]] == [("2", "OK"), ("2", "DEGRADED")]


def test_unreadable_frames_keep_their_time(tmp_path):
    frames = make_frames(0.9)
    frames[-1] = replace(frames[-1], skipped_count=1)
    assert [row["time"] for row in fuse_frames(tmp_path, frames)[-2:]] == ["3.000", "4.000"]


@pytest.mark.parametrize(("exclusions", "extra_fusion_count"), [({}, 0), ({"left": LEFT_HALF}, 1)])
def test_tracks_are_fused_again_only_for_excluded_boxes(
    tmp_path, monkeypatch, exclusions, extra_fusion_count
):
    monkeypatch.setattr(fuse, "_match_boxes", match_boxes := Mock(wraps=fuse._match_boxes))
    frames = make_frames(0.9)
    frames[0].boxes.ids[:] = [7, 8]  # all frames share their boxes

    fuse_frames(tmp_path, frames, exclude=exclusions)

    ids = {tuple(frame.boxes.ids) for frame in read_box_file(tmp_path / "fused/a.json")}
    assert [len(set(pair)) for pair in ids] == [2]
    assert match_boxes.call_count == extra_fusion_count
