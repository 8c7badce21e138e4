"""ResNet-50, with the names that published weights have."""

from torch import Tensor, nn
from torch.nn import functional


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _make_conv(inputs, width)
        self.conv2, self.bn2 = _make_conv(width, width, 3, stride)
        self.conv3, self.bn3 = _make_conv(width, 4 * width)
        projection = _make_conv(inputs, 4 * width, 1, stride) if inputs != 4 * width else ()
        self.downsample = nn.Sequential(*projection)

    def forward(self, features: Tensor) -> Tensor:
        inner = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu_())).relu_()
        return self.bn3(self.conv3(inner)).add_(self.downsample(features)).relu_()


class ResNet50(nn.Module):
    """Normalized RGB images to 2,048 channels at stride 32, or 16 with a `last_stride` of 1."""

    def __init__(self, last_stride: int = 2, *, stem_relu: bool = True) -> None:
        super().__init__()
        self.relu = nn.ReLU(inplace=True) if stem_relu else nn.Identity()
        self.conv1, self.bn1 = _make_conv(3, 64, 7, 2)
        self.layer1 = _make_stage(64, 64, 3, 1)
        self.layer2 = _make_stage(256, 128, 4, 2)
        self.layer3 = _make_stage(512, 256, 6, 2)
        self.layer4 = _make_stage(1024, 512, 3, last_stride)

    def forward(self, images: Tensor) -> Tensor:
        """Apply the network."""
        features = functional.max_pool2d(self.relu(self.bn1(self.conv1(images))), 3, 2, 1)
        return self.layer4(self.layer3(self.layer2(self.layer1(features))))


def normalize_imagenet(images: Tensor) -> Tensor:
    """Return the network's input, from batch x height x width x BGR, 0 to 255."""
    pixels = images.flip(3) / 255
    mean, stddev = pixels.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return ((pixels - mean) / stddev).permute(0, 3, 1, 2)


def _make_conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> tuple:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return convolution, nn.BatchNorm2d(outputs)


def _make_stage(inputs: int, width: int, block_count: int, stride: int) -> nn.Sequential:
    other_blocks = (_Bottleneck(4 * width, width, 1) for _ in range(block_count - 1))
    return nn.Sequential(_Bottleneck(inputs, width, stride), *other_blocks)
