import json

import pytest

torch = pytest.importorskip("torch", reason="training needs the `train` extra")

from fisheye_perception.errors import InputError  # noqa: E402
from fisheye_perception.training import loop  # noqa: E402

pytestmark = pytest.mark.torch


def train_line(directory, step_count=40, failing_step=None, target=3.0):
    """Fit y = `target` * x. Return the slope, and the steps that ran."""
    torch.manual_seed(0)
    network = torch.nn.Linear(1, 1, bias=False)
    steps = []

    def compute_step_loss(step):
        if step == failing_step:
            raise KeyboardInterrupt
        steps.append(step)
        x = torch.tensor([1.0 + step % 3])
        return (network(x).float() - target * x).square().sum()

    run = loop.prepare_run(directory, step_count, "cpu", {"--labels": directory / "labels"})
    groups = [{"params": network.parameters(), "lr": 0.5}]
    return loop.train_network(network, groups, compute_step_loss, run).weight.item(), steps


def test_training_converges(tmp_path):
    assert train_line(tmp_path)[0] == pytest.approx(3, abs=0.3)


def test_interrupted_run_resumes_from_its_last_save_to_the_same_weights(tmp_path):
    expected, _ = train_line(tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train_line(tmp_path / "interrupted", failing_step=20)

    actual, steps = train_line(tmp_path / "interrupted")

    assert actual == expected
    assert 1 <= steps[0] <= 20


def test_options_and_state_keep_their_file_format(tmp_path):
    train_line(tmp_path, step_count=2)

    options = json.loads((tmp_path / "options.json").read_text())
    assert options == {"--labels": str(tmp_path / "labels"), "--steps": "2"}
    assert [*torch.load(tmp_path / "state.pt")] == ["network", "average", "optimiser", "schedule"]


def test_run_with_other_options_is_not_resumed(tmp_path):
    train_line(tmp_path, step_count=2)

    with pytest.raises(InputError, match="--steps was 2, not 3"):
        train_line(tmp_path, step_count=3)


def test_unrelated_model_is_not_replaced(tmp_path):
    (tmp_path / "model.onnx").write_text("the user's model")

    with pytest.raises(InputError, match="would be replaced"):
        train_line(tmp_path)


def test_loss_that_is_not_finite_stops_the_run(tmp_path):
    with pytest.raises(InputError, match="the loss is nan at step 0"):
        train_line(tmp_path, target=float("nan"))
