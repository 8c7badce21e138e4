import pickle
from itertools import product

import av
import cv2
import numpy as np
import pytest

from fisheye_perception.detection.background import HOLD_TIMEOUTS_SECONDS, BackgroundModel
from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.scoring import ScoreCalibration

CALIBRATION = ScoreCalibration(
    slope=2, intercept=0, active_bonus=1.5, static_penalty=4, arrival_score=0.62, clear_score=0.8
)
SIDE = 256
OBJECT_SIZE = 40
every_rate = pytest.mark.parametrize("fps", [0.25, 2, 8])


def make_texture(seed, side):
    """Return gray rectangles, which have edges and flat areas as a room has."""
    rng, texture = np.random.default_rng(seed), np.full((side, side), 120, np.uint8)
    for x, y, width, height in rng.integers([-9, -9, 6, 6], [side, side, 30, 30], (side, 4)):
        texture[max(y, 0) : y + height, max(x, 0) : x + width] = rng.integers(30, 220)
    return texture


ROOM = make_texture(0, SIDE)
CHAIR = make_texture(1, OBJECT_SIZE)
PERSON = make_texture(2, OBJECT_SIZE)
NOISE = np.random.default_rng(0).normal(0, 1, (7, SIDE, SIDE))


def move_arm(step):
    person = PERSON.copy()
    person[14:24, 14:24] = np.random.default_rng(step).integers(30, 220, (10, 10))
    return person


def render(objects, index=0, noise_stddev=2, relight=lambda image: image):
    """Return an image and its detections, from (texture, x, raw score) of each object."""
    image = ROOM.copy()
    for texture, x, _ in reversed(objects):
        image[100 : 100 + OBJECT_SIZE, x : x + OBJECT_SIZE] = texture
    noisy = (relight(image.astype(float)) + noise_stddev * NOISE[index % len(NOISE)]).clip(0, 255)
    rows = [(x + 20, 120, OBJECT_SIZE, OBJECT_SIZE, 0, score) for _, x, score in objects]
    return cv2.cvtColor(noisy.astype(np.uint8), cv2.COLOR_GRAY2BGR), np.reshape(rows, (-1, 6))


def run_model(timestamps, get_frame):
    """Return the scores of each frame. `get_frame` takes the timestamp and the frame's index."""
    model, scores = BackgroundModel(CALIBRATION), []
    for index, timestamp in enumerate(timestamps):
        image, detections = get_frame(timestamp, index)
        activities = model.update(timestamp, ImagePyramid(image), detections)
        scores.append(CALIBRATION.compute_scores(detections[:, 5], activities))
    return scores


def count_people(timestamps, get_frame):
    return np.array([(scores >= 0.5).sum() for scores in run_model(timestamps, get_frame)])


def make_timestamps(fps, duration):
    """Return timestamps at `fps` for 30 s, and then at most every 20 s."""
    return np.r_[np.arange(0, 30, 1 / fps), np.arange(30, duration, max(20, duration / 60))]


def get_seated_person(timestamp):
    """Someone who moves an arm for 20 s, and then keeps perfectly still."""
    return (move_arm(int(min(timestamp, 20))), 100, 0.55)


def test_repeated_single_image_keeps_the_detectors_scores():
    scores = run_model(range(60), lambda *_: render([(CHAIR, 100, 0.6)]))
    assert np.ravel(scores) == pytest.approx(0.6**2 / (0.6**2 + 0.4**2))


def test_unrelated_images_keep_the_detectors_scores():
    def get_frame(_, index):
        return render([(CHAIR, 100, 0.5)], relight=lambda _: make_texture(index, SIDE))

    assert np.ravel(run_model(range(10), get_frame)) == pytest.approx(0.5)


@every_rate
def test_furniture_is_suppressed_within_seconds(fps):
    timestamps = make_timestamps(fps, 200)
    counts = count_people(timestamps, lambda _, index: render([(CHAIR, 100, 0.7)], index))
    assert counts[0] == 1
    assert not counts[timestamps > 2].any()


