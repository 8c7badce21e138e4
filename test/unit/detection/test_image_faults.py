import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.common import SHARED_DIRECTORY, needs_real_data, read_demo_images

from fisheye_perception.config.camera import CameraConfig
from fisheye_perception.detection.change_detector import ImagePyramid
from fisheye_perception.detection.image_faults import ImageFaultDetector, is_blank
from fisheye_perception.detection.mask import Mask
from fisheye_perception.geometry.lens import Lens
from fisheye_perception.io.frame import CameraFaultError

LENS = Lens.from_image_size((1024, 1024))
BLACK_IMAGE = np.zeros((1024, 1024, 3), np.uint8)


def get_codes(images, lens=None, mask=None, interval=5, detector=None):
    """Return each image's fault codes, joined by `+`."""
    detector = detector or ImageFaultDetector(0, lens)
    detector.reset_displacement(is_enabled=True)
    codes = []
    for index, image in enumerate(images):
        try:
            faults = detector.update(index * interval, ImagePyramid(image), mask)
            codes.append("+".join(fault.code for fault in faults))
        except CameraFaultError as error:
            codes.append(error.code)
    return codes


def sample_rays(image, rays, **euler_degrees):
    rotation = Rotation.from_euler("".join(euler_degrees), [*euler_degrees.values()], degrees=True)
    pixels = LENS.project(rays @ rotation.as_matrix().T).astype(np.float32)
    return cv2.remap(image, pixels, None, cv2.INTER_LINEAR)


def rotate_camera(image, tilt=0, yaw=0):
    rays = LENS.unproject(np.mgrid[1:1024:2, 1:1024:2].T)
    return sample_rays(image, rays, x=tilt, z=yaw) * (rays[..., 2:] > 0)


def render_perspective(image, yaw, side=512):
    x, y = np.meshgrid(*[np.linspace(-0.7, 0.7, side)] * 2)
    return sample_rays(image, np.dstack([x, y, np.ones_like(x)]), x=45, z=yaw)


def render_panorama(image, size):
    polar = cv2.warpPolar(image, (size[1] + 100, size[0]), (512, 512), 480, cv2.INTER_LINEAR)
    return cv2.rotate(polar[:, 100:], cv2.ROTATE_90_COUNTERCLOCKWISE)


def render_tiles(image):
    views = [render_perspective(image, yaw) for yaw in (0, 120, 240)]
    return np.vstack([np.hstack([image[::2, ::2], views[0]]), np.hstack(views[1:])])


def light_with_lamp(image, center=(400, 450)):
    distances = np.linalg.norm(np.mgrid[:1024, :1024].T - center, axis=2, keepdims=True)
    return (image * np.exp(-((distances / 170) ** 2))).astype(np.uint8)


def cover_left_part(image):
    covered = image.copy()
    covered[:, :400] = cv2.blur(image, (401, 401))[:, :400]
    return covered


def add_noise(rng, image, stddev):
    return np.clip(image + rng.normal(0, stddev, image.shape), 0, 255).astype(np.uint8)


def test_covered_lens_is_blank_with_any_color_noise_and_caption(rng, demo_image):
    lit = cv2.circle(np.zeros_like(demo_image), (512, 512), 490, (1, 1, 1), -1)
    glow = cv2.resize(rng.uniform(0, 255, (2, 2, 3)), (1024, 1024), interpolation=cv2.INTER_CUBIC)
    for cover in (0 * glow, glow * lit, 240 * lit, cv2.blur(demo_image, (301, 301))):
        covered = add_noise(rng, cover, rng.uniform(0, 12))
        origin = (200, int(rng.integers(50, 1000)))
        assert is_blank(cv2.putText(covered, "2027-01-06 12:00 Hall", origin, 0, 1, (255,) * 3, 2))


def test_dim_noisy_or_blurred_image_is_not_blank(rng, demo_image):
    blurred = cv2.GaussianBlur(demo_image, (0, 0), 5)
    assert not any(
        map(
            is_blank,
            [add_noise(rng, demo_image * 0.1, 1.5), add_noise(rng, demo_image, 20), blurred],
        )
    )


