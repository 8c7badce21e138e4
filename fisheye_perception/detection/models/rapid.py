"""RAPiD (Duan et al., 2020): its network, and its authors' checkpoint format."""

from pathlib import Path

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from fisheye_perception.detection.models.weights import export_onnx, load_state, load_torch_file
from fisheye_perception.detection.onnx_engine import INPUT_NAME, RAPID_FORMAT
from fisheye_perception.errors import InputError

STRIDES = (32, 16, 8)
ANCHORS = (  # width and height in input pixels, for each stride
    ((91.7364, 144.9949), (137.5189, 178.4791), (194.4429, 250.7985)),
    ((45.0668, 101.4673), (63.0952, 113.5382), (81.3909, 134.4554)),
    ((18.7807, 33.4659), (28.8912, 61.7536), (48.6849, 68.3897)),
)
FEATURE_CHANNELS = {"small": 256, "medium": 512, "large": 1024}  # by object size
_OUTPUT_LAYER_INDICES = (14, 23, 28)
_EMBEDDING_PREFIX = "feat_embedding_"


class _Block(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__(
            nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
            nn.BatchNorm2d(outputs),
            nn.LeakyReLU(0.1, inplace=True),
        )


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cbl_0, self.cbl_1 = _Block(width, width // 2), _Block(width // 2, width, 3)

    def forward(self, features: Tensor) -> Tensor:
        change = self.cbl_1(self.cbl_0(features))
        # Fresh memory of this size is slow, and only training needs `change` again.
        return features + change if change.requires_grad else change.add_(features)


class _Darknet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.netlist = nn.ModuleList([_Block(3, 32, 3)])
        for width, residuals in ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)):
            self.netlist.append(_Block(width // 2, width, 3, 2))
            self.netlist.extend(_Residual(width) for _ in range(residuals))

    def forward(self, features: Tensor) -> list[Tensor]:
        feature_maps = []
        for index, layer in enumerate(self.netlist):
            features = layer(features)
            if index in _OUTPUT_LAYER_INDICES:
                feature_maps.append(features)
        return feature_maps


class _Branch(nn.Module):
    def __init__(self, width: int, *, first: bool = False) -> None:
        super().__init__()
        if not first:
            self.process = _Block(2 * width, width)
        self.cbl_0 = _Block((2 if first else 3) * width, width)
        self.cbl_1, self.cbl_2 = _Block(width, 2 * width, 3), _Block(2 * width, width)
        self.cbl_3, self.cbl_4 = _Block(width, 2 * width, 3), _Block(2 * width, width)
        self.cbl_5 = _Block(width, 2 * width, 3)
        self.to_box = nn.Conv2d(2 * width, 18, 1)

    def forward(self, feature_map: Tensor, coarser: Tensor | None) -> tuple[Tensor, Tensor]:
        if coarser is not None:
            upsampled = functional.interpolate(self.process(coarser), scale_factor=2)
            feature_map = torch.cat([upsampled, feature_map], 1)
        features = self.cbl_4(self.cbl_3(self.cbl_2(self.cbl_1(self.cbl_0(feature_map)))))
        raw = self.to_box(self.cbl_5(features)).float()
        return raw.reshape(raw.shape[0], 3, 6, *raw.shape[2:]).permute(0, 1, 3, 4, 2), features


class Rapid(nn.Module):
    """RGB images (batch x 3 x height x width, 0 to 1; sides multiples of 32) to rows of boxes."""

    def __init__(self, *, aggregating: bool = False) -> None:
        super().__init__()
        self.backbone = _Darknet()
        self.branch_L = _Branch(512, first=True)
        self.branch_M, self.branch_S = _Branch(256), _Branch(128)
        if aggregating:
            for name, channels in FEATURE_CHANNELS.items():
                self.add_module(_EMBEDDING_PREFIX + name, _make_embedding(channels))

    def embed_features(self, feature_maps: list[Tensor]) -> list[Tensor]:
        """Return feature aggregation's unit-length embedding of each feature map."""
        return [
            functional.normalize(self.get_submodule(_EMBEDDING_PREFIX + name)(feature_map), dim=1)
            for name, feature_map in zip(FEATURE_CHANNELS, feature_maps, strict=True)
        ]

    def run_heads(self, feature_maps: list[Tensor]) -> list[Tensor]:
        """Return, for each of `STRIDES`, the raw batch x anchor x row x column x 6."""
        maps = []
        features = None
        branches = (self.branch_L, self.branch_M, self.branch_S)
        for branch, feature_map in zip(branches, reversed(feature_maps), strict=True):
            raw, features = branch(feature_map, features)
            maps.append(raw)
        return maps

    def forward(self, images: Tensor) -> Tensor:
        """Return batch x rows x (cx, cy, w, h, degrees clockwise, score)."""
        return decode_boxes(self.run_heads(self.backbone(images)))


def decode_boxes(maps: list[Tensor]) -> Tensor:
    """Return rows of box and score, ordered by stride, anchor, row and column."""
    rows = []
    for raw, stride, anchors in zip(maps, STRIDES, ANCHORS, strict=True):
        y, x = (torch.arange(raw.shape[axis], device=raw.device) for axis in (2, 3))
        cells = torch.stack(torch.meshgrid(x, y, indexing="xy"), 2)
        sigmoids = raw.sigmoid()
        sizes = raw[..., 2:4].exp() * raw.new_tensor(anchors)[:, None, None]
        parts = [(sigmoids[..., :2] + cells) * stride, sizes, sigmoids[..., 4:5] * 360 - 180]
        rows.append(torch.cat([*parts, sigmoids[..., 5:]], 4).flatten(1, 3))
    return torch.cat(rows, 1)


def fuse_batch_norms[Module: nn.Module](network: Module) -> Module:
    """Fold each batch norm into its convolution, in place, and return the frozen network."""
    for block in [item for item in network.eval().modules() if isinstance(item, nn.Sequential)]:
        match list(block):
            case [nn.Conv2d() as convolution, nn.BatchNorm2d() as batch_norm, *_]:
                block[0], block[1] = fuse_conv_bn_eval(convolution, batch_norm), nn.Identity()
    return network.requires_grad_(False)


def _make_embedding(channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, 512, 1),
        nn.LeakyReLU(0.1, inplace=True),
        nn.Conv2d(512, 512, 3, padding=1),
        nn.LeakyReLU(0.1, inplace=True),
        nn.Conv2d(512, 2048, 1),
    )


def load_rapid(path: Path, *, aggregating: bool = False, for_training: bool = False) -> Rapid:
    """Load a checkpoint. `for_training` lets plain RAPiD initialize an aggregating network."""
    content = load_torch_file(path)
    state = content.get("model", content.get("model_state_dict", content))
    if not isinstance(state, dict) or not any("backbone.netlist." in str(name) for name in state):
        raise InputError(f"{path}: not a RAPiD checkpoint")
    state = {str(name).removeprefix("module."): value for name, value in state.items()}
    has_embeddings = any(name.startswith(_EMBEDDING_PREFIX) for name in state)
    if has_embeddings and not aggregating:
        raise InputError(
            f"{path}: a RAPiD+FA or RAPiD+FGFA checkpoint, which runs only in PyTorch and needs "
            "`aggregation` to say which: fa or fgfa"
        )
    if aggregating and not (has_embeddings or for_training):
        raise InputError(f"{path}: plain RAPiD, without the weights that `aggregation` needs")
    network = Rapid(aggregating=aggregating)
    if not has_embeddings:
        state |= {k: v for k, v in network.state_dict().items() if k.startswith(_EMBEDDING_PREFIX)}
    load_state(network, state, path, "RAPiD")
    return network.eval()


def save_rapid(network: Rapid, path: Path) -> None:
    """Write a checkpoint in the authors' format."""
    with path.open("wb") as file:
        torch.save({"model": network.state_dict()}, file)


def export_rapid(network: Rapid) -> onnx.ModelProto:
    """Return `network` as an ONNX model for any image size."""
    axes = {INPUT_NAME: {0: "batch", 2: "height", 3: "width"}, "boxes": {0: "batch", 1: "rows"}}
    return export_onnx(fuse_batch_norms(network), torch.zeros(1, 3, 64, 64), axes, RAPID_FORMAT)
