"""Rescales a network's channels to similar ranges before quantization, without changing its output.

A quantized tensor has one scale, so one large channel leaves few levels to all the others.
"""

from collections.abc import Collection, Iterable

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy.cluster.hierarchy import DisjointSet

from fisheye_perception.detection.onnx_engine import import_onnxruntime
from fisheye_perception.types import Array

MIN_RANGE_QUANTILE = 0.1  # smaller channels are not amplified, since some are always zero


def equalize_channels(
    model: onnx.ModelProto, node_names: Collection[str], inputs: Iterable[dict[str, Array]]
) -> None:
    """Scale down the large channels that the nodes `node_names` produce for `inputs`, in place.

    The next convolutions' weights undo it. As in SmoothQuant (Xiao et al. 2023), the square root
    splits the imbalance evenly between activations and weights.
    """
    groups = _group_tensors([node for node in model.graph.node if node.name in node_names])
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    names = sorted({node.input[0] for node in convolutions} & set().union(*groups))
    ranges = _measure_ranges(model, names, inputs)
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    for group in groups:
        group_ranges = np.max([ranges[name] for name in group if name in ranges], 0)
        min_range = np.quantile(group_ranges, MIN_RANGE_QUANTILE) or group_ranges.max() or 1
        factors = np.sqrt(np.maximum(group_ranges / min_range, 1))
        for node in convolutions:
            weights, biases = (tensors[name] for name in node.input[1:])
            if node.output[0] in group:
                _multiply_tensor(weights, 1 / factors[:, None, None, None])
                _multiply_tensor(biases, 1 / factors)
            if node.input[0] in group:
                is_depthwise = weights.dims[1] == 1
                shape = (-1, 1, 1, 1) if is_depthwise else (-1, 1, 1)
                _multiply_tensor(weights, factors.reshape(shape))


def _group_tensors(nodes: list[onnx.NodeProto]) -> list[set[str]]:
    """Return the sets of tensors that share their factors, from a convolution up to the next."""
    groups = DisjointSet(name for node in nodes for name in [*node.input, *node.output])
    for node in nodes:
        if node.op_type in ("Relu", "Add", "Resize"):  # these commute with positive factors
            for name in node.input if node.op_type == "Add" else node.input[:1]:
                groups.merge(name, node.output[0])
    outputs = {node.output[0] for node in nodes if node.op_type == "Conv"}
    return [group for group in groups.subsets() if group & outputs]


def _measure_ranges(
    model: onnx.ModelProto, names: list[str], inputs: Iterable[dict[str, Array]]
) -> dict[str, Array]:
    """Return each tensor's largest magnitude per channel, averaged over `inputs`."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    session = import_onnxruntime().InferenceSession(probe.SerializeToString())
    maxima = [
        [np.abs(tensor).max((0, 2, 3)) for tensor in session.run(names, feeds)] for feeds in inputs
    ]
    columns = zip(*maxima, strict=True)
    return {name: np.mean(column, 0) for name, column in zip(names, columns, strict=True)}


def _multiply_tensor(tensor: onnx.TensorProto, factors: Array) -> None:
    values = numpy_helper.to_array(tensor) * factors
    tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float32), tensor.name))
