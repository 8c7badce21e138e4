"""The result of a calibration, as a table and as a floor plan."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.types import BgrImage, ComplexPoints
from fisheye_perception.visualization import FONT

PLAN_SIZE_PIXELS = 1000
MARGIN_PIXELS = 70
MAX_GRID_LINES = 40
MAX_DRAWN_PEOPLE = 20_000
GRID_COLOR = (225, 225, 225)
TEXT_COLOR = (70, 70, 70)
PERSON_COLOR = (215, 160, 90)
CAMERA_COLOR = (40, 40, 210)
CONTROL_POINT_COLOR = (40, 140, 30)


class Residuals(NamedTuple):
    """The reprojection error of one camera."""

    box_count: int  # of boxes matched in another camera; all, in a single-camera room
    median_pixels: float
    median_degrees: float
    position_stddev: float  # meters, of the floor positions that the camera measures


class Calibration(NamedTuple):
    """Results by camera name, and the floor positions of the people that they are based on."""

    lenses: dict[str, Lens]
    poses: dict[str, Pose]
    residuals: dict[str, Residuals]
    person_positions: ComplexPoints


def format_camera_table(calibration: Calibration) -> list[str]:
    """Return the lines of a table of poses, with the residuals if there are any."""
    rows = [["camera", "x", "y", "height", "yaw", "tilt", "focal"]]
    legend = []
    if calibration.residuals:
        rows[0] += ["boxes", "pixels", "degrees", "doubt"]
        legend = ["pixels, degrees: median residual. doubt: position uncertainty in meters."]
    for name, pose in calibration.poses.items():
        tilt = np.degrees(np.arccos(np.clip(-pose.matrix[2, 2], -1, 1)))
        row = [name, *(f"{value:z.2f}" for value in pose.position)]
        row += [f"{value:z.1f}" for value in (pose.yaw, tilt, calibration.lenses[name].focal[0])]
        if name in calibration.residuals:
            row += map(format, calibration.residuals[name], ["d", ".1f", ".2f", ".2f"])
        rows.append(row)
    width = max(len(row[0]) for row in rows)
    lines = [name.ljust(width) + "".join(f" {cell:>7}" for cell in cells) for name, *cells in rows]
    return lines + legend


class _Canvas:
    """A white image with a labeled grid that covers the floor between two corners."""

    def __init__(self, minimum: complex, maximum: complex) -> None:
        extent = max((maximum - minimum).real, (maximum - minimum).imag)
        spacings = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
        self.spacing = step = next(step for step in spacings if extent / step <= MAX_GRID_LINES)
        xs = range(math.floor(minimum.real / step) * step, math.ceil(maximum.real) + step, step)
        ys = range(math.floor(minimum.imag / step) * step, math.ceil(maximum.imag) + step, step)
        self._top_left = complex(xs[0], ys[-1])
        self._scale = PLAN_SIZE_PIXELS / max(xs[-1] - xs[0], ys[-1] - ys[0])
        right, bottom = self.to_pixel(complex(xs[-1], ys[0]))
        width = max(right + MARGIN_PIXELS, PLAN_SIZE_PIXELS)
        self.image = np.full((bottom + MARGIN_PIXELS, width, 3), 255, np.uint8)
        for x in xs:
            column, _ = self.to_pixel(x)
            cv2.line(self.image, (column, MARGIN_PIXELS), (column, bottom), GRID_COLOR)
            if x % (step * math.ceil(len(str(x)) / 3)) == 0:
                self.draw_text(str(x), column - 5 * len(str(x)), bottom + 24)
        for y in ys:
            _, row = self.to_pixel(1j * y)
            cv2.line(self.image, (MARGIN_PIXELS, row), (right, row), GRID_COLOR)
            self.draw_text(str(y), max(MARGIN_PIXELS - 12 - 10 * len(str(y)), 0), row + 5)

    def to_pixel(self, position: complex) -> tuple[int, int]:
        offset = (position - self._top_left) * self._scale
        return round(MARGIN_PIXELS + offset.real), round(MARGIN_PIXELS - offset.imag)

    def draw_text(self, text: str, x: int, y: int, color: tuple[int, ...] = TEXT_COLOR) -> None:
        cv2.putText(self.image, text, (x, y), FONT, 0.5, color, 1, cv2.LINE_AA)


def draw_floor_plan(calibration: Calibration, control_points: list[complex]) -> BgrImage:
    """Draw cameras, people and control points from above. No camera image is shown."""
    people = calibration.person_positions
    people = people[np.isfinite(people)][:: len(people) // MAX_DRAWN_PEOPLE + 1]
    people = np.c_[people.real, people.imag]
    extremes = [pose.position[:2] for pose in calibration.poses.values()]
    extremes += [(point.real, point.imag) for point in control_points]
    if len(people):  # percentiles, as false boxes near the horizon lie far outside the room
        extremes += np.percentile(people, [0.5, 99.5], axis=0).tolist()
    minimum, maximum = np.min(extremes, 0) - 1, np.max(extremes, 0) + 1
    canvas = _Canvas(complex(*minimum), complex(*maximum))
    image = canvas.image
    for person in people[((people >= minimum) & (people <= maximum)).all(1)] @ [1, 1j]:
        cv2.circle(image, canvas.to_pixel(person), 2, PERSON_COLOR, cv2.FILLED, cv2.LINE_AA)
    for pixel in map(canvas.to_pixel, control_points):
        cv2.drawMarker(image, pixel, CONTROL_POINT_COLOR, cv2.MARKER_TILTED_CROSS, 16, 2)
    for name, pose in calibration.poses.items():
        x, y = canvas.to_pixel(complex(*pose.position[:2]))
        up_x, up_y, _ = -pose.matrix[:, 1]
        tip = round(x + 45 * up_x), round(y - 45 * up_y)
        cv2.circle(image, (x, y), 7, CAMERA_COLOR, cv2.FILLED, cv2.LINE_AA)
        cv2.arrowedLine(image, (x, y), tip, CAMERA_COLOR, 2, cv2.LINE_AA, tipLength=0.25)
        label = f"{name}, {pose.position[2]:.2f} m up"
        canvas.draw_text(label, x - 4 * len(label), y + (28 if up_y > 0 else -18), CAMERA_COLOR)
    title = f"From above: x to the right, y up, squares of {canvas.spacing} m."
    legend = "Dots: people. Arrows: toward the top of each camera's image. Crosses: control points."
    canvas.draw_text(title, MARGIN_PIXELS, 26)
    canvas.draw_text(legend, MARGIN_PIXELS, 50)
    return image
