"""The detector: decoding, fault checks, inference, rescoring and masking for one camera."""

from collections import deque
from dataclasses import replace

import numpy as np

from fisheye_perception.detection.appearance import compute_appearance
from fisheye_perception.detection.backends.base import LoadedModel
from fisheye_perception.detection.background import BackgroundModel
from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.corrections import CorrectionFilter
from fisheye_perception.detection.image_faults import ImageFaultDetector
from fisheye_perception.detection.mask import Mask
from fisheye_perception.detection.nms import select_candidates
from fisheye_perception.detection.repp import MIN_INPUT_SCORE, Repp
from fisheye_perception.detection.retractions import make_retractions
from fisheye_perception.detection.scoring import MIN_SCORE, HysteresisScoreGate
from fisheye_perception.faults import Fault
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.io.image_codec import decode_downscaled
from fisheye_perception.types import Array, BgrImage, Boxes, ImageContent, ImageSize


class Detector[Tag]:
    """Detects the people in one camera's images.

    Feature aggregation and REPP give delayed results, so each result carries its image's `tag`.

    Parameters
    ----------
    min_score
        The lowest score to report. A low one finds more people and more clutter, which the tracker
        rejects. None leaves the threshold to `HysteresisScoreGate`.
    mask
        Detections whose center it hides are dropped.
    repp_delay
        Seconds of later frames that REPP uses. None disables REPP.
    fault_detector
        Rejects unusable images, and gives `faults`.
    lens
        The camera's calibration. Without it, the image circle is estimated from the images.
    corrections
        Suppresses corrected objects. Each new one is reported once, as a retraction.

    Attributes
    ----------
    faults
        The faults of the last accepted image, which make its detections unreliable.
    """

    def __init__(
        self,
        model: LoadedModel,
        min_score: float | None = None,
        mask: Mask | None = None,
        repp_delay: float | None = None,
        fault_detector: ImageFaultDetector | None = None,
        lens: Lens | None = None,
        corrections: CorrectionFilter | None = None,
    ) -> None:
        self._model = model
        self._min_score = min_score
        self._mask = mask
        self._repp_delay = repp_delay
        self.fault_detector = fault_detector
        self._lens = lens
        self._corrections = corrections
        self.reset()

    def reset(self) -> None:
        """Discard all state from earlier images."""
        self.faults: list[Fault] = []
        if self.fault_detector:
            self.fault_detector.reset()
        if self._corrections:
            self._corrections.reset()
        self._backend = self._model.create_backend()
        if calibration := self._model.calibration:
            self._background = BackgroundModel(calibration)
        self.apply_config(self._min_score, self._mask)

    def apply_config(self, min_score: float | None, mask: Mask | None) -> None:
        """Restart with another threshold and mask. Pending results are lost, so `flush` first.

        The image circle and the background model remain, so people who sit still stay counted.
        """
        self._min_score = min_score
        self._mask = mask
        self._repp = None if self._repp_delay is None else Repp(self._repp_delay)
        self._score_gate = HysteresisScoreGate()
        min_score = MIN_SCORE if min_score is None else min_score
        if self._repp:
            min_score = min(min_score, MIN_INPUT_SCORE)
        self._min_candidate_score = min_score
        if calibration := self._model.calibration:
            min_score = calibration.get_min_raw_score(min(min_score, MIN_SCORE))
        self._backend.configure(min_score, self._lens)
        self._pending_images: deque[tuple[float, ImagePyramid, ImageSize]] = deque()
        self._pending_tags: deque[tuple[float, Tag]] = deque()
        self._pending_retractions: deque[Array] = deque()

    def set_lens(self, lens: Lens) -> None:
        """Restart with another calibration. Pending results are lost, so `flush` first."""
        self._lens = lens
        if self.fault_detector:
            self.fault_detector.lens = lens
        self.reset()

    def update(self, timestamp: float, content: ImageContent, tag: Tag) -> list[tuple[Tag, Boxes]]:
        """Return the results that are ready: boxes in the image's own pixels, best first.

        `content` is BGR pixels or an image file's bytes. After InputError, it gets no result.
        """
        image, size = decode_downscaled(content, self._backend.min_image_side)
        pyramid = ImagePyramid(image)
        if self.fault_detector:
            self.faults = self.fault_detector.update(timestamp, pyramid, self._mask)
        backend_results = self._backend.update(timestamp, pyramid)
        self._pending_images.append((timestamp, pyramid, size))
        self._pending_tags.append((timestamp, tag))
        return self._filter_and_tag(self._postprocess(backend_results))

    def flush(self) -> list[tuple[Tag, Boxes]]:
        """Return the results that still wait for later images."""
        results = self._postprocess(self._backend.flush())
        return self._filter_and_tag(results + (self._repp.flush() if self._repp else []))

    def _postprocess(self, backend_results: list[Array]) -> list[Boxes]:
        results = []
        for rows in backend_results:
            timestamp, pyramid, size = self._pending_images.popleft()
            candidates = rows[np.isfinite(rows).all(1)]
            detections = self._rescore_detections(timestamp, pyramid, candidates)
            if self._corrections:  # before the score gate, which a corrected object must not open
                detections, corrected_xywha = self._corrections.update(
                    timestamp, pyramid.image, candidates, detections
                )
                self._pending_retractions.append(
                    _upscale_boxes(corrected_xywha, pyramid.image, size)
                )
            boxes = self._build_boxes(detections, pyramid.image, size)
            results += self._repp.update(timestamp, boxes) if self._repp else [boxes]
        return results

    def _rescore_detections(
        self, timestamp: float, pyramid: ImagePyramid, detections: Array
    ) -> Array:
        if not (calibration := self._model.calibration):
            return detections
        activities = self._background.update(timestamp, pyramid, detections)
        scores = calibration.compute_scores(detections[:, 5], activities)
        return select_candidates(np.c_[detections[:, :5], scores], self._min_candidate_score)

    def _build_boxes(self, detections: Array, image: BgrImage, size: ImageSize) -> Boxes:
        xywha = _upscale_boxes(detections[:, :5], image, size)
        keep_mask = ((xywha[:, :2] >= 0) & (xywha[:, :2] <= size)).all(1)
        if self._mask:
            keep_mask[keep_mask] = self._mask.contains(xywha[keep_mask, :2], size)
        boxes = Boxes.from_arrays(detections[keep_mask, :5], detections[keep_mask, 5], size)
        boxes = compute_appearance(image, boxes, self._model.feature_extractors)
        return replace(boxes, xywha=xywha[keep_mask])

    def _filter_and_tag(self, results: list[Boxes]) -> list[tuple[Tag, Boxes]]:
        tagged_results = []
        for boxes in results:
            timestamp, tag = self._pending_tags.popleft()
            if self._min_score is None:
                reported = self._score_gate.update(timestamp, boxes)
            else:
                reported = boxes[boxes.scores >= self._min_score]
            if self._corrections and len(xywha := self._pending_retractions.popleft()):
                reported = Boxes.concatenate(reported, make_retractions(xywha, boxes.image_size))
            tagged_results.append((tag, reported))
        return tagged_results


def _upscale_boxes(xywha: Array, image: BgrImage, size: ImageSize) -> Array:
    """Convert from the pixels of `image` to those of its original `size`."""
    scale = round(size[0] / image.shape[1])
    return xywha * [scale, scale, scale, scale, 1]
