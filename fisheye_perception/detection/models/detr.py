"""DETR (Carion et al., 2020) as a person detector."""

import torch
from torch import Tensor, nn

from fisheye_perception.detection.models.resnet import normalize_imagenet
from fisheye_perception.detection.models.weights import load_pretrained_model
from fisheye_perception.detection.torch_engine import autocast_half

REPOSITORY = "facebook/detr-resnet-50"


class DetrPersonDetector(nn.Module):
    """Returns batch x queries x 5: cx, cy, w and h in pixels, and a person's probability."""

    def __init__(self) -> None:
        super().__init__()
        self.detr = load_pretrained_model("DetrForObjectDetection", REPOSITORY)
        self._person_class = self.detr.config.label2id["person"]

    def forward(self, images: Tensor) -> Tensor:
        """`images` is batch x height x width x BGR, 0 to 255."""
        with autocast_half(images.device):
            queries = self.detr.model(normalize_imagenet(images)).last_hidden_state.float()
        with torch.autocast(images.device.type, enabled=False):  # too coarse for positions
            scores = self.detr.class_labels_classifier(queries).softmax(2)
            boxes = self.detr.bbox_predictor(queries).sigmoid()
        boxes = boxes * boxes.new_tensor(images.shape[2:0:-1] * 2)
        return torch.cat([boxes, scores[..., [self._person_class]]], 2)
