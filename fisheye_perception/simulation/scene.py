"""Seeded scenes: an animated classroom for videos, and randomized rooms for training."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fisheye_perception.config.camera import lens_to_raw_config, pose_to_raw_config
from fisheye_perception.config.editor import write_room_config
from fisheye_perception.config.room import FORMAT_VERSION
from fisheye_perception.datasets.box_file import BoxFrame, write_box_file
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.geometry.pose import Pose
from fisheye_perception.io.video import open_video_writer
from fisheye_perception.simulation import classroom, human
from fisheye_perception.simulation.classroom import Layout
from fisheye_perception.simulation.human import Actor, Avatar, BodyModel
from fisheye_perception.simulation.mesh import MaterialSampler
from fisheye_perception.simulation.renderer import Renderer
from fisheye_perception.timing import DEFAULT_RATE
from fisheye_perception.types import Array, BgrImage, Boxes

CEILING_HEIGHT_METERS = 3.0
SIT_DOWN_SECONDS = 1.2
POSTURE_INTERVAL_SECONDS = 7.0  # from one seated posture to the next
STRIDE_LENGTH_METERS = 1.4
TRAINING_CAMERAS_PER_ROOM = 2
TRAINING_IMAGES_PER_CAMERA = 2


@dataclass(frozen=True)
class _Animation:
    """One person's walk from the door to a seat, and back."""

    avatar: Avatar
    route: Array
    entry_time: float
    exit_time: float
    speed: float
    seed: int

    def make_actor(self, timestamp: float) -> Actor:
        elapsed, remaining = timestamp - self.entry_time, self.exit_time - timestamp
        route_distances = np.r_[0, np.linalg.norm(np.diff(self.route, axis=0), axis=1).cumsum()]
        distance = min(elapsed, remaining) * self.speed
        previous_position, position, next_position = (
            np.array([np.interp(distance + step, route_distances, axis) for axis in self.route.T])
            for step in (-0.4, 0, 0.4)
        )
        seated_duration = (distance - route_distances[-1]) / self.speed
        seated_weight = float(np.clip(seated_duration / SIT_DOWN_SECONDS, 0, 1))
        direction = (next_position - previous_position) * (1 if elapsed < remaining else -1)
        heading = np.arctan2(direction[0], -direction[1]) * max(1 - 3 * seated_weight, 0)
        stride = 0.38 * np.sin(2 * np.pi * distance / STRIDE_LENGTH_METERS)
        walking = human.sample_upright_posture(np.random.default_rng(self.seed), stride)
        step, phase = divmod(timestamp / POSTURE_INTERVAL_SECONDS + self.seed % 100 / 100, 1)
        start, end = (
            human.sample_seated_posture(np.random.default_rng([self.seed, int(step) + offset]))
            for offset in (0, 1)
        )
        posture = walking.interpolate(start.interpolate(end, min(4 * phase, 1)), seated_weight)
        return self.avatar.make_actor(posture, position, heading)


class ClassroomScene:
    """Half of the people stay seated. The rest enter and leave within `duration`, so clips loop."""

    def __init__(
        self, camera_count: int, person_count: int, duration: float, image_side: int, seed: int
    ) -> None:
        rng = np.random.default_rng(seed)
        materials = MaterialSampler(rng)
        body_model = human.load_body_model()
        self._layout = layout = Layout.from_person_count(person_count, CEILING_HEIGHT_METERS)
        meshes = classroom.make_enclosure(layout, materials)
        meshes += classroom.make_desk_rows(layout, materials, classroom.make_plain_chair(materials))
        self._animations = []
        seated_count = person_count // 2
        for index, seat in enumerate(rng.permutation(layout.seats)[:person_count]):
            order = (index - seated_count) / (person_count - seated_count)
            times = duration * (0.04 + 0.28 * order), duration * (0.7 + 0.28 * order)
            if index < seated_count:
                times = -1e6, duration + 1e6
            avatar = Avatar(index + 1, body_model, materials)
            speed = rng.uniform(1.0, 1.25)
            posture_seed = int(rng.integers(2**31))
            route = layout.plan_route(seat)
            self._animations.append(_Animation(avatar, route, *times, speed, posture_seed))
        light = np.array([0.15, 0.2, 0.55])
        self._renderers = {
            f"camera_{number}": Renderer(_sample_lens(image_side, rng), pose, meshes, light)
            for number, pose in enumerate(layout.sample_camera_poses(camera_count, rng), 1)
        }

    def write_recording(self, directory: Path, fps: float, frame_indices: Iterable[int]) -> None:
        """Write a video for each camera, and the ground truth in `truth/`."""
        (truth_directory := directory / "truth").mkdir(parents=True)
        labels: dict[str, list[BoxFrame]] = {name: [] for name in self._renderers}
        counts: list[tuple[object, ...]] = [("time", "count")]
        positions: list[tuple[object, ...]] = [("time", "person_id", "x", "y")]
        with ExitStack() as stack:
            writers = {
                name: stack.enter_context(open_video_writer(directory / f"{name}.mp4", fps))
                for name in self._renderers
            }
            for index in frame_indices:
                timestamp = index / fps
                image_id = f"{index + 1:06d}"
                actors = [
                    animation.make_actor(timestamp)
                    for animation in self._animations
                    if animation.entry_time <= timestamp <= animation.exit_time
                ]
                for name, write_image in writers.items():
                    image, boxes = self._renderers[name].render(actors)
                    write_image(image)
                    labels[name].append(BoxFrame(image_id, f"{image_id}.jpg", boxes))
                occupants = [actor for actor in actors if actor.position[0] >= 0]  # inside the door
                counts.append((time_text := f"{timestamp:.3f}", len(occupants)))
                for actor in occupants:
                    positions.append((time_text, actor.person_id, *actor.position.round(3)))
        for name, frames in labels.items():
            write_box_file(truth_directory / f"{name}.json", frames)
        for file_name, rows in (("counts.csv", counts), ("positions.csv", positions)):
            with (truth_directory / file_name).open("w", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)

    def write_config(self, path: Path, room_name: str, fps: float) -> None:
        """Write the room file, with the true calibration, for the videos beside `path`."""
        cameras = {
            name: {
                "source": f"{name}.mp4",
                "lens": lens_to_raw_config(renderer.lens),
                "pose": pose_to_raw_config(renderer.pose),
            }
            for name, renderer in self._renderers.items()
        }
        raw_config = {"version": FORMAT_VERSION, "name": room_name, "rate": min(fps, DEFAULT_RATE)}
        heading = f"A simulated room of {self._layout.width:.1f} x {self._layout.depth:.1f} m."
        write_room_config(path, raw_config | {"cameras": cameras}, heading)


