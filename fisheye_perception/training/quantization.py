"""Static quantization of the compact model, for ONNX Runtime's fastest kernels."""

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnx
from onnx import numpy_helper

from fisheye_perception.detection.onnx_engine import (
    INPUT_NAME,
    REDUCED_RANGE_KEY,
    import_onnxruntime,
)
from fisheye_perception.training.equalization import equalize_channels
from fisheye_perception.types import Array, BgrImage

FLOAT_PIXELS_TENSOR = "/Cast_output_0"
HEAD_NODE = "/head/Conv"


def quantize_model(float_path: Path, output_path: Path, images: Iterable[BgrImage]) -> None:
    """Write the model with 8-bit activations, 7-bit weights and a BGRA input.

    `images` calibrate the range of each activation. With 7-bit weights, the 16-bit sums of AVX2
    cannot overflow.
    """
    onnxruntime = import_onnxruntime()
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    inputs = [{INPUT_NAME: cv2.cvtColor(image, cv2.COLOR_BGR2BGRA)[None]} for image in images]
    remaining_inputs = iter(inputs)

    class ImageReader(CalibrationDataReader):
        def get_next(self) -> dict[str, Array] | None:
            return next(remaining_inputs, None)

    with tempfile.TemporaryDirectory() as directory:
        # ONNX Runtime folds the batch norms and the stored float16 into plain convolutions.
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = folded_path = f"{directory}/folded.onnx"
        onnxruntime.InferenceSession(float_path, options)
        model = onnx.load(folded_path)
        _pad_input_channels(model.graph)
        node_names = _list_nodes_before_head(model.graph)
        equalize_channels(model, node_names, inputs)
        onnx.save(model, folded_path)
        logging.disable(logging.WARNING)  # the quantizer always recommends that folding
        try:
            quantize_static(
                folded_path,
                output_path,
                ImageReader(),
                op_types_to_quantize=["Conv", "Relu", "Add", "Resize"],
                nodes_to_quantize=node_names,
                per_channel=True,
                reduce_range=True,
                activation_type=QuantType.QUInt8,
                weight_type=QuantType.QInt8,
                extra_options={
                    "CalibMovingAverage": True,  # the most extreme range doubles the error
                    "TensorQuantOverrides": _create_overrides(model.graph),
                },
            )
        finally:
            logging.disable(logging.NOTSET)
    float_graph, model = model.graph, onnx.load(output_path)
    _round_weights(float_graph, model.graph)
    _remove_input_quantization(model.graph)
    # ONNX Runtime lists every operator set that it knows, and its older releases reject those.
    model.ClearField("opset_import")
    model.opset_import.extend(onnx.load(float_path).opset_import)
    model.metadata_props.add(key=REDUCED_RANGE_KEY, value="1")
    onnx.save(model, output_path)


def _pad_input_channels(graph: onnx.GraphProto) -> None:
    """Add a fourth input channel with weights of zero: the fast convolution needs four."""
    stem = next(node for node in graph.node if FLOAT_PIXELS_TENSOR in node.input)
    weights = next(tensor for tensor in graph.initializer if tensor.name == stem.input[1])
    values = np.insert(numpy_helper.to_array(weights), 3, 0, axis=1)
    weights.CopyFrom(numpy_helper.from_array(values, weights.name))
    graph.input[0].type.tensor_type.shape.dim[3].dim_value = 4
    graph.ClearField("value_info")  # the shapes that were inferred without padding


def _create_overrides(graph: onnx.GraphProto) -> dict[str, list[dict[str, Any]]]:
    """Return the quantizer's settings for the tensors that differ from the rest."""
    byte_range = {"rmin": np.array(0, np.float32), "rmax": np.array(255, np.float32)}
    overrides: dict[str, list[dict[str, Any]]] = {FLOAT_PIXELS_TENSOR: [byte_range]}
    # Depthwise convolutions sum in 32 bits, so they keep 8-bit weights. That removes most of the
    # error that 7 bits add.
    for node in graph.node:
        if any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute):
            overrides[node.input[1]] = [{"axis": 0, "reduce_range": False}]
    return overrides


def _round_weights(float_graph: onnx.GraphProto, graph: onnx.GraphProto) -> None:
    """Round the weights again, so that the errors in each kernel cancel (SQuant, Guo et al. 2022).

    Neighboring activations are similar and positive, so a sum of errors would bias the output.
    """
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for weights in float_graph.initializer:
        if len(weights.dims) != 4 or (name := f"{weights.name}_quantized") not in initializers:
            continue
        scales = numpy_helper.to_array(initializers[f"{weights.name}_scale"])
        rounded = numpy_helper.to_array(initializers[name])
        # A row is a kernel; in a pointwise convolution, it is an output channel.
        row_length = rounded[0, 0].size if rounded[0, 0].size > 1 else rounded.shape[1]
        errors = numpy_helper.to_array(weights) / scales[:, None, None, None] - rounded
        errors = errors.reshape(-1, row_length)
        sums = np.rint(errors.sum(1, keepdims=True))
        ranks = np.argsort(np.argsort(-errors * np.sign(sums)))
        corrections = (np.sign(sums) * (ranks < np.abs(sums))).reshape(rounded.shape)
        limit = np.abs(rounded.astype(int)).max()
        values = (rounded + corrections).clip(-limit, limit).astype(np.int8)
        initializers[name].CopyFrom(numpy_helper.from_array(values, name))


def _list_nodes_before_head(graph: onnx.GraphProto) -> list[str]:
    """The head and the decoding stay in floating point: 256 levels cannot hold a pixel position."""
    required_tensors = set(next(node for node in graph.node if node.name == HEAD_NODE).input)
    names = []
    for node in reversed(graph.node):
        if required_tensors.intersection(node.output):
            required_tensors.update(node.input)
            names.append(node.name)
    return names


def _remove_input_quantization(graph: onnx.GraphProto) -> None:
    """The input is 8-bit already, so its cast to float and its quantization are redundant."""
    nodes = graph.node
    cast = next(node for node in nodes if FLOAT_PIXELS_TENSOR in node.output)
    quantizer = next(node for node in nodes if FLOAT_PIXELS_TENSOR in node.input)
    next(node for node in nodes if quantizer.output[0] in node.input).input[0] = cast.input[0]
    nodes.remove(cast)
    nodes.remove(quantizer)