@every_rate
def test_clear_person_is_counted_without_ever_moving(fps):
    timestamps = make_timestamps(fps, 2 * HOLD_TIMEOUTS_SECONDS[-1])
    assert count_people(timestamps, lambda _, index: render([(PERSON, 100, 0.85)], index)).all()


@every_rate
def test_faint_person_who_has_moved_is_counted_while_still(fps):
    timestamps = make_timestamps(fps, HOLD_TIMEOUTS_SECONDS[-1] + 100)
    counts = count_people(timestamps, lambda t, index: render([get_seated_person(t)], index))
    assert counts[timestamps < HOLD_TIMEOUTS_SECONDS[-1]].all()
    assert counts[-1] == 0


@pytest.mark.parametrize("fps", [0.25, 2, 30])
def test_moving_person_gains_score(fps):
    def get_frame(timestamp, index):
        return render([(PERSON, 10 + int(12 * timestamp), 0.4)], index)

    assert count_people(np.arange(0, 16, 1 / fps), get_frame)[int(fps) + 1 :].all()


@every_rate
def test_vacated_chair_does_not_inherit_the_hold(fps):
    def get_frame(timestamp, index):
        return render(
            [get_seated_person(timestamp) if timestamp < 22 else (CHAIR, 100, 0.6)], index
        )

    timestamps = make_timestamps(fps, 100)
    assert not count_people(timestamps, get_frame)[timestamps >= 60].any()


@every_rate
def test_pushed_chair_is_suppressed_within_two_minutes(fps):
    def get_frame(timestamp, index):
        return render(
            [(CHAIR, int(np.interp(timestamp, [10, 13, 15], [60, 119, 120])), 0.6)], index
        )

    timestamps = make_timestamps(fps, 300)
    assert not count_people(timestamps, get_frame)[timestamps > 120].any()


@every_rate
def test_person_who_walks_in_and_freezes_stays_counted(fps):
    def get_frame(timestamp, index):
        x = int(np.interp(timestamp, [8, 16], [0, 200]))
        return render([(PERSON, x, 0.7)] if timestamp > 8 else [], index)

    timestamps = make_timestamps(fps, 600)
    assert count_people(timestamps, get_frame)[timestamps > 8].all()


@pytest.mark.parametrize("fps", [1, 2, 8])
def test_coat_that_someone_leaves_is_suppressed_within_two_minutes(fps):
    def get_frame(timestamp, index):
        person = [(PERSON, int(np.interp(timestamp, [10, 18], [20, 210])), 0.9)] * int(
            4 < timestamp < 18
        )
        return render(person + [(CHAIR, 20, 0.7)] * int(timestamp > 11), index)

    timestamps = make_timestamps(fps, 300)
    assert not count_people(timestamps, get_frame)[timestamps > 120].any()


def test_stationary_person_survives_an_occlusion():
    def get_frame(timestamp, index):
        passer = [(make_texture(3, OBJECT_SIZE), 90, 0.9)] if 50 <= timestamp < 56 else []
        return render([*passer, get_seated_person(timestamp)], index)

    assert count_people(np.arange(0, 200), get_frame)[56:].tolist() == [1] * 144


def test_furniture_is_suppressed_again_after_someone_passes():
    def get_frame(timestamp, index):
        return render([(PERSON, min(10 + int(10 * timestamp), 210), 0.9), (CHAIR, 120, 0.6)], index)

    scores = np.array(run_model(np.arange(0, 100, 0.5), get_frame))[5:]
    assert scores[:, 0].min() > 0.5
    assert scores[-5:, 1].max() < 0.5


COLUMNS = np.arange(SIDE)
LIGHTING_CHANGES = {
    "dusk": lambda image, t: image * np.interp(t, [30, 90], [1, 0.15]),
    "switch": lambda image, t: image * (0.25 if 40 < t < 70 else 1),
    "one lamp": lambda image, t: image * (0.2 + np.exp(-((COLUMNS / 90) ** 2)) if t > 40 else 1),
    "infrared": lambda image, t: 60 + np.abs(image - 110) if t > 40 else image,
    "flicker": lambda image, t: image * (1 + 0.2 * np.sin(COLUMNS[:, None] / 25 + 77 * t)),
}