def render_random_room(
    seed: int, body_model: BodyModel, photos: Sequence[BgrImage]
) -> Iterator[tuple[BgrImage, Boxes]]:
    """Yield labeled images of one domain-randomized room. `photos` serve as textures."""
    rng = np.random.default_rng([1, seed])
    materials = MaterialSampler(rng, photos if rng.random() < 0.75 else ())
    height = rng.uniform(2.5, 3.4) if rng.random() < 0.7 else rng.uniform(3.4, 6)
    layout = Layout.from_person_count(int(rng.integers(4, int(10 * height))), height)
    if rng.random() < 0.45:
        meshes = classroom.make_desk_rows(layout, materials, classroom.sample_chair(materials))
        seats = np.c_[layout.seats, np.zeros(len(layout.seats))]
        standing = layout.sample_placements(16, rng)
        walkways = np.unique(layout.seats[:, 1]) + classroom.WALKWAY_OFFSET_METERS
        standing[:, 1] = rng.choice([*walkways, 0.8, 1.5], len(standing))
    else:
        count = int(layout.width * layout.depth / rng.uniform(1, 2.5))
        seats, props, standing = np.array_split(layout.sample_placements(count, rng), 3)
        meshes = classroom.make_scattered_furniture(seats, props, materials)
    meshes += classroom.make_enclosure(layout, materials)
    if rng.random() < 0.6:
        meshes += classroom.make_clutter(layout, materials)
    light = rng.uniform([-0.35, -0.35, 0.3], [0.35, 0.35, 0.8])
    for _ in range(TRAINING_CAMERAS_PER_ROOM):
        x, y = rng.uniform(0.15, 0.85, 2) * [layout.width, layout.depth]
        pose = Pose((x, y, height - 0.08), rng.uniform(0, 360), *rng.normal(0, 3, 2))
        renderer = Renderer(_sample_lens(1024, rng), pose, meshes, light)
        for _ in range(TRAINING_IMAGES_PER_CAMERA):
            people = enumerate(list(_sample_postures(seats, standing, rng)), 1)
            actors = [
                Avatar(person_id, body_model, materials).make_actor(posture, row[:2], row[2])
                for person_id, (row, posture) in people
            ]
            yield renderer.render(actors)


def _sample_postures(
    seats: Array, standing: Array, rng: np.random.Generator
) -> Iterator[tuple[Array, human.Posture]]:
    """Yield a random subset of the placements (x, y, heading), each with a posture."""
    for row in seats[rng.random(len(seats)) < rng.uniform(0.2, 0.7)]:
        if rng.random() < 0.2:
            yield row, human.sample_reclined_posture(rng)
        else:
            yield row, human.sample_seated_posture(rng)
    for row in standing[rng.random(len(standing)) < rng.uniform(0.3, 0.9)]:
        stride = rng.uniform(-0.4, 0.4) * (rng.random() < 0.6)
        if rng.random() < 0.12:
            yield row, human.sample_bent_posture(rng)
        else:
            yield row, human.sample_upright_posture(rng, stride)
        if rng.random() < 0.3:  # a companion
            offset = np.r_[0.55 * np.cos(row[2]), 0.55 * np.sin(row[2]), rng.normal()]
            yield row + offset, human.sample_upright_posture(rng)


def _sample_lens(image_side: int, rng: np.random.Generator) -> Lens:
    """Return a 180-degree lens whose image circle nearly fills a square image."""
    k1 = round(rng.uniform(-0.04, 0.01), 3)
    focal = round(0.485 * image_side / (np.pi / 2 * (1 + k1 * (np.pi / 2) ** 2)), 1)
    x, y = (image_side * rng.uniform(0.49, 0.51, 2)).round(1).tolist()
    return Lens((image_side, image_side), (x, y), (focal, focal), (k1,))
