"""A Kalman filter on the ground plane, with a damped velocity and speed-dependent process noise."""

import math

import numpy as np

from fisheye_perception.geometry.boxes import get_centers
from fisheye_perception.tracking import state
from fisheye_perception.tracking.association import CandidatePairs
from fisheye_perception.tracking.state import NominalGroundPlane, TrackerConfig, TrackMeasurements
from fisheye_perception.types import Array

VELOCITY_TIME_CONSTANT_SECONDS = 0.7  # about one step, after which a person may turn or stop


def predict(
    tracks: Array, elapsed: float, ground_plane: NominalGroundPlane, config: TrackerConfig
) -> None:
    """Advance `tracks` in place by `elapsed` seconds."""
    velocity_decay = math.exp(-elapsed / VELOCITY_TIME_CONSTANT_SECONDS)
    travel_time = VELOCITY_TIME_CONSTANT_SECONDS * (1 - velocity_decay)
    speeds = state.get_speeds(tracks)
    noise = config.stationary_process_noise + config.moving_process_noise * speeds
    covariance = tracks["position_velocity_covariance"]
    velocity_variance = tracks["velocity_variance"]
    tracks["position_variance"] += travel_time * (
        2 * covariance + travel_time * (velocity_variance + elapsed / 3 * noise)
    )
    tracks["position_velocity_covariance"] = (
        velocity_decay * (covariance + travel_time * velocity_variance) + travel_time**2 / 2 * noise
    )
    tracks["velocity_variance"] = velocity_decay**2 * velocity_variance + travel_time * noise
    size_noise = config.stationary_size_noise + config.moving_size_noise * speeds * speeds
    tracks["size_variance"] += elapsed * size_noise
    tracks["time_since_update"] += elapsed
    tracks["position"] += travel_time * tracks["velocity"]
    tracks["velocity"] *= velocity_decay
    _update_boxes(tracks, ground_plane)


def correct(
    tracks: Array,
    matches: CandidatePairs,
    measurements: TrackMeasurements,
    ground_plane: NominalGroundPlane,
) -> None:
    """Update `tracks` in place. They are the matched tracks, in the order of `matches`."""
    detection_indices = matches.detection_indices
    measurement_variance = measurements.variances[detection_indices]
    innovation = measurements.positions[detection_indices] - tracks["position"]
    innovation_variance = tracks["position_variance"] + measurement_variance
    position_gain = tracks["position_variance"] / innovation_variance
    velocity_gain = tracks["position_velocity_covariance"] / innovation_variance
    tracks["position"] += position_gain * innovation
    tracks["velocity"] += velocity_gain * innovation
    tracks["velocity_variance"] -= velocity_gain * tracks["position_velocity_covariance"]
    tracks["position_variance"] = position_gain * measurement_variance
    tracks["position_velocity_covariance"] = velocity_gain * measurement_variance

    size_gain = tracks["size_variance"] / (tracks["size_variance"] + measurement_variance)
    tracks["size_variance"] = size_gain * measurement_variance
    xywha, predicted = tracks["xywha"], matches.predicted_xywha
    xywha[:, 2:4] = predicted[:, 2:4] * np.exp(size_gain[:, None] * matches.log_size_ratios)
    angle_innovation = measurements.xywha[detection_indices, 4] - predicted[:, 4]
    xywha[:, 4] = predicted[:, 4] + size_gain * angle_innovation
    _update_boxes(tracks, ground_plane)


def _update_boxes(tracks: Array, ground_plane: NominalGroundPlane) -> None:
    """Move each track's box to the pixel of its position."""
    xywha = tracks["xywha"]
    get_centers(xywha)[:], scales = ground_plane.to_image(tracks["position"])
    tracks["body_size"] = state.get_pixel_sizes(xywha) * scales
