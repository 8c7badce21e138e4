"""The teacher: DINOv2 with low-rank adapters, beside DETR's frozen ResNet-50, and a neck."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrize import register_parametrization

from fisheye_perception.detection.models import detr
from fisheye_perception.detection.models.compact import decode_head
from fisheye_perception.detection.models.resnet import normalize_imagenet
from fisheye_perception.detection.models.weights import load_pretrained_model

VIT_REPOSITORY = "facebook/dinov2-base"
VIT_OUTPUT_LAYERS = [6, 9, 12]
TOKEN_STRIDE_PIXELS = 12  # less than a patch, so the transformer sees an enlarged image
LORA_RANK = 16
FEATURE_WIDTH = 256
INITIAL_HEAD_BIAS = (0, 0, -0.3, 0.3, 0, 0, -4.5)  # an upright box with a low score


class LowRankAdapter(nn.Module):
    """Adds a trained low-rank matrix to a frozen weight (LoRA; Hu et al., 2021)."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.randn(LORA_RANK, layer.in_features) / layer.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(layer.out_features, LORA_RANK))

    def forward(self, weight: Tensor) -> Tensor:
        """Return the adapted weight."""
        return weight + self.up @ self.down


class Teacher(nn.Module):
    """Has the input and the outputs of `CompactNetwork.compute_outputs`, with wider features."""

    def __init__(self) -> None:
        super().__init__()
        self.resnet = load_pretrained_model("DetrModel", detr.REPOSITORY).backbone.model
        self.vit = load_pretrained_model(
            "Dinov2Backbone", VIT_REPOSITORY, out_indices=VIT_OUTPUT_LAYERS
        )
        self.requires_grad_(False)
        for layer in list(self.vit.modules()):
            if isinstance(layer, nn.Linear):
                register_parametrization(layer, "weight", LowRankAdapter(layer))
        wide, narrow = FEATURE_WIDTH, FEATURE_WIDTH // 2
        self.lateral_vit = _make_conv(sum(self.vit.channels), wide, 1)
        self.lateral32 = _make_conv(2048, wide, 1)
        self.lateral16 = _make_conv(1024, wide, 1)
        self.lateral8 = _make_conv(512, narrow, 1)
        self.neck16 = nn.Sequential(_make_conv(wide, wide, 3), _make_conv(wide, wide, 3))
        self.reduce16 = _make_conv(wide, narrow, 1)
        self.reduce_vit = _make_conv(wide, narrow, 3)
        self.neck8 = nn.Sequential(*(_make_conv(narrow, narrow, 3) for _ in range(3)))
        self.head = nn.Conv2d(narrow, len(INITIAL_HEAD_BIAS), 3, padding=1)
        nn.init.normal_(self.head.weight, std=0.005)
        self.head.bias = nn.Parameter(torch.tensor(INITIAL_HEAD_BIAS))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cells, and the stride-16 features."""
        pixels = normalize_imagenet(images)
        _, stride8, stride16, stride32 = self.resnet(pixels)
        patch_size = self.vit.config.patch_size
        vit_size = [round(side / TOKEN_STRIDE_PIXELS) * patch_size for side in pixels.shape[2:]]
        vit_maps = self.vit(functional.interpolate(pixels, vit_size, mode="bilinear")).feature_maps
        vit = self.lateral_vit(torch.cat(vit_maps, 1))
        features = self.neck16(_add_maps(self.lateral16(stride16), self.lateral32(stride32), vit))
        fine = _add_maps(self.lateral8(stride8), self.reduce16(features), self.reduce_vit(vit))
        return decode_head(self.head(self.neck8(fine))), features


def _make_conv(input_channels: int, output_channels: int, kernel_size: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(input_channels, output_channels, kernel_size, padding="same", bias=False),
        nn.BatchNorm2d(output_channels),
        nn.ReLU(inplace=True),
    )


def _add_maps(first: Tensor, *others: Tensor) -> Tensor:
    """Return the sum of feature maps, at the size of `first`."""
    size = first.shape[2:]
    return sum((functional.interpolate(other, size, mode="bilinear") for other in others), first)
