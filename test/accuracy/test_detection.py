import json
import runpy
import subprocess
import sys

import cv2
import numpy as np
import pytest
from support.common import (
    ROOT_DIRECTORY,
    SHARED_DIRECTORY,
    detect_people,
    needs_real_data,
    run_cli,
)

from fisheye_perception.detection.image_faults import is_blank
from fisheye_perception.detection.onnx_engine import OnnxEngine
from fisheye_perception.detection.repp import LINK_COEFFICIENTS

pytestmark = [needs_real_data, pytest.mark.timeout(400)]  # each runs a full data set


@pytest.mark.parametrize("room", ["corridor", "meeting_room"])
def test_median_image_of_a_real_room_gives_no_box_of_even_odds(model, room):
    """The meeting room's median keeps the legs of someone who stands still."""
    images = [
        cv2.imread(str(path)) for path in (SHARED_DIRECTORY / "data/frames" / room).glob("*.jpg")
    ]
    assert len(detect_people(model, np.median(images, 0).astype(np.uint8), 0.5)) == 0


def test_mean_ap50_on_real_frames_meets_its_target(tmp_path):
    frames = SHARED_DIRECTORY / "data/frames"
    for labels in frames.glob("*.json"):
        run_cli("detect", frames / labels.stem, "-o", tmp_path / labels.name)
    scorer = [sys.executable, SHARED_DIRECTORY / "score.py", "detect", frames, tmp_path]
    assert json.loads(subprocess.check_output(scorer))["mean"] >= 76


def test_no_real_frame_is_blank():
    paths = list((SHARED_DIRECTORY / "data/frames").glob("*/*.jpg"))
    assert paths
    assert not [path.name for path in paths if is_blank(cv2.imread(str(path)))]


def test_link_coefficients_equal_the_fit_on_cepdof():
    fit_links = runpy.run_path(ROOT_DIRECTORY / "tools/fit_links.py")["fit_links"]
    assert fit_links(SHARED_DIRECTORY / "data/cepdof") == pytest.approx(LINK_COEFFICIENTS, abs=0.01)


def test_repp_gains_four_points_of_ap50(tmp_path):
    wepdtof = SHARED_DIRECTORY / "data/wepdtof"
    for file in wepdtof.glob("detections/*.json"):
        run_cli("repp", file, "--fps", 10, "-o", tmp_path / file.name)
    report = json.loads(run_cli("eval", "detect", wepdtof, tmp_path, "--json"))
    assert report["mean"]["AP50"] >= 64 + 4


@pytest.mark.torch
def test_rapid_matches_its_authors_network_in_pytorch_and_onnx(tmp_path):
    torch = pytest.importorskip("torch", reason="needs the `torch` extra")
    from fisheye_perception.detection.models.rapid import fuse_batch_norms, load_rapid

    seeded = runpy.run_path(SHARED_DIRECTORY / "rapid/seeded.py")
    state = {f"module.{name}": torch.tensor(value) for name, value in seeded["weights"]().items()}
    torch.save({"model_state_dict": state}, tmp_path / "seeded.ckpt")
    network = load_rapid(tmp_path / "seeded.ckpt")
    expected = np.load(SHARED_DIRECTORY / "rapid/expected.npy")
    names = json.loads((SHARED_DIRECTORY / "rapid/keys.json").read_text())
    assert {name: list(value.shape) for name, value in network.state_dict().items()} == names
    rows = fuse_batch_norms(network)(torch.tensor(seeded["image"]())).numpy()
    assert np.abs(rows - expected).max() < 1e-3
    run_cli("export", tmp_path / "seeded.ckpt", "-o", tmp_path / "seeded.onnx")
    assert (
        np.abs(OnnxEngine(tmp_path / "seeded.onnx")(seeded["image"]()[0]) - expected).max() < 1e-3
    )
