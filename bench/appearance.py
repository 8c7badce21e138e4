"""Scores the baseline's appearance features over time in one camera: `bench/appearance.py`."""

from itertools import product
from pathlib import Path

import cyclopts

from fisheye_perception.config.fusion import FusionConfig
from fisheye_perception.datasets.clips import read_clips, select_identified
from fisheye_perception.detection.registry import load_feature_extractors
from fisheye_perception.evaluation.matching import (
    MatchingMetrics,
    add_clip_features,
    list_feature_sets,
)
from fisheye_perception.fusion.baseline import compute_appearance_distances

FRAME_GAPS = (1, 5, 20)


def score_features(labels: Path, ctl_checkpoint: Path | None = None) -> None:
    """Print QMS and mAP of matching each frame with a later one, for each gap in frames."""
    extractors = load_feature_extractors(
        ["ch", "dl"] if ctl_checkpoint else ["ch"], ctl_checkpoint, None
    )
    feature_sets = {
        name: features
        for name, features in list_feature_sets([*extractors]).items()
        if {*features} <= {*extractors}
    }
    for clip in read_clips(labels):
        clip = add_clip_features(clip, extractors)
        frames = [select_identified(frame.boxes) for frame in clip.frames]
        for (set_name, features), gap in product(feature_sets.items(), FRAME_GAPS):
            metrics = MatchingMetrics()
            for query, gallery in zip(frames, frames[gap:], strict=False):
                distances = [compute_appearance_distances(f, query, gallery) for f in features]
                is_same = query.ids[:, None] == gallery.ids
                metrics.add_distances(is_same, distances, FusionConfig().temperature)
            print(
                clip.name,
                set_name,
                f"gap {gap}:",
                metrics.compute_metrics(),
                f"of {metrics.possible_count}",
            )


if __name__ == "__main__":
    cyclopts.run(score_features)
