"""Counts FRIDA from boxes with a detector's errors: `bench/degraded.py FRIDA ROOM.yaml`."""

from collections.abc import Iterator
from pathlib import Path

import cyclopts
import numpy as np

from fisheye_perception.cli.evaluate import format_table
from fisheye_perception.config.loader import load_room_config
from fisheye_perception.datasets.clips import Clip, read_clips, select_identified
from fisheye_perception.evaluation import matching
from fisheye_perception.evaluation.matching import CameraRig, build_recordings, get_camera_names
from fisheye_perception.tracking.tracker import Tracker
from fisheye_perception.types import Boxes

FPS = 1.5
CENTER_MISS_RATE = 0.05
RIM_MISS_RATE = 0.3
MEAN_MISS_FRAMES = 3
NOISE_FRACTIONS = [0.05, 0.05, 0.08, 0.08]  # of the box size: x, y, width and height
FALSE_BOXES_PER_FRAME = 0.5
MEAN_FALSE_BOX_FRAMES = 2


def degrade_boxes(frames: list[Boxes], rng: np.random.Generator) -> Iterator[Boxes]:
    """Yield one camera's boxes with bursts of misses, noise, and false boxes of similar scores."""
    all_xywha = np.concatenate([boxes.xywha for boxes in frames])
    is_missed = np.zeros(max(boxes.ids.max(initial=0) for boxes in frames) + 1, bool)
    false_xywha = all_xywha[:0]
    for boxes in frames:
        radius = min(boxes.image_size) / 2
        eccentricities = np.linalg.norm(boxes.xywha[:, :2] - radius, axis=1) / radius
        miss_rates = CENTER_MISS_RATE + (RIM_MISS_RATE - CENTER_MISS_RATE) * eccentricities**3
        odds = np.where(is_missed[boxes.ids], MEAN_MISS_FRAMES - 1, miss_rates / (1 - miss_rates))
        is_missed[boxes.ids] = rng.random(len(boxes)) < odds / MEAN_MISS_FRAMES
        false_xywha = false_xywha[rng.random(len(false_xywha)) > 1 / MEAN_FALSE_BOX_FRAMES]
        new_count = rng.poisson(FALSE_BOXES_PER_FRAME / MEAN_FALSE_BOX_FRAMES)
        false_xywha = np.r_[false_xywha, rng.choice(all_xywha, new_count)]
        true_xywha = boxes.xywha[~is_missed[boxes.ids]]
        xywha = np.r_[true_xywha, false_xywha]
        sizes = np.sqrt(xywha[:, 2] * xywha[:, 3])
        noise = rng.normal(0, NOISE_FRACTIONS, (len(xywha), 4))
        xywha[:, :4] += noise * np.c_[sizes, sizes, xywha[:, 2:4]]
        true_scores = rng.uniform(0.4, 1, len(true_xywha))
        scores = np.r_[true_scores, rng.uniform(0.3, 0.7, len(false_xywha))]
        yield Boxes.from_arrays(xywha, scores, boxes.image_size)


def track_boxes(frames: list[Boxes]) -> list[Boxes]:
    """Return what `fisheye track` would write."""
    tracker = Tracker()
    return [tracker.update(index / FPS, boxes) for index, boxes in enumerate(frames)]


def compare_methods(frida: Path, room: Path, seed: int = 0) -> None:
    """Print each method's count error, from the degraded boxes and from their tracks."""
    rng = np.random.default_rng(seed)
    clips = [
        clip.with_boxes(select_identified(frame.boxes) for frame in clip.frames)
        for clip in read_clips(frida)
    ]
    rig = CameraRig(load_room_config(room), get_camera_names(clips), FPS)
    detections = [list(degrade_boxes([frame.boxes for frame in c.frames], rng)) for c in clips]
    for title, clip_boxes in [("Boxes", detections), ("Tracks", map(track_boxes, detections))]:
        predictions = build_recordings(list(map(Clip.with_boxes, clips, clip_boxes)))
        report = matching.evaluate_counting(
            rig, build_recordings(clips), predictions, matching.list_feature_sets([]), None
        )
        print(title, format_table(list(report.items()), matching.COUNTING_COLUMNS), sep="\n")


if __name__ == "__main__":
    cyclopts.run(compare_methods)
