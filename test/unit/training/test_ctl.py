import os
import sys
from collections import Counter
from types import ModuleType

import numpy as np
import pytest
from support.common import run_cli

torch = pytest.importorskip("torch", reason="CTL needs the `torch` extra")

from fisheye_perception.datasets.clips import read_clips  # noqa: E402
from fisheye_perception.detection.models.ctl import Ctl, load_ctl, save_ctl  # noqa: E402
from fisheye_perception.detection.registry import load_feature_extractors  # noqa: E402
from fisheye_perception.errors import InputError  # noqa: E402
from fisheye_perception.training import ctl  # noqa: E402

pytestmark = pytest.mark.torch
STEM_WEIGHTS = {"backbone.base.conv1.weight": torch.ones(64, 3, 7, 7)}


def make_foreign_class(patch, module_name, class_name):
    """Return a class that pickles under a library's name, without that library."""
    parts = module_name.split(".")
    for end in range(1, len(parts) + 1):
        patch.setitem(sys.modules, ".".join(parts[:end]), ModuleType(module_name))
    foreign_class = type(class_name, (dict,), {"__module__": module_name})
    setattr(sys.modules[module_name], class_name, foreign_class)
    return foreign_class


@pytest.fixture(scope="module")
def published_checkpoint(tmp_path_factory):
    """Random weights, with everything else that Lightning 1.1 saved for CTL's authors."""
    path = tmp_path_factory.mktemp("ctl") / "ctl.ckpt"
    torch.manual_seed(0)
    extras = {"fc_query.weight": torch.ones(7, 2048), "center_loss.centers": torch.ones(7, 2048)}
    with pytest.MonkeyPatch.context() as patch:
        settings = make_foreign_class(patch, "yacs.config", "CfgNode")(NAME="resnet50")
        settings.__dict__["__immutable__"] = False
        module_name = "pytorch_lightning.callbacks.model_checkpoint"
        callback = make_foreign_class(patch, module_name, "ModelCheckpoint")
        content = {
            "callbacks": {callback: {"best_model_score": torch.ones(())}},
            "lr_schedulers": [{"milestones": Counter([40, 70])}],
            "state_dict": Ctl().state_dict() | extras,
            "hyper_parameters": {"MODEL": settings},
        }
        torch.save(content, path)
    return path


def test_published_checkpoint_gives_distinct_unit_embeddings(published_checkpoint, demo_image):
    crops = [demo_image[300:400, 300:350], demo_image[500:540, 500:560]]

    embeddings = load_feature_extractors(["dl"], published_checkpoint, "cpu")["dl"](crops)

    assert embeddings.shape == (2, 2048)
    assert np.linalg.norm(embeddings, axis=1) == pytest.approx(1, abs=1e-4)
    assert np.abs(embeddings[0] - embeddings[1]).max() > 0


def test_backbone_has_a_stride_of_16_and_no_relu_after_its_stem(grouped_convolutions):
    backbone = Ctl().backbone["base"].eval()
    stem_outputs = []
    backbone.layer1.register_forward_pre_hook(lambda _, inputs: stem_outputs.append(inputs[0]))

    assert backbone(torch.ones(1, 3, 64, 32)).shape == (1, 2048, 4, 2)
    assert stem_outputs[0].min() < 0


def test_code_in_a_checkpoint_is_not_executed(tmp_path):
    class DirectoryMaker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    torch.save({"state_dict": STEM_WEIGHTS, "callbacks": DirectoryMaker()}, tmp_path / "a.ckpt")

    with pytest.raises(InputError, match="could run code"):
        load_ctl(tmp_path / "a.ckpt")
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("model", "not a CTL checkpoint"),
        ("state_dict", r"bn1\.weight is missing"),
        (None, "no such"),
    ],
)
def test_other_checkpoint_is_rejected_with_the_cause(grouped_convolutions, tmp_path, key, expected):
    if key:
        torch.save({key: STEM_WEIGHTS}, tmp_path / "a.ckpt")

    with pytest.raises(InputError, match=expected):
        load_ctl(tmp_path / "a.ckpt")


def test_triplet_loss_uses_the_hardest_pairs():
    features = torch.tensor([0.0, 1, 2, 2.2, 9, 9])[:, None]
    # For each row: the farthest positive, minus the nearest negative, plus the margin.
    expected = (2 - 2.2) + (1 - 1.2) + (2 - 0.2) + (6.8 - 0.2) + 2 * (6.8 - 7) + 6 * 0.5

    loss = ctl.compute_triplet_loss(features, torch.tensor([0, 0, 0, 1, 1, 1]))

    assert loss.item() == pytest.approx(expected / 6)


def test_centroid_loss_uses_leave_one_out_centroids():
    features = torch.tensor([[0.0, 1, 2], [2.2, 9, 9]])[..., None]
    batches = torch.tensor([[0, 2.2, 1.5, 9], [1, 9, 1, 5.6], [2, 9, 0.5, 5.6]])  # crops, centroids
    labels = torch.tensor([0, 1, 0, 1])

    expected = np.mean([ctl.compute_triplet_loss(batch[:, None], labels) for batch in batches])

    assert ctl.compute_centroid_loss(features).item() == pytest.approx(expected)


def test_folds_partition_the_people(labels_path):
    clips = read_clips(labels_path)

    total, first, second = (len(ctl.extract_person_crops(clips, fold)) for fold in (None, 1, 2))

    assert total == first + second
    assert min(first, second) > 1


def test_identity_batch_depends_only_on_the_step(labels_path):
    crops = ctl.extract_person_crops(read_clips(labels_path), None)

    batch, repeated, other = (ctl.sample_identity_batch(crops, 3, step) for step in (5, 5, 6))

    assert (len(set(batch[0])), batch[1].shape) == (3, (3, 4, 256, 128, 3))
    assert (batch[1] == repeated[1]).all()
    assert (batch[1] != other[1]).any()


def test_training_updates_the_weights_and_resumes(
    grouped_convolutions, labels_path, tmp_path, monkeypatch
):
    checkpoint = tmp_path / "initial.ckpt"
    save_ctl(Ctl(), checkpoint)
    identities, crops = ctl.sample_identity_batch(
        ctl.extract_person_crops(read_clips(labels_path), None), 2, 0
    )
    small_batch = identities, crops[:, :, ::8, ::8].copy()
    monkeypatch.setattr(ctl, "sample_identity_batch", lambda *_: small_batch)
    arguments = ["train", "--labels", labels_path, "--ctl", checkpoint, "-o", tmp_path]

    run_cli(*arguments, "--steps", 1, "--people", 2)
    monkeypatch.setattr(ctl, "sample_identity_batch", None)  # no step may run again
    model_path = run_cli(*arguments, "--steps", 1, "--people", 2).strip()

    before, after = (load_ctl(path).state_dict() for path in (checkpoint, tmp_path / "model.ckpt"))
    assert model_path == str(tmp_path / "model.ckpt")
    for name in ("backbone.base.conv1.weight", "bn.weight"):
        assert 0 < (after[name] - before[name]).abs().max() < 1e-3
    assert not after["bn.bias"].any()
    assert "centres" in torch.load(tmp_path / "state.pt", mmap=True)["network"]
    assert "--people was 2" in run_cli(*arguments, "--steps", 1, "--people", 3, fails=True)
