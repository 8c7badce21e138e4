from types import SimpleNamespace

import numpy as np
import pytest
from support.common import compute_recall

from fisheye_perception.datasets.box_file import read_box_file
from fisheye_perception.errors import InputError
from fisheye_perception.io.frame import Frame
from fisheye_perception.io.image_codec import encode_jpeg
from fisheye_perception.io.sources import open_source
from fisheye_perception.training import pseudo_labels


@pytest.fixture(autouse=True)
def _compact_teacher(monkeypatch, model):
    monkeypatch.setattr(pseudo_labels, "load_model", lambda _: model)


def make_gray_source(frame_count, fps):
    jpeg = encode_jpeg(np.full((128, 128, 3), 100, np.uint8))
    frames = [Frame(index / fps, f"{index}.jpg", lambda: jpeg) for index in range(frame_count)]
    return SimpleNamespace(frame_count=frame_count, fps=fps, read_frames=lambda: iter(frames))


def test_frames_are_selected_in_evenly_spaced_bursts():
    frames = pseudo_labels.select_training_frames(make_gray_source(1000, fps=10), 16)

    expected = [start + index / 2 for start in (0, 50) for index in range(8)]
    assert [frame.timestamp for frame, _ in frames] == expected


def test_pseudo_labels_match_the_truth_and_are_cached_for_the_same_frames(
    labels_path, tmp_path, monkeypatch
):
    frames = pseudo_labels.select_training_frames(
        open_source(str(labels_path.with_suffix("")), 1), 3
    )
    cache_path = tmp_path / "labels.json"

    pseudo_labels.generate_pseudo_labels(frames, cache_path, None)
    monkeypatch.setattr(pseudo_labels, "load_model", None)
    images = pseudo_labels.generate_pseudo_labels(frames, cache_path, None)

    for truth, (_, boxes) in zip(read_box_file(labels_path), images, strict=True):
        assert compute_recall(truth.boxes.xywha, boxes.xywha) >= 0.8
    with pytest.raises(InputError, match="labels other frames"):
        pseudo_labels.generate_pseudo_labels(frames[1:], cache_path, None)


def test_video_without_people_is_rejected(tmp_path):
    frames = pseudo_labels.select_training_frames(make_gray_source(1, fps=2), 1)

    with pytest.raises(InputError, match="no person was detected"):
        pseudo_labels.generate_pseudo_labels(frames, tmp_path / "labels.json", None)
    assert not (tmp_path / "labels.json").exists()