@pytest.mark.parametrize(
    ("source", "expected"), [("frames", "image_frozen"), ("still.jpg", ""), ("rtsp://camera", "")]
)
def test_repeats_are_frozen_despite_a_running_clock(demo_image, source, expected):
    images = [cv2.putText(demo_image.copy(), str(n), (5, 40), 0, 1, (255,) * 3) for n in range(4)]
    detector = ImageFaultDetector.from_config(CameraConfig.model_construct(source=source))
    assert get_codes(images, detector=detector) == ["", "", "", expected]


@pytest.mark.parametrize(
    "render",
    [
        render_tiles,
        lambda image: np.vstack(np.hsplit(render_panorama(image, (2048, 512)), 2)),
        lambda image: render_panorama(image, (1280, 720)),
        lambda image: render_panorama(image, (2560, 400))[:, :1280],
        lambda image: np.pad(render_panorama(image, (2048, 300)), [(362, 362), (0, 0), (0, 0)]),
    ],
    ids=["tiles", "double_panorama", "full_panorama", "half_panorama", "letterboxed"],
)
def test_tiled_or_panoramic_view_is_refused(demo_image, render):
    assert get_codes([render(demo_image)]) == ["image_layout"]


def test_view_with_upright_verticals_is_refused(rng):
    image = cv2.resize(rng.integers(256, size=(12, 12, 3), dtype=np.uint8), (960, 720))
    for x in range(30, 960, 45):
        cv2.line(image, (x, 40), (x, 300), (0, 0, 0), 6)
    assert get_codes([image]) == ["image_layout"]


def test_calibrated_camera_is_refused_if_its_first_view_is_dewarped(demo_image):
    assert get_codes([render_perspective(demo_image, 0)], LENS) == ["image_layout"]


def test_switch_to_a_dewarped_view_is_refused_until_it_is_undone(demo_image):
    view = render_perspective(demo_image, 0, 1024)
    codes = get_codes([demo_image, view, view, demo_image])
    assert codes == ["", "image_layout", "image_layout", ""]


@pytest.mark.parametrize("margins", [(230, 10), (220, 110), (260, 80), (160, 160)])
def test_cropped_or_full_frame_fisheye_has_no_fault(demo_image, margins):
    y, x = margins
    assert get_codes([demo_image[y:-y, x:-x]]) == [""]


def test_pool_of_a_lamp_is_not_taken_for_a_lost_image_circle(demo_image):
    full_frame = demo_image[162:-162, 162:-162]
    pool = cv2.circle(np.zeros_like(full_frame), (350, 350), 260, (1, 1, 1), cv2.FILLED)
    assert get_codes([full_frame * pool, full_frame]) == ["", ""]


