"""The compact detector: MobileNetV4-Conv-S, a three-level top-down neck and one stride-8 head."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper
from torch import Tensor, nn
from torch.nn import functional

from fisheye_perception.detection.backends.compact import STRIDE
from fisheye_perception.detection.models.weights import export_onnx
from fisheye_perception.detection.onnx_engine import COMPACT_FORMAT, INPUT_NAME
from fisheye_perception.errors import InputError

NECK_WIDTH = 64
STEM_LAYER_COUNT = 2  # the first layers, which training freezes

FLOAT16_SUFFIX = ".half"


class _StridedDepthwise(nn.Conv2d):
    """Trains in 32 bits: PyTorch's backward pass for it is ten times slower in bfloat16."""

    def forward(self, features: Tensor) -> Tensor:
        if not self.training:
            return super().forward(features)
        with torch.autocast(features.device.type, enabled=False):
            return super().forward(features.float()).to(features.dtype)


class _Conv(nn.Sequential):
    """A convolution, a batch norm, and unless it is `linear`, a ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, *,
                 depthwise: bool = False, linear: bool = False) -> None:  # fmt: skip
        groups = inputs if depthwise else 1
        conv_type = _StridedDepthwise if depthwise and stride > 1 else nn.Conv2d
        super().__init__(
            conv_type(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
            nn.BatchNorm2d(outputs),
            nn.Identity() if linear else nn.ReLU(inplace=True),
        )


class InvertedBottleneck(nn.Module):
    """MobileNetV4's block. A kernel size of 0 leaves that depthwise convolution out."""

    def __init__(self, inputs: int, hidden: int, outputs: int, kernels: tuple[int, int]) -> None:
        super().__init__()
        self.residual = inputs == outputs
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        if kernels[0]:
            layers["dw_start"] = _Conv(inputs, inputs, kernels[0], depthwise=True, linear=True)
        layers["pw_exp"] = _Conv(inputs, hidden)
        if kernels[1]:
            stride = 1 if self.residual else 2
            layers["dw_mid"] = _Conv(hidden, hidden, kernels[1], stride, depthwise=True)
        layers["pw_proj"] = _Conv(hidden, outputs, linear=True)
        self.layers = nn.Sequential(layers)

    def forward(self, features: Tensor) -> Tensor:
        """Apply the block."""
        return self.layers(features) + features if self.residual else self.layers(features)


