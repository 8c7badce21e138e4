import cv2
import numpy as np
import pytest
import yaml

from fisheye_perception.errors import InputError
from fisheye_perception.io.lens_import import FixedLenses

IMAGE_SIZE = (1280, 1024)
K = np.array([[330.0, 0, 641.25], [0, 331, 509.5], [0, 0, 1]])
D = np.array([-0.02, 0.003, -4e-4, 2e-5])
ANGLES, AZIMUTHS = np.radians(np.linspace([0, 0], [88, 3000], 60)).T
RAYS = np.c_[np.sin(ANGLES) * np.cos(AZIMUTHS), np.sin(ANGLES) * np.sin(AZIMUTHS), np.cos(ANGLES)]
CAMERA_INFO = f"""\
image_width: 1280
image_height: 1024
camera_name: narrow_stereo
camera_matrix: {{rows: 3, cols: 3, data: {K.ravel().tolist()}}}
distortion_model: equidistant
distortion_coefficients: {{rows: 1, cols: 4, data: {D.tolist()}}}
"""
TOPIC_ECHO = yaml.safe_dump(
    {"width": 1280, "height": 1024, "distortion_model": "equidistant", "d": D.tolist()}
    | {"k": K.ravel().tolist(), "roi": {"x_offset": 0, "width": 0, "do_rectify": False}}
)


def format_camchain(model, intrinsics, distortion_model="none", coefficients=(), name="cam0"):
    fields = {"camera_model": model, "intrinsics": intrinsics, "resolution": list(IMAGE_SIZE)}
    fields |= {"distortion_model": distortion_model, "distortion_coeffs": list(coefficients)}
    return yaml.safe_dump({name: fields})


CAMCHAIN = format_camchain("pinhole", [330, 331, 641.25, 509.5], "equidistant", D.tolist())


def import_lens(path, image_size=IMAGE_SIZE):
    return FixedLenses({}, {"door": str(path)}).get_lenses({"door": image_size})["door"]


def assert_projection(lens, opencv_pixels, tolerance=0.01):
    """OpenCV's integer coordinates are pixel centers, and a Lens's are pixel corners."""
    assert lens.project(RAYS) == pytest.approx(opencv_pixels.reshape(-1, 2) + 0.5, abs=tolerance)


def project_fisheye(matrix=K, coefficients=D):
    return cv2.fisheye.projectPoints(RAYS[None], np.zeros(3), np.zeros(3), matrix, coefficients)[0]


def project_unified(xi, matrix, coefficients):
    """The unified model is OpenCV's pinhole, xi behind the center of the unit sphere."""
    return cv2.projectPoints(RAYS, np.zeros(3), np.array([0, 0, xi]), matrix, coefficients)[0]


def save_file_storage(path, **fields):
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    storage.write("calibration_time", "Mon Jan  4 12:00:00 2027")
    storage.writeComment("flags: +fix_skew")
    for name, value in fields.items():
        storage.write(name, value)
    storage.release()
    return path


@pytest.fixture
def save_lens(tmp_path):
    def save(content):
        path = tmp_path / "lens.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.mark.parametrize("suffix", ["yml", "xml", "json"])
def test_opencv_fisheye_file_projects_as_opencv(tmp_path, suffix):
    fields = {"camera_matrix": K, "distortion_coefficients": D[:, None], "fisheye_model": 1}

    path = save_file_storage(
        tmp_path / f"a.{suffix}", image_width=1280, image_height=1024, **fields
    )

    assert_projection(import_lens(path), project_fisheye())


@pytest.mark.parametrize("suffix", ["yml", "xml", "json"])
def test_random_opencv_file_with_short_names_projects_as_opencv(tmp_path, rng, suffix):
    for _ in range(5):
        matrix = K + [[1, 0, 1], [0, 1, 1], [0, 0, 0]] * rng.uniform(-30, 30, (3, 3))
        coefficients = D * rng.uniform(-1, 1, 4)

        path = save_file_storage(tmp_path / f"lens.{suffix}", K=matrix, D=coefficients)

        assert_projection(import_lens(path), project_fisheye(matrix, coefficients))


@pytest.mark.parametrize("suffix", ["yml", "xml", "json"])
def test_opencv_omnidir_file_projects_as_unified_model(tmp_path, suffix):
    matrix = K * [[2.4, 1, 1], [1, 2.4, 1], [1, 1, 1]]
    coefficients = np.array([[-0.1, 0.05, 0, 0]])
    fields = {"camera_matrix": matrix, "distortion_coefficients": coefficients, "xi": 1.4}

    lens = import_lens(save_file_storage(tmp_path / f"lens.{suffix}", **fields))

    assert_projection(lens, project_unified(1.4, matrix, coefficients))


def test_file_without_size_is_rejected_when_center_does_not_match(tmp_path):
    with pytest.raises(InputError, match="does not match images of 2560 x 2048"):
        import_lens(save_file_storage(tmp_path / "lens.yml", K=K, D=D), (2560, 2048))


