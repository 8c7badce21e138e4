"""Labeled fisheye images of simulated rooms, which a run renders once."""

from pathlib import Path

import cv2

from fisheye_perception.datasets.box_file import BoxFrame, read_box_file, write_box_file
from fisheye_perception.datasets.coco import CocoImage
from fisheye_perception.files import write_atomically
from fisheye_perception.progress import show_progress
from fisheye_perception.simulation.human import load_body_model
from fisheye_perception.simulation.scene import render_random_room
from fisheye_perception.training.samples import LabeledImages, load_image

MAX_TEXTURE_COUNT = 1000


def render_rooms(directory: Path, room_count: int, photos: list[CocoImage]) -> LabeledImages:
    """Return the images, and reuse those in `directory`. Empty `photos` serve as textures."""
    label_paths = [directory / f"room_{seed}.json" for seed in range(room_count)]
    if missing_seeds := [seed for seed, path in enumerate(label_paths) if not path.exists()]:
        empty_photos = [photo for photo in photos if photo.is_empty][:MAX_TEXTURE_COUNT]
        textures = [load_image(photo.path) for photo in empty_photos]
        body_model = load_body_model()
    for seed in show_progress(missing_seeds, "Rendering rooms", len(missing_seeds)):
        with write_atomically(label_paths[seed]) as temporary_path:
            frames = []
            for index, (image, boxes) in enumerate(render_random_room(seed, body_model, textures)):
                path = directory / f"room_{seed}_{index}.jpg"
                # `imwrite` would fail silently, and a resumed run would trust this room.
                path.write_bytes(cv2.imencode(".jpg", image)[1].tobytes())
                frames.append(BoxFrame(path.stem, path.name, boxes))
            write_box_file(temporary_path, frames)
    frames = [frame for path in label_paths for frame in read_box_file(path)]
    return [(directory / frame.file_name, frame.boxes) for frame in frames]
