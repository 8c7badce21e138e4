import json
import sys

import cv2
import numpy as np
import pytest
from support.common import make_boxes, save_frames

from fisheye_perception.datasets.box_file import BoxFrame, write_box_file


@pytest.fixture(autouse=True)
def _limit_torch_threads():
    """An earlier test's model may have enabled all cores, whose threads spin under load."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.fixture(scope="session")
def labels_path(tmp_path_factory):
    """The labels of three demo images, which are in a directory beside them."""
    return save_frames(tmp_path_factory.mktemp("labels") / "hall", "camera_1", 3, 0, 4)


@pytest.fixture(scope="session")
def coco_directory(tmp_path_factory):
    """Two black photos, one of them with a white person."""
    directory = tmp_path_factory.mktemp("coco")
    photo = np.zeros((300, 400, 3), np.uint8)
    cv2.imwrite(str(directory / "0.png"), photo)
    photo[80:220, 170:230] = 255
    cv2.imwrite(str(directory / "1.png"), photo)
    instances = {
        "images": [{"id": index, "file_name": f"{index}.png"} for index in (0, 1)],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [170, 80, 60, 140]}],
        "categories": [{"id": 1, "name": "person"}],
    }
    (directory / "instances.json").write_text(json.dumps(instances))
    return directory


@pytest.fixture(scope="session")
def white_box_labels(tmp_path_factory):
    """A directory with one black image, and the label of the white rotated box in it."""
    directory = tmp_path_factory.mktemp("white_box")
    image = np.zeros((1000, 1400, 3), np.uint8)
    rotated_box = (850, 300), (60, 120), 35
    cv2.fillConvexPoly(image, cv2.boxPoints(rotated_box).astype(np.int32), (255, 255, 255))
    cv2.imwrite(str(directory / "1.png"), image)
    boxes = make_boxes([np.hstack(rotated_box)], size=(1400, 1000))
    write_box_file(directory / "clip.json", [BoxFrame("1", "1.png", boxes)])
    return directory


@pytest.fixture
def grouped_convolutions(monkeypatch):
    """Give new networks the same tensors, with a sixteenth of the weights in most of them."""
    torch = pytest.importorskip("torch", reason="training needs the `train` extra")
    initialize = torch.nn.Conv2d.__init__

    def initialize_grouped(self, inputs, outputs, *args, **options):
        groups = 1 if inputs % 64 or outputs % 64 else 16
        initialize(self, inputs, outputs, *args, **options, groups=groups)

    monkeypatch.setattr(torch.nn.Conv2d, "__init__", initialize_grouped)
