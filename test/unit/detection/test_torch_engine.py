from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.common import wait_until

torch = pytest.importorskip("torch", reason="needs the `torch` extra")
pytestmark = pytest.mark.torch
from fisheye_perception.detection.torch_engine import TorchEngine  # noqa: E402


def test_concurrent_calls_are_batched_and_get_their_own_outputs():
    batch_sizes = []

    class Doubler(torch.nn.Module):
        def forward(self, batch):
            # A free engine serves a single call at once, so block it until all have been queued.
            wait_until(lambda: batch_sizes or engine._queue.qsize() + len(batch) >= 8)
            batch_sizes.append(len(batch))
            return batch * 2

    engine = TorchEngine(Doubler(), torch.device("cpu"))
    images = [np.full((4, 4, 3), index, np.uint8) for index in range(8)]
    with ThreadPoolExecutor(8) as executor:
        outputs = list(executor.map(engine, images))
    assert (np.array(outputs) == 2 * np.array(images)).all()
    assert sum(batch_sizes) == 8
    assert len(batch_sizes) <= 2


def test_run_batch_accepts_mixed_shapes():
    images = [np.full((4, 4 + index % 2, 3), index, np.uint8) for index in range(20)]
    outputs = TorchEngine(torch.nn.Identity(), torch.device("cpu")).run_batch(images)
    assert [output.tolist() for output in outputs] == [image.tolist() for image in images]


def test_network_error_reaches_the_caller():
    engine = TorchEngine(torch.nn.Linear(2, 2), torch.device("cpu"))
    with pytest.raises(RuntimeError):
        engine(np.zeros((4, 4, 3), np.uint8))
