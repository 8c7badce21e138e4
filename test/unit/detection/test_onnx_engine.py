import numpy as np
import pytest

from fisheye_perception.detection.onnx_engine import (
    COMPACT_FORMAT,
    FORMAT_KEY,
    INPUT_NAME,
    REDUCED_RANGE_KEY,
    OnnxEngine,
)
from fisheye_perception.detection.registry import COMPACT_PATH

onnx = pytest.importorskip("onnx", reason="needs the `train` extra")

# A convolution of 16 channels, in the quantizer's format. Its output is the sum over 4,096.
CONVOLUTION_TEXT = f"""
<ir_version: 8, opset_import: ["" : 17]>
convolution (uint8[1, 16, 2, 2] {INPUT_NAME}) => (uint8[1, 8, 2, 2] output)
<float one = {{1}}, float scale = {{4096}}, uint8 zero = {{0}}, int8 signed_zero = {{0}}>
{{
    pixels = DequantizeLinear({INPUT_NAME}, one, zero)
    kernel = DequantizeLinear(weights, one, signed_zero)
    sums = Conv(pixels, kernel)
    output = QuantizeLinear(sums, scale, zero)
}}
"""


@pytest.mark.parametrize(("weight", "metadata"), [(127, {}), (64, {REDUCED_RANGE_KEY: "1"})])
def test_largest_weights_do_not_overflow(tmp_path, weight, metadata):
    model = onnx.parser.parse_model(CONVOLUTION_TEXT)
    weights = np.full((8, 16, 1, 1), weight, np.int8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.helper.set_model_props(model, {FORMAT_KEY: COMPACT_FORMAT, **metadata})
    onnx.save(model, tmp_path / "model.onnx")

    output = OnnxEngine(tmp_path / "model.onnx", 1)(np.full((16, 2, 2), 255, np.uint8))

    assert (output == round(16 * 255 * weight / 4096)).all()


def test_shipped_model_has_the_reduced_range_that_it_declares():
    model = onnx.load(COMPACT_PATH)
    arrays = map(onnx.numpy_helper.to_array, model.graph.initializer)
    kernels = [array for array in arrays if array.dtype == np.int8 and array.ndim == 4]
    dense_kernels = [kernel.astype(int) for kernel in kernels if kernel.shape[1] > 1]

    assert REDUCED_RANGE_KEY in {entry.key for entry in model.metadata_props}
    assert max(np.abs(kernel).max() for kernel in dense_kernels) == 64
