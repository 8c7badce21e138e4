"""CTL (Wieczorek et al., 2021), the re-identification embedding of the published matching."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from fisheye_perception.detection.models.resnet import ResNet50, normalize_imagenet
from fisheye_perception.detection.models.weights import load_state, load_torch_file
from fisheye_perception.errors import InputError
from fisheye_perception.types import FEATURE_LENGTHS

EMBEDDING_LENGTH = FEATURE_LENGTHS["dl"]

# Lightning saves the run's settings and callbacks beside the weights.
_STUBBED_CLASSES = (
    "yacs.config.CfgNode",
    "pytorch_lightning.utilities.parsing.AttributeDict",
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
)


class Ctl(nn.Module):
    """Padded crops, as BGR bytes with their channels last, to unit vectors."""

    def __init__(self) -> None:
        super().__init__()
        # Its authors' ResNet lacks the stem's ReLU, and their weights depend on that.
        self.backbone = nn.ModuleDict({"base": ResNet50(last_stride=1, stem_relu=False)})
        self.bn = nn.BatchNorm1d(EMBEDDING_LENGTH)

    def pool_features(self, crops: Tensor) -> Tensor:
        """Return the features before the batch norm, where the triplet and center losses act."""
        return self.backbone["base"](normalize_imagenet(crops)).float().mean((2, 3))

    def forward(self, crops: Tensor) -> Tensor:
        """Apply the network."""
        return functional.normalize(self.bn(self.pool_features(crops)))


def load_ctl(path: Path) -> Ctl:
    """Return the network, without the classifier and the class centers of its training."""
    state = load_torch_file(path, _STUBBED_CLASSES).get("state_dict")
    if not isinstance(state, dict) or "backbone.base.conv1.weight" not in state:
        raise InputError(f"{path}: not a CTL checkpoint")
    network = Ctl()
    load_state(network, {str(name): value for name, value in state.items()}, path, "ResNet-50 CTL")
    return network.eval()


def save_ctl(network: Ctl, path: Path) -> None:
    """Write a checkpoint in the authors' format."""
    with path.open("wb") as file:
        torch.save({"state_dict": network.state_dict()}, file)
