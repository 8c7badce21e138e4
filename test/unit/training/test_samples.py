from dataclasses import replace

import cv2
import numpy as np
import pytest
from support.common import make_boxes

from fisheye_perception.datasets.clips import read_clips
from fisheye_perception.datasets.coco import CocoImage, read_coco
from fisheye_perception.errors import InputError
from fisheye_perception.training import samples
from fisheye_perception.training.mosaics import MosaicDataset


def assert_labels_are_on_white_pixels(sampler, rng):
    batch = [samples.augment_sample(sampler, rng) for _ in range(12)]
    is_white = [
        image[int(y), int(x)].mean() > 60
        for image, labels in batch
        for x, y, *_, kind in labels
        if kind == samples.PERSON
    ]
    assert len(is_white) > 3
    assert np.mean(is_white) > 0.85


def test_mosaic_labels_follow_the_pixels(coco_directory, rng):
    assert_labels_are_on_white_pixels(MosaicDataset(read_coco(coco_directory)).sample, rng)


def test_fisheye_crop_labels_follow_the_pixels(white_box_labels, rng):
    [clip] = read_clips(white_box_labels)
    dataset = samples.FisheyeCropDataset([(white_box_labels / "1.png", clip.frames[0].boxes)])

    assert_labels_are_on_white_pixels(dataset.sample, rng)


def test_fisheye_crop_labels_do_not_depend_on_which_side_is_the_height(white_box_labels):
    def sample_labels(xywha):
        boxes = make_boxes([xywha], size=(1400, 1000))
        dataset = samples.FisheyeCropDataset([(white_box_labels / "1.png", boxes)])
        return np.concatenate([dataset.sample(np.random.default_rng(seed))[1] for seed in range(4)])

    expected = sample_labels([850, 300, 60, 120, 35])

    assert len(expected)
    assert sample_labels([850, 300, 120, 60, 125]) == pytest.approx(expected)


def test_mosaics_need_a_photo_without_people(coco_directory):
    photos = [photo for photo in read_coco(coco_directory) if not photo.is_empty]

    with pytest.raises(InputError, match="some must show none"):
        MosaicDataset(photos)


def test_crowd_region_is_ignored_and_gives_no_person(coco_directory):
    photos = read_coco(coco_directory)
    crowd = np.array([[0, 0, 30, 30]])
    dataset = MosaicDataset([p if p.is_empty else replace(p, crowd_boxes=crowd) for p in photos])
    plain_dataset = MosaicDataset(photos)

    labels, plain_labels = (
        np.concatenate([source.sample(np.random.default_rng(seed))[1] for seed in range(8)])
        for source in (dataset, plain_dataset)
    )

    assert len(labels) > len(plain_labels)
    people, plain_people = (rows[rows[:, 5] == samples.PERSON] for rows in (labels, plain_labels))
    assert people == pytest.approx(plain_people)


def test_clipping_ignores_fragments_and_drops_people_outside_the_image():
    xywha = np.array([[50, 50, 20, 40, 0], [-7, 50, 20, 40, 0], [-50, 50, 20, 40, 0]])

    labels = samples.clip_labels(samples.make_labels(xywha), (100, 100))

    assert labels.tolist() == [
        [50, 50, 20, 40, 0, samples.PERSON],
        [1.5, 50, 3, 40, 0, samples.IGNORED],
    ]


def test_mosaics_favor_the_photo_with_a_false_positive(tmp_path, rng):
    photos = []
    for value in (0, 255):
        cv2.imwrite(str(path := tmp_path / f"{value}.png"), np.full((64, 64, 3), value, np.uint8))
        photos.append(CocoImage(path, np.zeros((0, 4)), np.zeros((0, 4))))
    dataset = MosaicDataset(photos)

    dataset.set_hard_negatives(photos, np.array([[0.5, 0.5, 0.02], [0.5, 0.5, 0.5]]))

    assert np.mean([dataset.sample(rng)[0].mean() for _ in range(10)]) > 220


def test_batch_depends_only_on_the_step():
    samplers = [np.random.Generator.random] * 3

    batch = samples.sample_batch(samplers, step=5)

    assert batch == samples.sample_batch(samplers, step=5)
    assert len({*batch, *samples.sample_batch(samplers, step=6)}) == 6
