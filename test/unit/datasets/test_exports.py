"""The exports of labeling tools. Each image is 200 x 100, with one person and one chair."""

import json

import cv2
import numpy as np
import pytest
from support.common import make_boxes, run_cli

from fisheye_perception.datasets.box_file import BoxFrame, read_box_file, write_box_file
from fisheye_perception.datasets.clips import read_clips
from fisheye_perception.errors import InputError
from fisheye_perception.geometry.boxes import compute_corners

SIZE = (200, 100)
XYWHA = [120.0, 50.0, 20.0, 60.0, -25.0]
CORNERS = compute_corners(np.array([XYWHA]))[0]


def format_numbers(values):
    return " ".join(f"{value:.6f}" for value in np.ravel(values))


def make_coco(file_name="a.png", **person_fields):
    chair = {"image_id": 7, "category_id": 62, "bbox": [1, 1, 9, 9]}
    return {
        "images": [{"id": 7, "file_name": file_name, "width": 200, "height": 100}],
        "annotations": [
            chair,
            chair | {"category_id": 1, "bbox": [110, 20, 20, 60]} | person_fields,
        ],
        "categories": [{"id": 1, "name": "Person"}, {"id": 62, "name": "chair"}],
    }


def write_export(root, files):
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            cv2.imwrite(str(path), np.zeros(SIZE[::-1], np.uint8))
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return root


CVAT = make_coco(attributes={"rotation": 335.0, "track_id": 3})
YOLO = f"0 0 0 .1 0 .1 .1 0 .1\n1 {format_numbers(CORNERS / SIZE)}\n"
DOTA = f"imagesource:x\ngsd:null\n0 0 9 0 9 9 0 9 desk chair 0\n{format_numbers(CORNERS)} person 1"
EXPORTS = {
    "CVAT COCO": {"annotations/instances_default.json": CVAT, "images/default/a.png": None},
    "COCO with subdirectories": {"result.json": CVAT | {"images": make_coco("x\\a.png")["images"]}}
    | {"images/x/a.png": None},
    "Roboflow COCO polygons": {
        "train/_annotations.coco.json": make_coco(segmentation=[CORNERS.ravel().tolist()]),
        "train/a.png": None,
    },
    "Ultralytics": {
        "data.yaml": "names:\n  0: chair\n  1: person",
        "train.txt": "images/train/a.png",
        "labels/train/a.txt": YOLO,
        "images/train/a.png": None,
    },
    "Roboflow YOLO": {
        "data.yaml": "names: [chair, people]",
        "valid/labels/a.txt": YOLO,
        "valid/images/a.png": None,
    },
    "Label Studio YOLO": {
        "classes.txt": "\ufeffchair\r\nperson\r\n",
        "notes.json": {"categories": []},
        "labels/a.txt": YOLO,
        "images/a.png": None,
    },
    "DOTA": {"train/labelTxt/a.txt": DOTA, "train/images/a.png": None},
}


@pytest.mark.parametrize("files", EXPORTS.values(), ids=EXPORTS)
def test_export_gives_only_the_rotated_person_and_its_image(tmp_path, files):
    [clip] = read_clips(write_export(tmp_path, files))

    [frame] = clip.frames
    assert frame.boxes.xywha == pytest.approx(np.array([XYWHA]), abs=0.01)
    assert (frame.image_id, frame.axis_aligned) == ("a", False)
    assert clip.list_image_paths() == list(tmp_path.rglob("a.png"))


def test_upright_yolo_has_track_ids_and_empty_images(tmp_path):
    files = {"labels/2.txt": "0 .6 .5 .1 .6 4", "images/2.png": None, "images/10.png": None}

    first, second = read_clips(write_export(tmp_path, files))[0].frames

    assert first.boxes.xywha.tolist() == [[120, 50, 20, 60, 0]]
    assert (first.boxes.ids.tolist(), first.axis_aligned, len(second.boxes)) == ([4], True, 0)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels/a.txt": YOLO, "images/a.png": None}, "line 2: class 1 is not named"),
        ({"labels/a.txt": YOLO}, "need the size of the image a"),
        ({"labels/a.txt": "0 120 50 20 60", "images/a.png": None}, "not pixels"),
        ({"labelTxt/a.txt": DOTA.replace("person", "pupil")}, "no class named person.*'pupil'"),
        ({"a.json": CVAT | {"categories": [{"id": 1, "name": "cat"}]}}, "no class named.*'cat'"),
        ({"a.json": make_coco(image_id=8)}, r"annotations\.1\.image_id"),
    ],
)
def test_ambiguous_export_error_names_the_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_clips(write_export(tmp_path, files))


def test_coco_outlines_leave_the_boxes_upright(tmp_path):
    document = make_coco(segmentation=[CORNERS.ravel().tolist()])
    document["annotations"].append(document["annotations"][1] | {"segmentation": [[*range(12)]]})

    [frame] = read_box_file(write_export(tmp_path, {"a.json": document}) / "a.json")

    assert frame.axis_aligned
    assert frame.boxes.xywha.tolist() == [[120, 50, 20, 60, 0]] * 2


def test_box_file_drops_other_categories(tmp_path):
    document = make_coco()
    document["annotations"] = [item | {"bbox": XYWHA} for item in document["annotations"]]

    [frame] = read_box_file(write_export(tmp_path, {"a.json": document}) / "a.json")

    assert (frame.image_id, len(frame.boxes)) == (7, 1)


def test_evaluation_on_coco_ignores_only_unmatched_detections_in_a_crowd(tmp_path):
    document = make_coco()
    crowd = {"iscrowd": 1, "bbox": [60, 0, 140, 100], "segmentation": {"counts": [1], "size": [1]}}
    document["annotations"].append(document["annotations"][1] | crowd)
    files = {"annotations/instances_val.json": document, "annotations/captions_val.json": "other"}
    detections = make_boxes([[x, 50, 20, 60, 0] for x in (120, 170, 30)], [0.8, 0.9, 0.7], SIZE)
    write_box_file(tmp_path / "found.json", [BoxFrame("a", "a.png", detections)])
    labels = write_export(tmp_path / "coco", files)

    report = json.loads(run_cli("eval", "detect", labels, tmp_path / "found.json", "--json"))

    assert (report["mean"]["AP50"], report["mean"]["false"]) == (100, 1)