class CompactNetwork(nn.Module):
    """BGR images (batch x height x width x 3, 0 to 255) to one box for each 8 x 8 cell.

    A cell holds cx, cy, w and h in pixels, the cosine and sine of twice the clockwise angle,
    and the score's logit. Both sides of the image must be multiples of 32.
    """

    def __init__(self) -> None:
        super().__init__()
        self.to8 = nn.Sequential(
            _Conv(3, 32, 3, 2),
            _Conv(32, 32, 3, 2),
            _Conv(32, 32),
            _Conv(32, 96, 3, 2),
            _Conv(96, 64),
        )
        self.to16 = nn.Sequential(
            InvertedBottleneck(64, 192, 96, (5, 5)),
            *(InvertedBottleneck(96, 192, 96, (0, 3)) for _ in range(4)),
            InvertedBottleneck(96, 384, 96, (3, 0)),
        )
        self.to32 = nn.Sequential(
            InvertedBottleneck(96, 576, 128, (3, 3)),
            InvertedBottleneck(128, 512, 128, (5, 5)),
            InvertedBottleneck(128, 512, 128, (0, 5)),
            InvertedBottleneck(128, 384, 128, (0, 5)),
            InvertedBottleneck(128, 512, 128, (0, 3)),
            InvertedBottleneck(128, 512, 128, (0, 3)),
            _Conv(128, 960),
        )
        wide = 2 * NECK_WIDTH
        self.p32 = nn.Sequential(_Conv(960, wide), _Conv(wide, wide, 3), _Conv(wide, wide, 3))
        self.l16 = _Conv(96, wide)
        self.p16 = nn.Sequential(_Conv(wide, wide, 3), _Conv(wide, NECK_WIDTH, 3))
        self.l8 = _Conv(64, NECK_WIDTH)
        self.p8 = nn.Sequential(_Conv(NECK_WIDTH, NECK_WIDTH, 3), _Conv(NECK_WIDTH, NECK_WIDTH, 3))
        self.head = nn.Conv2d(NECK_WIDTH, 7, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        """Return batch x height / 8 x width / 8 x 7."""
        return self.compute_outputs(images)[0]

    def compute_outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cells, and the neck's stride-16 features for distillation."""
        # The first batch norm does the work of normalizing the pixels.
        images = images.permute(0, 3, 1, 2)
        if self.training and images.is_cpu:  # one image's first maps fit in the processor's cache
            stem, body = self.to8[:STEM_LAYER_COUNT], self.to8[STEM_LAYER_COUNT:]
            features = torch.cat([stem(image.float()) for image in images.split(1)])
            fine = body(features.contiguous(memory_format=torch.channels_last))
        else:
            fine = self.to8(images.float())
        middle = self.to16(fine)
        coarse = functional.interpolate(self.p32(self.to32(middle)), scale_factor=2)
        neck_features = self.p16[0](self.l16(middle) + coarse)
        middle = self.p16[1](neck_features)
        fine = self.l8(fine) + functional.interpolate(middle, scale_factor=2, mode="bilinear")
        return decode_head(self.head(self.p8(fine))), neck_features


def decode_head(head_output: Tensor) -> Tensor:
    """Return the cells, from a head's batch x 7 x rows x columns."""
    raw = head_output.float().permute(0, 2, 3, 1)
    centers = compute_cell_centers(raw.shape[1], raw.shape[2], raw.device) + raw[..., :2] * 16
    return torch.cat([centers, raw[..., 2:4].clamp(-4, 3).exp() * 48, raw[..., 4:]], 3)


def compute_cell_centers(rows: int, columns: int, device: torch.device) -> Tensor:
    """Return the pixel at the center of each cell: rows x columns x 2."""
    x, y = (torch.arange(count, device=device) for count in (columns, rows))
    return (torch.stack(torch.meshgrid(x, y, indexing="xy"), 2) + 0.5) * STRIDE


def save_onnx(network: torch.nn.Module, path: Path) -> None:
    """Export for any image size. Large weights are stored as float16, and cast when loaded."""
    axes = {
        INPUT_NAME: {0: "batch", 1: "height", 2: "width"},
        "cells": {0: "batch", 1: "rows", 2: "columns"},
    }
    model = export_onnx(network, torch.zeros(1, 64, 64, 3, dtype=torch.uint8), axes, COMPACT_FORMAT)
    for weights in model.graph.initializer:
        if np.prod(weights.dims) > 1000:
            name = weights.name
            values = numpy_helper.to_array(weights).astype(np.float16)
            weights.CopyFrom(numpy_helper.from_array(values, name + FLOAT16_SUFFIX))
            cast_node = helper.make_node("Cast", [weights.name], [name], to=onnx.TensorProto.FLOAT)
            model.graph.node.insert(0, cast_node)
    onnx.save(model, path)


def load_onnx(path: Path) -> CompactNetwork:
    """Return the network that `save_onnx` wrote."""
    network = CompactNetwork()
    try:
        state = {
            weights.name.removesuffix(FLOAT16_SUFFIX): torch.tensor(numpy_helper.to_array(weights))
            for weights in onnx.load_from_string(path.read_bytes()).graph.initializer
        }
        network.load_state_dict(state)
    except (DecodeError, RuntimeError) as error:
        raise InputError(
            f"{path}: not a compact model in floating point, such as model-float.onnx; "
            "no other ONNX file can be trained or run on CUDA"
        ) from error
    return network
