"""Small ONNX files with the metadata and the output layouts of Ultralytics' exports."""

import numpy as np
import pytest

RED = (0, 0, 255)
CLASS_NAMES = {0: "chair", 1: "Person", 2: "dog"}
SCORE = 0.9
ROW_COUNT = 10

# Finds the extent of the input's bright first channel. Every layout is linear in that extent.
GRAPH_TEXT = """
<ir_version: 8, opset_import: ["" : 17]>
yolo ({dtype}[{input_shape}] images) => ({dtype}[?, ?, ?] output0)
<int64 first = {{0}}, float threshold = {{0.99}}, int64[1] one = {{1}}>
{{
    pixels = Cast<to = 1>(images)
    channel = Gather<axis = 1>(pixels, first)
    is_bright = Greater(channel, threshold)
    mask = Cast<to = 1>(is_bright)
    columns = ReduceMax<axes = [1], keepdims = 0>(mask)
    rows = ReduceMax<axes = [2], keepdims = 0>(mask)
    left = ArgMax<axis = 1>(columns)
    top = ArgMax<axis = 1>(rows)
    last_column = ArgMax<axis = 1, select_last_index = 1>(columns)
    last_row = ArgMax<axis = 1, select_last_index = 1>(rows)
    right = Add(last_column, one)
    bottom = Add(last_row, one)
    corners = Concat<axis = 1>(left, top, right, bottom)
    extent = Cast<to = 1>(corners)
    is_present = ReduceMax<axes = [1]>(rows)
    features = Concat<axis = 1>(extent, is_present)
    output = Einsum<equation = "bf,frc->brc">(features, weights)
    output0 = CastLike(output, images)
}}
"""


def save_yolo(
    path,
    task="obb",
    *,
    is_raw=True,
    input_shape=(1, 3, 320, 320),
    dtype="float",
    radians=0.0,
    score=SCORE,
    metadata=None,
):
    """Write a model that reports the saturated red pixels as a person, rotated by `radians`.

    It also reports a weaker duplicate, and a dog elsewhere. None removes a key of `metadata`.
    """
    onnx = pytest.importorskip("onnx", reason="needs the `train` extra")
    left, top, right, bottom, is_present = np.eye(5)
    box = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
    if task == "detect" and not is_raw:
        box = [left, top, right, bottom]
    dog_box = [value * is_present for value in (30, 30, 50, 50)]
    angle = [radians * is_present] if task == "obb" else []
    rows = []
    for row_box, class_scores in (
        (box, [0, score / 2, 0]),
        (dog_box, [0, 0.7, 0.8]),
        (box, [0.2, score, 0]),
    ):
        values = class_scores if is_raw else [max(class_scores), np.argmax(class_scores)]
        rows.append([*row_box, *(value * is_present for value in values), *angle])
    weights = np.pad(rows, [(0, ROW_COUNT - len(rows)), (0, 0), (0, 0)]).astype(np.float32)
    weights = weights.transpose((2, 1, 0) if is_raw else (2, 0, 1))

    text = GRAPH_TEXT.format(dtype=dtype, input_shape=", ".join(map(str, input_shape)))
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    defaults = {"task": task, "names": CLASS_NAMES, "imgsz": [320, 320], "stride": 32}
    entries = (defaults | (metadata or {})).items()
    onnx.helper.set_model_props(model, {key: str(value) for key, value in entries if value})
    onnx.save(model, path)
    return path
