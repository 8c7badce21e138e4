import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from fisheye_perception.detection.onnx_engine import import_onnxruntime
from fisheye_perception.training.equalization import equalize_channels

RESIDUAL_BLOCK = """
<ir_version: 8, opset_import: ["": 17]>
block (float[1, 8, 6, 6] image) => (float[1, 8, 6, 6] output, float[1, 8, 6, 6] sum) {
    stem = Conv(image, weights_0, biases_0)
    rectified = Relu(stem)
    depthwise = Conv<group = 8>(rectified, weights_1, biases_1)
    sum = Add(rectified, depthwise)
    output = Conv(sum, weights_2, biases_2)
}
"""


def run_model(model, feeds):
    return import_onnxruntime().InferenceSession(model.SerializeToString()).run(None, feeds)


def test_equalization_narrows_the_channel_ranges_and_keeps_the_output(rng):
    model = onnx.parser.parse_model(RESIDUAL_BLOCK)
    for index, input_count in enumerate([8, 1, 8]):
        weights = rng.uniform(0.5, 1, (8, input_count, 1, 1)).astype(np.float32)
        weights[0] *= 100 if index == 0 else 1
        model.graph.initializer.append(numpy_helper.from_array(weights, f"weights_{index}"))
        biases = np.ones(8, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(biases, f"biases_{index}"))
    for node in model.graph.node:
        node.name = node.output[0]
    feeds = {"image": rng.uniform(0, 1, (1, 8, 6, 6)).astype(np.float32)}
    expected_output, original_sum = run_model(model, feeds)

    equalize_channels(model, ["stem", "rectified", "depthwise", "sum"], [feeds])

    output, equalized_sum = run_model(model, feeds)
    assert output == pytest.approx(expected_output, rel=1e-4)
    assert equalized_sum.max() < original_sum.max() / 5
