"""Runs a network in PyTorch: device selection, precision, and batching across cameras."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import torch

from fisheye_perception.errors import InputError
from fisheye_perception.runtime import has_cpu_flag
from fisheye_perception.types import Array

# cuDNN takes about a second to plan each new shape, and keeps its plans by thread.
GPU_BATCH_SIZES = (1, 4, 16)

type _Job = tuple[list[torch.Tensor], Future[Array]]  # the image first


def select_device(name: str | None) -> torch.device:
    """Return the device `cpu` or `cuda`. None selects a GPU if there is one."""
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("cuda: PyTorch finds no GPU; it needs a CUDA build and NVIDIA's driver")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def autocast_half(device: torch.device, *, training: bool = False) -> torch.autocast:
    """Return a context with 16-bit precision, on hardware where that is faster."""
    if device.type == "cpu":
        return torch.autocast("cpu", torch.bfloat16, enabled=has_cpu_flag("avx512_bf16"))
    if training:  # small gradients underflow in float16
        return torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_bf16_supported())
    return torch.autocast("cuda", torch.float16)


def autocast_on_gpu(device: torch.device) -> torch.autocast:
    """Return a context with 16-bit precision on a GPU, and full precision on the CPU."""
    return torch.autocast("cuda", torch.float16, enabled=device.type == "cuda")


class TorchEngine:
    """One thread runs the network, on batches of the images that any thread has queued."""

    def __init__(
        self,
        network: torch.nn.Module,
        device: torch.device,
        autocast: Callable[[torch.device], torch.autocast] = autocast_on_gpu,
    ) -> None:
        self._network = network.eval().to(device, memory_format=torch.channels_last)
        self._device = device
        self._autocast = autocast
        self._queue: SimpleQueue[_Job] = SimpleQueue()
        self._executor = ThreadPoolExecutor(1)

    def __call__(self, image: Array, *arguments: Array) -> Array:
        """Return the network's output for one image, and the `arguments` that belong to it."""
        return self._run_inputs([(image, *arguments)])[0]

    def run_batch(self, images: list[Array]) -> list[Array]:
        """Return the network's output for each image."""
        return self._run_inputs([(image,) for image in images])

    def _run_inputs(self, inputs: list[tuple[Array, ...]]) -> list[Array]:
        # Each caller uploads its own inputs, so that the batch is never copied on the host.
        jobs: list[_Job] = [(list(map(self._upload_array, arrays)), Future()) for arrays in inputs]
        for job in jobs:
            self._queue.put(job)
        for _ in range(0, len(jobs), GPU_BATCH_SIZES[-1]):
            self._executor.submit(self._process_queue)
        return [future.result() for _, future in jobs]

    def _upload_array(self, array: Array) -> torch.Tensor:
        return torch.tensor(np.ascontiguousarray(array), device=self._device)

    def _process_queue(self) -> None:
        jobs = [self._queue.get() for _ in range(min(self._queue.qsize(), GPU_BATCH_SIZES[-1]))]
        for shape in {tensors[0].shape for tensors, _ in jobs}:
            self._run_jobs([job for job in jobs if job[0][0].shape == shape])

    def _run_jobs(self, jobs: list[_Job]) -> None:
        try:
            inputs = [tensors for tensors, _ in jobs]
            if self._device.type == "cuda":
                size = min(size for size in GPU_BATCH_SIZES if size >= len(jobs))
                inputs += inputs[:1] * (size - len(jobs))
            images, *arguments = map(torch.stack, zip(*inputs, strict=True))
            if images.is_floating_point():  # RAPiD's input; bytes have their channels last already
                images = images.contiguous(memory_format=torch.channels_last)
            with torch.inference_mode(), self._autocast(self._device):
                results = self._network(images, *arguments)[: len(jobs)].float().cpu().numpy()
        except Exception as error:  # a caller that did not receive it would block forever
            for _, future in jobs:
                future.set_exception(error)
            return
        for (_, future), result in zip(jobs, results, strict=True):
            future.set_result(result)
