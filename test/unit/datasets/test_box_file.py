import json
from dataclasses import replace

import numpy as np
import pytest
from support.common import make_boxes, make_random_xywha

from fisheye_perception.datasets.box_file import (
    BoxFrame,
    align_box_frames,
    read_box_file,
    write_box_file,
)
from fisheye_perception.errors import InputError

ANNOTATION = {"image_id": "a", "bbox": [1, 2, 3, 4, 5]}


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content):
        path = tmp_path / "boxes.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return read_box_file(path)

    return write_and_read


def make_empty_frames(*image_ids):
    return [BoxFrame(image_id, "", make_boxes([])) for image_id in image_ids]


def test_round_trip_preserves_boxes_and_empty_frames(rng, tmp_path):
    boxes = make_boxes(make_random_xywha(rng, 30), rng.random(30), size=(640, 480))
    boxes = replace(boxes, ids=np.arange(-1, 29), appearance=rng.random((30, 16)))
    frames = [BoxFrame("b", "b.png", boxes[:0]), BoxFrame("a", "a.png", boxes)]
    write_box_file(tmp_path / "boxes.json", frames)
    empty, full = read_box_file(tmp_path / "boxes.json")
    assert (empty.file_name, len(empty.boxes), full.boxes.image_size) == ("b.png", 0, (640, 480))
    for column in ("xywha", "scores", "ids", "appearance"):
        assert getattr(full.boxes, column) == pytest.approx(getattr(boxes, column), abs=1e-3)


def test_flat_list_is_sorted_naturally(read_content):
    frames = read_content([ANNOTATION | {"image_id": name} for name in ("f10", "f9", "f10")])
    assert [(frame.image_id, len(frame.boxes)) for frame in frames] == [("f9", 1), ("f10", 2)]


def test_bom_and_quoted_numbers_are_accepted(read_content):
    annotation = ANNOTATION | {"bbox": list("12345"), "person_id": "7"}
    [frame] = read_content("\ufeff" + json.dumps([annotation]))
    assert (frame.boxes.xywha.tolist(), frame.boxes.ids.tolist()) == ([ANNOTATION["bbox"]], [7])


def test_empty_and_non_finite_boxes_are_dropped_with_warning(read_content, caplog):
    boxes = ([1, 2, 3, 4, 5], [1, 2, 0, 4, 5], [np.nan, 2, 3, 4, 5])
    [frame] = read_content([ANNOTATION | {"bbox": box} for box in boxes])
    assert len(frame.boxes) == 1
    assert "dropped 2 boxes" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not a JSON box file"),
        ({}, "annotations: is required"),
        ([ANNOTATION | {"bbox": [1, 2, 3, 4]}], r"annotations\.0\.bbox: .*5"),
        ([ANNOTATION | {"score": 87}], r"annotations\.0\.score"),
        ({"images": [{"id": "b"}], "annotations": [ANNOTATION]}, "'a' is in `images` 0 times"),
        ({"images": [{"id": "a"}] * 2, "annotations": []}, "'a' is in `images` 2 times"),
        ('{"annotations": [], "annotations": []}', "'annotations' is repeated"),
        ('[{"a": "\\"}", "b": {"a": 1},\n "c": 1,\n "b": 2}]', "'b' is repeated: line 3 column 2"),
        ({"images": [{"id": "a"}, {}], "annotations": []}, r"images\.1\.id: is required"),
        ([ANNOTATION, 7], r"annotations\.1: should hold keys"),
        ("[" * 10**6, "nested too deeply"),
        ([ANNOTATION] * 2001, "limit of 2000"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_invalid_file_error_names_cause(read_content, content, message):
    with pytest.raises(InputError, match=rf"boxes\.json: .*{message}"):
        read_content(content)


def test_mutated_file_is_read_or_raises_input_error(read_content, rng):
    text = json.dumps({"images": [{"id": "a", "width": 64}], "annotations": [ANNOTATION] * 2})
    error_count = 0
    for index in rng.integers(0, len(text), 200):
        try:
            frames = read_content(
                text[:index] + rng.choice(list('{}[]",:-0e ')) + text[index + 1 :]
            )
        except InputError:
            error_count += 1
        else:
            assert all(frame.boxes.get_valid_mask().all() for frame in frames)
    assert 0 < error_count < 200


def test_align_box_frames_merges_ids_in_natural_order():
    aligned = align_box_frames({"a": make_empty_frames(9, 11), "b": make_empty_frames("9", "10")})
    cameras = [(image_id, list(frames)) for image_id, frames in aligned.items()]
    assert cameras == [("9", ["a", "b"]), ("10", ["b"]), ("11", ["a"])]


def test_align_box_frames_rejects_camera_without_common_id():
    with pytest.raises(InputError, match="b: its image ids, such as 'x', match none"):
        align_box_frames({"a": make_empty_frames(1, 2), "b": make_empty_frames("x")})
