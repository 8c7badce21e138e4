"""Adapts another detector's boxes to the tracker."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fisheye_perception.config.detections import DetectionTopicConfig
from fisheye_perception.errors import InputError
from fisheye_perception.types import MAX_BOXES, NO_ID, Boxes, ImageSize

# The tracker takes scores as probabilities, and confirms a stationary box of this one in about 1 s.
MIN_PERSON_SCORE = 0.7
MAX_LOGGED_CLASSES = 100

log = logging.getLogger(__name__)


class ExternalDetectionFilter:
    """Selects the people among one camera's boxes. `lens_size` is the fallback image size."""

    def __init__(self, config: DetectionTopicConfig, lens_size: ImageSize | None = None) -> None:
        self._config = config
        self._image_size = config.image_size or lens_size
        self._person_classes = {class_id.casefold() for class_id in config.classes}
        self._logged_classes: set[str] = set()

    def select_people(self, boxes: Boxes, class_ids: Sequence[str] | None = None) -> Boxes:
        """Return the people from `min_score` up, with scores from `MIN_PERSON_SCORE` to 1.

        Raises InputError for boxes that would be miscounted.
        """
        if class_ids is not None:
            boxes = boxes[np.array([self._is_person(class_id) for class_id in class_ids], bool)]
        self._validate_boxes(boxes)
        boxes = boxes[boxes.get_valid_mask()]
        if not all(boxes.image_size):
            boxes = replace(boxes, image_size=self._get_image_size(boxes))
        min_score = self._config.min_score
        boxes = boxes[boxes.scores >= min_score]
        scores = np.interp(boxes.scores, (min_score, 1), (MIN_PERSON_SCORE, 1))
        return replace(boxes, scores=scores, ids=np.full(len(boxes), NO_ID))

    def _is_person(self, class_id: str) -> bool:
        if class_id.casefold() in self._person_classes:
            return True
        if class_id not in self._logged_classes and len(self._logged_classes) < MAX_LOGGED_CLASSES:
            self._logged_classes.add(class_id)
            message = "%s: class %r is not counted; `detections.classes` is %s"
            log.warning(message, self._config.topic, class_id, list(self._config.classes))
        return False

    def _validate_boxes(self, boxes: Boxes) -> None:
        if len(boxes) > MAX_BOXES:
            raise InputError(f"the message has {len(boxes)} boxes; the limit is {MAX_BOXES}")
        if not len(boxes):
            return
        if not boxes.get_valid_mask().any():
            raise InputError("every box is empty or not finite")
        if (boxes.xywha[:, :4] <= 1).all():
            raise InputError("the boxes are normalized; expected pixels")
        if ((boxes.scores < 0) | (boxes.scores > 1)).any():
            raise InputError("a score is outside the range from 0 to 1")
        if self._config.min_score and not boxes.scores.any():
            raise InputError("every score is 0; set `detections.min_score: 0` to count such boxes")

    def _get_image_size(self, boxes: Boxes) -> ImageSize:
        if not (size := self._image_size):
            raise InputError("the message has no image size; set `detections.image_size`")
        corners = boxes.xywha[:, :2] - boxes.xywha[:, 2:4].max(1, keepdims=True) / 2
        if (corners > size).any():
            raise InputError(
                f"a box is outside an image of {size[0]}x{size[1]}; set `detections.image_size`"
            )
        return size