@pytest.mark.parametrize(
    "content",
    [
        CAMERA_INFO,
        CAMERA_INFO.replace("\n", "\r\n").encode("utf-16"),
        f"%YAML:1.0\n---\n{CAMERA_INFO}".encode("utf-8-sig"),
        TOPIC_ECHO + "---\n",
        CAMCHAIN,
        CAMCHAIN.replace("equidistant", "equi"),
    ],
    ids=["camera_info", "PowerShell", "OpenCV 4 header", "topic echo", "Kalibr", "Kalibr equi"],
)
def test_ros_or_kalibr_file_projects_as_opencv(save_lens, content):
    assert_projection(import_lens(save_lens(content)), project_fisheye())


def test_lens_is_resized_to_image_size(save_lens):
    assert import_lens(save_lens(CAMERA_INFO), (640, 512)).center == (320.875, 255)


def test_dropped_tangential_distortion_logs_its_maximum_error(save_lens, caplog):
    matrix = np.array([[900, 0, 640], [0, 900, 512], [0, 0, 1.0]])
    coefficients = [-0.2, 0.1, 2e-3, -1e-3]
    camchain = format_camchain("omni", [1.7, 900, 900, 640, 512], "radtan", coefficients)

    lens = import_lens(save_lens(camchain))

    logged_error = float(caplog.text.split("up to ")[1].split()[0])
    assert 1 < logged_error < 3
    expected = project_unified(1.7, matrix, np.array(coefficients))
    assert_projection(lens, expected, logged_error + 0.05)


@pytest.mark.parametrize(
    ("model_name", "intrinsics"),
    [("omni", [1.5, 800, 800]), ("eucm", [0.6, 1, 320, 320]), ("ds", [0, 0.6, 320, 320])],
)
def test_equivalent_kalibr_sphere_models_project_alike(save_lens, model_name, intrinsics):
    lens = import_lens(save_lens(format_camchain(model_name, [*intrinsics, 640, 512])))

    matrix = np.array([[800, 0, 640], [0, 800, 512], [0, 0, 1.0]])
    assert_projection(lens, project_unified(1.5, matrix, None), 0.05)


def test_double_sphere_projects_as_unified_model_after_second_sphere(save_lens):
    lens = import_lens(save_lens(format_camchain("ds", [-0.2, 0.6, 260, 260, 640, 512])))

    shifted = RAYS + np.array([0, 0, -0.2])
    shifted /= np.linalg.norm(shifted, axis=1, keepdims=True)
    assert_projection(lens, 650 * shifted[:, :2] / (shifted[:, 2:] + 1.5) + [640, 512], 0.1)


def test_camchain_of_several_cameras_needs_selector(save_lens):
    path = save_lens(format_camchain("pinhole", [1] * 4, "radtan", D.tolist(), "cam1") + CAMCHAIN)

    assert_projection(import_lens(f"{path}:cam0"), project_fisheye())
    with pytest.raises(InputError, match="FILE:cam0"):
        import_lens(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CAMERA_INFO.replace("equidistant", "plumb_bob"), "is 'plumb_bob'; expected `equidistant`"),
        (f"K: {K.tolist()}\nD: [-0.3, 0.1, 0, 0, 0]", "a pinhole calibration"),
        (f"K: {K.tolist()}\nD: [-0.3, 0.1, 0, 0]\nfisheye_model: 0", "a pinhole calibration"),
        (f"K: {K.T.tolist()}\nD: [0, 0, 0, 0]", "row by row"),
        (f"K: {K.tolist()}", "needs 4 `distortion_coefficients`"),
        (f"k: {[0] * 9}", "has not been calibrated"),
        (CAMERA_INFO.replace("641.25", "641,25"), "must contain 9 finite numbers"),
        (CAMERA_INFO.replace("641.25", ".nan"), "not a number"),
        (CAMERA_INFO.replace("-0.02", "-0.4"), r"not monotonic beyond 5\d degrees"),
        (CAMERA_INFO.replace("1024", "720"), "1280 x 1024.*1280 x 720"),
        (TOPIC_ECHO.replace("width: 0", "width: 640"), "roi: the images are a crop"),
        (CAMCHAIN.replace("equidistant", "radtan"), "'pinhole-radtan' is none of the fisheye"),
        (format_camchain("omni", [1, 660, 660, 640, 512], "radtan", [0, 0, 0.02, 0]), "tangential"),
        (format_camchain("omni", [0, 660, 660, 640, 512]), "0 is outside"),
        ("<opencv_storage><K>", "not well-formed XML"),
        ("cameras: {}", "has no `camera_matrix`"),
        ("plain text", "not a lens file"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_unsupported_file_error_names_cause(save_lens, content, message):
    with pytest.raises(InputError, match=message):
        import_lens(save_lens(content))