@pytest.mark.parametrize("obscure", [lambda image: image // 25, light_with_lamp, cover_left_part])
def test_dim_or_partly_covered_view_is_obscured_while_it_lasts(demo_image, obscure):
    codes = get_codes([demo_image, *[obscure(demo_image)] * 3, demo_image], interval=600)
    assert codes == ["", *["view_obscured"] * 3, ""]


def test_plain_floor_is_not_obscured_after_a_crowd_has_left(demo_image):
    is_floor = np.linalg.norm(np.mgrid[:1024, :1024].T - 512, axis=2, keepdims=True) < 215
    empty = np.where(is_floor, demo_image // 20 + 120, demo_image)
    assert get_codes([empty, *[demo_image] * 3, empty], interval=600) == [""] * 5


def test_view_that_is_dim_from_the_start_is_obscured(demo_image):
    assert get_codes([light_with_lamp(demo_image)]) == ["view_obscured"]


def test_excluded_part_may_be_dark(demo_image):
    image = demo_image.copy()
    image[:, :450] //= 25
    mask = Mask(None, [((0, 0), (0.45, 0), (0.45, 1), (0, 1))])
    assert get_codes([image], LENS) + get_codes([image], LENS, mask) == ["view_obscured", ""]


@pytest.mark.parametrize(
    ("bottom", "expected"), [(1, "image_excluded"), (0.99, "image_excluded"), (0.8, "")]
)
def test_wholly_excluded_image_is_unusable(demo_image, bottom, expected):
    mask = Mask(None, [((0, 0), (1, 0), (1, bottom), (0, bottom))])
    assert get_codes([demo_image], mask=mask) == [expected]


def test_room_stays_dark_despite_noise_gain_and_a_running_clock(rng, demo_image):
    nights = [add_noise(rng, BLACK_IMAGE[::2, ::2] + level, 3) for level in (2, 10, 20, 20, 20)]
    for hour, night in enumerate(nights):
        cv2.putText(night, f"{hour * 11}:00", (150, 60), 0, 0.8, (255,) * 3, 2)
    assert get_codes([demo_image, *nights]) == ["", *["image_dark"] * 5]


@pytest.mark.parametrize(
    "change",
    [
        lambda _: cv2.circle(BLACK_IMAGE.copy(), (300, 600), 30, (60,) * 3, cv2.FILLED),
        lambda _: BLACK_IMAGE + 120,
        light_with_lamp,
    ],
    ids=["torch", "cover", "door"],
)
def test_change_ends_the_dark_state_until_the_view_is_clear(demo_image, change):
    images = [demo_image, BLACK_IMAGE, change(demo_image), BLACK_IMAGE, demo_image, BLACK_IMAGE]
    codes = get_codes(images)
    assert codes.pop(2) in ("image_blank", "view_obscured")
    assert codes == ["", "image_dark", "image_blank", "", "image_dark"]


def test_dusk_leads_to_the_dark_state(demo_image):
    codes = get_codes([demo_image, demo_image // 20, BLACK_IMAGE])
    assert codes == ["", "view_obscured", "image_dark"]


def test_image_that_is_black_from_the_start_is_blank():
    assert get_codes([BLACK_IMAGE] * 2) == ["image_blank"] * 2


@pytest.mark.parametrize(("tilt", "yaw"), [(5, 0), (0, 5), (0, 180), (20, 40)])
def test_rotation_is_a_fault_until_the_camera_is_restored(demo_image, tilt, yaw):
    rotated = rotate_camera(demo_image, tilt, yaw)
    codes = get_codes([demo_image, rotated, rotated, demo_image])
    assert codes == ["", "pose_drift", "pose_drift", ""]


def test_rotation_in_small_steps_accumulates(demo_image):
    codes = get_codes([rotate_camera(demo_image, yaw=yaw) for yaw in (0, 1, 2, 4)])
    assert codes == ["", "", "", "pose_drift"]


def test_rotation_in_the_dark_is_noticed_when_the_light_returns(demo_image):
    codes = get_codes([demo_image, BLACK_IMAGE, rotate_camera(demo_image, yaw=10)])
    assert codes == ["", "image_dark", "pose_drift"]


def test_people_and_lighting_are_no_rotation():
    images = read_demo_images("camera_1", 3, step=30)
    infrared = cv2.cvtColor(images[2][..., 2], cv2.COLOR_GRAY2BGR)
    assert get_codes([*images, images[1] // 3, infrared]) == [""] * 5


@needs_real_data
def test_real_frames_have_no_fault_but_the_rotation_of_the_workshop_camera():
    for directory in (SHARED_DIRECTORY / "data/frames").glob("*/"):
        images = (cv2.imread(str(path)) for path in sorted(directory.glob("*.jpg"))[::4])
        expected = {"", "pose_drift"} if directory.name == "workshop" else {""}
        assert set(get_codes(images)) == expected, directory.name


@pytest.mark.parametrize(
    ("change_image", "expected_code"),
    [(cover_left_part, "view_obscured"), (np.zeros_like, "image_dark"), (np.copy, "")],
)
def test_fault_between_periodic_checks_is_reported_at_once(demo_image, change_image, expected_code):
    images = [demo_image, demo_image, change_image(demo_image)]

    assert get_codes(images, interval=0.5) == ["", "", expected_code]


def test_gradual_dimming_is_reported_like_a_sudden_one(demo_image):
    images = [cv2.convertScaleAbs(demo_image, alpha=0.9**index) for index in range(30)]

    codes = get_codes(images, interval=0.5)

    assert codes[-1] == get_codes([demo_image, images[-1]])[-1] != ""