@pytest.mark.parametrize(("name", "fps"), [*product(LIGHTING_CHANGES, [0.25, 2]), ("flicker", 8)])
def test_lighting_change_keeps_the_person_and_not_the_chair(fps, name):
    def get_frame(timestamp, index):
        objects = [(CHAIR, 30, 0.7), get_seated_person(timestamp)]
        return render(
            objects, index, relight=lambda image: LIGHTING_CHANGES[name](image, timestamp)
        )

    timestamps = np.arange(0, 100, 1 / fps)
    scores = np.array(run_model(timestamps, get_frame))[timestamps > 4]
    assert np.mean(scores[:, 0] >= 0.5) < 0.005  # the tracker rejects a single frame
    assert scores[:, 1].min() > 0.5


def test_heavy_noise_does_not_activate_furniture():
    counts = count_people(range(60), lambda _, index: render([(CHAIR, 100, 0.7)], index, 14))
    assert not counts[3:].any()


def test_h264_key_frames_do_not_activate_furniture():
    encoder, decoder = av.CodecContext.create("libx264", "w"), av.CodecContext.create("h264", "r")
    encoder.width = encoder.height = 4 * SIDE
    encoder.pix_fmt = "yuv420p"
    encoder.thread_count = 1  # the same stream on every machine
    encoder.options = {"crf": "30", "preset": "veryfast", "g": "20", "tune": "zerolatency"}

    def get_frame(_, index):
        image, detections = render([(CHAIR, 100, 0.7)], index, 4)
        image = cv2.resize(image, None, fx=4, fy=4)
        [packet] = encoder.encode(av.VideoFrame.from_ndarray(image, "bgr24"))
        return decoder.decode(packet)[0].to_ndarray(format="bgr24"), detections * [4, 4, 4, 4, 1, 1]

    assert not count_people(np.arange(0, 30, 0.5), get_frame)[8:].any()


def test_screen_with_changing_content_is_suppressed_within_two_minutes():
    def get_frame(timestamp, index):
        image, detections = render([(make_texture(index, OBJECT_SIZE), 100, 0.7)], index)
        return image, detections[: int(timestamp % 10 < 3)]

    timestamps = np.arange(0, 200, 0.5)
    assert not count_people(timestamps, get_frame)[timestamps > 120].any()


@pytest.mark.parametrize(("timestamp", "side"), [(1, SIDE), (20, 300)])
def test_earlier_timestamp_or_new_image_size_resets_the_model(timestamp, side):
    model = BackgroundModel(CALIBRATION)
    for index in range(10):
        image, detections = render([(CHAIR, 100, 0.7)], index)
        activities = model.update(index, ImagePyramid(image), detections)
    assert activities == [-1]
    assert model.update(timestamp, ImagePyramid(cv2.resize(image, (side, side))), detections) == [0]


def test_memory_is_bounded():
    model, sizes = BackgroundModel(CALIBRATION), []
    for index in range(60):
        image, detections = render([(CHAIR, 100, 0.7)], index)
        model.update(5 * index, ImagePyramid(image), detections)
        sizes.append(len(pickle.dumps(model)))
    assert sizes[-1] <= sizes[20] * 1.01


@pytest.mark.filterwarnings("error")
def test_any_boxes_give_activities_in_range(rng):
    model, shape = BackgroundModel(CALIBRATION), (*rng.integers(16, 700, 2), 3)
    for timestamp in rng.exponential(2, 30).cumsum():
        image = (rng.integers(0, 256, shape) * rng.choice([0, 0.02, 1])).astype(np.uint8)
        low, high = [-300, -300, 0.1, 0.1, -360, 0], [900, 900, 1000, 1000, 360, 1]
        detections = rng.uniform(low, high, (rng.choice([0, 1, 40]), 6))
        activities = model.update(timestamp, ImagePyramid(image), detections)
        assert activities.shape == (len(detections),)
        assert (np.abs(activities) <= 1).all()
