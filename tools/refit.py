"""Refits what depends on the detector's weights: `./run python tools/refit.py DATA`."""

import json
import logging
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path

import cyclopts

from fisheye_perception.config.room import ModelConfig
from fisheye_perception.detection.registry import load_model
from fisheye_perception.detection.scoring import ScoreCalibration
from fisheye_perception.files import write_atomically
from fisheye_perception.runtime import PARAMETERS_PATH
from fisheye_perception.tracking.state import TrackerConfig
from fisheye_perception.training.refit import (
    ParameterFit,
    detect_image_scenes,
    read_recorded_scenes,
)


def refit_parameters(
    data_directory: Path, /, *, output: Path = PARAMETERS_PATH, cross_validate: bool = True
) -> None:
    """Fit the score calibration and the tracker to the shipped weights.

    Parameters
    ----------
    data_directory
        Labeled scenes, in the layout that the training guide in docs/ gives.
    output
        The JSON file to write. By default, the package's own.
    cross_validate
        Also print each scene's metrics with parameters that were fitted without it.
    """
    # Every evaluation would repeat the warnings about duplicate ids.
    disable_warnings = partial(logging.disable, logging.WARNING)
    disable_warnings()
    image_scenes = list(detect_image_scenes(data_directory, load_model(ModelConfig())))
    if not any(scene.is_sequence for scene in image_scenes):
        raise SystemExit(f"error: {data_directory}: no frames/*.json has `fps` or `video_fps`")
    recorded_scenes = list(read_recorded_scenes(data_directory))
    with ProcessPoolExecutor(initializer=disable_warnings) as executor:
        start = ScoreCalibration.load(), TrackerConfig.load()
        fit = ParameterFit(image_scenes, recorded_scenes, *start, executor)
        sections = {
            "score_calibration": asdict(fit.calibration),
            "tracker": asdict(fit.fit_tracker()),
        }
        rounded = {
            section: {name: float(f"{value:.3g}") for name, value in values.items()}
            for section, values in sections.items()
        }
        with write_atomically(output.resolve()) as temporary_path:
            temporary_path.write_text(json.dumps(rounded, indent=2) + "\n", encoding="utf-8")
        print(f"Wrote {output.resolve()}", flush=True)
        for name, metrics in fit.cross_validate().items() if cross_validate else ():
            print(f"{name:32}", *(f"{key} {value:5.1f}" for key, value in metrics.items()))


if __name__ == "__main__":
    cyclopts.run(refit_parameters)
