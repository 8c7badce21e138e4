"""Public datasets in the directory layouts that they are distributed in."""

import json

import pytest

from fisheye_perception.datasets.clips import read_clips
from fisheye_perception.datasets.coco import read_coco
from fisheye_perception.errors import InputError

XYWHA = [50.0, 60.0, 20.0, 40.0, -30.0]


def make_labels(*image_ids):
    return {
        "images": [{"id": image_id, "file_name": f"{image_id}.jpg"} for image_id in image_ids],
        "annotations": [{"image_id": key, "bbox": XYWHA, "person_id": 1} for key in image_ids],
    }


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content if isinstance(content, str) else json.dumps(content))


LAYOUTS = {
    "CEPDOF": (
        {"annotations/Edge_Cases.json": make_labels("e_000001"), "annotations/._Edge.json": "junk"},
        {"Edge_Cases": "Edge_cases/e_000001.jpg"},
    ),
    "WEPDTOF": (
        {"annotations/shop.json": make_labels("shop_000301")},
        {"shop": "frames/shop/shop_000301.jpg"},
    ),
    "MW-R": (
        {"MW-R.json": make_labels("Mar2_000001", "Mar10_000001")},
        {"Mar2": "MW-18Mar-2/Mar2_000001.jpg", "Mar10": "frames/Mar10_000001.jpg"},
    ),
    "HABBOF": (
        {f"{clip}/000001.txt": "\ufeffperson 50 60 20 40 -30\r\n\r\n" for clip in ("Lab1", "Lab2")}
        | {"README.txt": "notes"},
        {"Lab1": "Lab1/000001.jpg", "Lab2": "Lab2/000001.jpg"},
    ),
    "FRIDA": (
        {"Annotations/Segment_1/Camera_2/data2.json": make_labels("00007")["annotations"]},
        {"Segment_1_Camera_2": "Frames/Segment_1/Camera_2/00007.jpg"},
    ),
}


@pytest.mark.parametrize(("label_files", "image_files"), LAYOUTS.values(), ids=LAYOUTS)
def test_read_clips_finds_labels_and_images(tmp_path, label_files, image_files):
    write_files(tmp_path, label_files | dict.fromkeys(image_files.values(), ""))
    clips = read_clips(tmp_path)
    expected_paths = {name: [tmp_path / path] for name, path in image_files.items()}
    assert {clip.name: clip.list_image_paths() for clip in clips} == expected_paths
    assert all(clip.frames[0].boxes.xywha.tolist() == [XYWHA] for clip in clips)


@pytest.mark.parametrize("line", ["person 1 2 3", "person 1 2 3 nan 5", "person 1,5 2 3 4 5"])
def test_invalid_habbof_label_error_names_line(tmp_path, line):
    write_files(tmp_path, {"000001.txt": f"person 1 2 3 4 5\n{line}"})
    with pytest.raises(InputError, match=r"000001\.txt: line 2"):
        read_clips(tmp_path)


def test_directory_without_labels_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no labeled frames"):
        read_clips(tmp_path)


def test_missing_image_is_named(tmp_path):
    write_files(tmp_path, {"hall.json": make_labels("1", "2"), "hall/1.jpg": ""})
    with pytest.raises(InputError, match=r"lacks 1 images, such as 2\.jpg"):
        read_clips(tmp_path)[0].list_image_paths()


def test_read_coco_returns_people_and_crowds_of_training_split(tmp_path):
    rows = [(1, 0, [10, 20, 30, 40]), (1, 1, [0, 0, 5, 5]), (18, 0, [1, 1, 9, 9])]
    instances = {
        "images": [{"id": 9, "file_name": "9.jpg"}, {"id": 25, "file_name": "25.jpg"}],
        "annotations": [
            {"image_id": 9, "category_id": category, "iscrowd": is_crowd, "bbox": box, "area": 1}
            for category, is_crowd, box in rows
        ],
        "categories": [{"id": 1, "name": "person"}, {"id": 18, "name": "dog"}],
    }
    files = {"annotations/instances_train2017.json": instances, "train2017/9.jpg": ""}
    write_files(tmp_path, files | {"annotations/instances_val2017.json": "other"})
    first, second = read_coco(tmp_path)
    assert first.path == tmp_path / "train2017/9.jpg"
    assert first.person_boxes.tolist() == [[10, 20, 40, 60]]
    assert first.crowd_boxes.tolist() == [[0, 0, 5, 5]]
    assert (first.is_empty, second.is_empty) == (False, True)
