import pytest

torch = pytest.importorskip("torch", reason="training needs the `train` extra")
pytest.importorskip("onnx", reason="training needs the `train` extra")

from fisheye_perception.detection.models.compact import decode_head  # noqa: E402
from fisheye_perception.training import losses  # noqa: E402
from fisheye_perception.training.samples import IGNORED, PERSON  # noqa: E402

pytestmark = pytest.mark.torch


def fit_cells(compute_loss):
    """Return the cells of a 128 x 128 image that minimize the loss."""
    head_output = torch.zeros(1, 7, 16, 16, requires_grad=True)
    optimizer = torch.optim.Adam([head_output], 0.05)
    for _ in range(120):
        optimizer.zero_grad()
        compute_loss(decode_head(head_output)).backward()
        optimizer.step()
    return decode_head(head_output).detach()


def test_detection_loss_is_minimized_by_the_labeled_box():
    labels = torch.tensor([[[60, 70, 30, 60, 0.3, PERSON], [0, 0, 0, 0, 0, 0]]])

    cells = fit_cells(lambda cells: losses.compute_detection_loss(cells, labels))[0]

    best = cells.flatten(0, 1)[cells[..., 6].argmax()]
    assert best[:4].tolist() == pytest.approx([60, 70, 30, 60], abs=3)
    assert torch.atan2(best[5], best[4]) / 2 == pytest.approx(0.3, abs=0.1)
    assert best[6].sigmoid() > 0.7
    assert cells[0, 0, 6].sigmoid() < 0.2


def test_detection_loss_leaves_scores_in_an_ignored_box_unchanged():
    labels = torch.tensor([[[32, 32, 40, 40, 0, IGNORED]]], dtype=torch.float)

    logits = fit_cells(lambda cells: losses.compute_detection_loss(cells, labels))[0, ..., 6]

    assert logits[4, 4] == 0
    assert logits[12, 12] < -1


def test_distillation_loss_is_minimized_by_the_cells_of_the_teacher():
    generator = torch.Generator().manual_seed(0)
    expected = decode_head(0.5 * torch.randn(1, 7, 16, 16, generator=generator))

    cells = fit_cells(lambda cells: losses.compute_distillation_loss(cells, expected))

    assert losses.compute_distillation_loss(expected, expected) == 0
    assert (cells[..., 6] - expected[..., 6]).abs().mean() < 0.05
    assert (cells[..., :4] - expected[..., :4]).abs().mean() < 1


def test_feature_loss_ignores_the_scale_and_the_mean_of_the_teacher():
    features = torch.randn(2, 8, 4, 4, generator=torch.Generator().manual_seed(0))
    features -= features.mean((0, 2, 3), keepdim=True)

    assert losses.compute_feature_loss(features, 3 * features + 5) == pytest.approx(0, abs=1e-5)
    assert losses.compute_feature_loss(features, -features) == pytest.approx(2, abs=1e-5)
