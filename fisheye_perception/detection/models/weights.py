"""Reads and writes weights: PyTorch checkpoints, Hugging Face's safetensors, and ONNX."""

import io
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import onnx
import torch

from fisheye_perception.detection.onnx_engine import FORMAT_KEY
from fisheye_perception.errors import InputError, require_extra

HUB_FILE_NAME = "model.safetensors"


def load_torch_file(path: Path, stubbed_classes: Iterable[str] = ()) -> dict[str, Any]:
    """Return the file's dictionary, with its tensors on the CPU. No code in the file is run.

    Instances of the classes that `stubbed_classes` names are loaded as plain dictionaries.
    """
    stubs = [(OrderedDict, name) for name in stubbed_classes]
    try:
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(stubs):
            content = torch.load(path, "cpu", weights_only=True)
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such checkpoint") from error
    except pickle.UnpicklingError as error:
        message = "not a PyTorch checkpoint, or one with objects that could run code"
        raise InputError(f"{path}: {message}") from error
    except Exception as error:  # a damaged file fails in many ways
        raise InputError(f"{path}: not a readable PyTorch checkpoint; is it truncated?") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: holds a {type(content).__name__}, not a checkpoint")
    return content


def load_state(network: torch.nn.Module, state: dict[str, Any], path: Path, name: str) -> None:
    """Fill `network` from `state`, which may hold more keys. `path` and `name` are for errors."""
    for key, expected in network.state_dict().items():
        value = state.get(key, expected if key.endswith("num_batches_tracked") else None)
        if value is None or not torch.is_tensor(value) or value.shape != expected.shape:
            raise InputError(f"{path}: not {name}'s network: {key} is missing or misshapen")
        if not value.isfinite().all():
            raise InputError(f"{path}: damaged: {key} is not finite")
    network.load_state_dict(state, strict=False)


def load_hub_weights(repository: str) -> dict[str, torch.Tensor]:
    """Return a Hugging Face repository's tensors. Once cached, they cause no network traffic."""
    with require_extra("accurate"):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from safetensors.torch import load_file
    if not isinstance(path := try_to_load_from_cache(repository, HUB_FILE_NAME), str):
        with _translate_download_errors(repository):
            path = hf_hub_download(repository, HUB_FILE_NAME)
    return load_file(path)


def load_pretrained_model(class_name: str, repository: str, **config: object) -> Any:  # noqa: ANN401
    """Return a model of the transformers library. Once cached, it causes no network traffic."""
    with require_extra("accurate"):
        import timm  # noqa: F401
        import transformers
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    load_model = getattr(transformers, class_name).from_pretrained
    with suppress(OSError):
        return load_model(repository, use_safetensors=True, local_files_only=True, **config)
    with _translate_download_errors(repository):
        return load_model(repository, use_safetensors=True, **config)


@contextmanager
def _translate_download_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub passes on its HTTP client's errors
        cause = " ".join(str(error).split())
        raise InputError(f"could not download {repository} from Hugging Face: {cause}") from error


def export_onnx(
    network: torch.nn.Module, example: torch.Tensor, axes: dict[str, dict[int, str]], version: str
) -> onnx.ModelProto:
    """Return `network` for `OnnxEngine`. `axes` has the input's dynamic axes, then the output's."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            (example,),
            buffer,
            input_names=list(axes)[:1],
            output_names=list(axes)[1:],
            dynamic_axes=axes,
            opset_version=17,
            do_constant_folding=False,  # keeps batch norms, and so the weights' names
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    onnx.helper.set_model_props(model, {FORMAT_KEY: version})
    return model
