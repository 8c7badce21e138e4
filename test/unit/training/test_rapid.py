import math

import numpy as np
import pytest
from support.common import run_cli, save_random_rapid

torch = pytest.importorskip("torch", reason="training needs the `train` extra")
pytest.importorskip("onnx", reason="training needs the `train` extra")

from fisheye_perception.datasets.clips import read_clips  # noqa: E402
from fisheye_perception.detection.models.rapid import STRIDES, decode_boxes, load_rapid  # noqa: E402
from fisheye_perception.geometry.boxes import compute_paired_iou  # noqa: E402
from fisheye_perception.training import rapid  # noqa: E402

pytestmark = pytest.mark.torch


def test_angle_loss_has_a_period_of_pi(rng):
    angles, errors = torch.tensor(rng.uniform([-9, -1.5], [9, 1.5], (50, 2))).T
    periods = torch.tensor(rng.integers(-2, 3, 50), dtype=torch.float64)

    loss = rapid.compute_periodic_l1(angles + errors + math.pi * periods, angles)

    assert loss.numpy() == pytest.approx(errors.abs().numpy())


def test_minimizing_the_loss_decodes_to_the_labels():
    labels = np.array([[40, 50, 20, 35, 170.0], [100, 100, 140, 190, 45], [150, 70, 110, 60, -20]])
    outputs = [torch.zeros(1, 3, 128 // s, 192 // s, 6, requires_grad=True) for s in STRIDES]
    optimizer = torch.optim.Adam(outputs, 0.1)

    for _ in range(60):
        optimizer.zero_grad()
        rapid.compute_rapid_loss(outputs, labels).backward()
        optimizer.step()

    detections = decode_boxes(outputs)[0].detach().numpy().astype(float)
    xywha = detections[detections[:, 5] > 0.8, :5]
    assert compute_paired_iou(xywha[np.argsort(xywha[:, 0])], labels).min() > 0.85


def test_window_labels_follow_the_pixels_of_a_neighboring_frame(white_box_labels, rng):
    dataset = rapid.WindowDataset(read_clips(white_box_labels), side=320, neighbor_count=1)

    batch = [dataset.sample(rng) for _ in range(8)]

    values = [images[1][int(y), int(x)].mean() for images, xywha in batch for x, y, *_ in xywha]
    assert len(values) > 3
    assert min(values) > 60


@pytest.mark.parametrize(
    ("options", "tensor_count"),
    [([], 222), (["--aggregation", "fgfa"], 240)],
    ids=["plain", "fgfa"],
)
def test_fine_tuning_updates_every_tensor_and_keeps_the_checkpoint_format(
    grouped_convolutions, labels_path, tmp_path, monkeypatch, options, tensor_count
):
    checkpoint = save_random_rapid(tmp_path / "initial.ckpt")
    monkeypatch.setattr(rapid, "BATCH_SIZE", 1)
    model_options = ["--model", checkpoint, "--rapid-size", 64, *options]

    run_cli("train", "--labels", labels_path, "-o", tmp_path, "--steps", 1, *model_options)

    before = torch.load(checkpoint)["model"]
    after = load_rapid(tmp_path / "model.ckpt", aggregating=bool(options)).state_dict()
    for name in ("backbone.netlist.0.0.weight", "branch_S.to_box.bias"):
        assert 0 < (after[name] - before[name]).abs().max() < 1e-3
    moments = torch.load(tmp_path / "state.pt")["optimiser"]["state"].values()
    assert [bool(moment["exp_avg"].any()) for moment in moments] == [True] * tensor_count
