"""The training loop of every model. It saves its state periodically, and resumes from it."""

import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from fisheye_perception.detection.models.weights import load_torch_file
from fisheye_perception.detection.torch_engine import autocast_half, select_device
from fisheye_perception.errors import InputError
from fisheye_perception.files import write_atomically
from fisheye_perception.progress import show_progress

OPTIONS_FILE = "options.json"
STATE_FILE = "state.pt"
CHECKPOINT_FILE = "model.ckpt"
OUTPUT_PATTERNS = ("model*.onnx", CHECKPOINT_FILE, "labels.json")
MAX_SAVE_INTERVAL_SECONDS = 60
MAX_SAVE_TIME_FRACTION = 0.02  # applies until the interval reaches its maximum


@dataclass(frozen=True)
class TrainingRun:
    """The settings that all models share."""

    directory: Path
    step_count: int
    device: torch.device


def prepare_run(
    directory: Path, step_count: int, device: str | None, options: dict[str, Any]
) -> TrainingRun:
    """Record `options` in `directory`. Raise InputError if it holds another run's output."""
    run = TrainingRun(directory, step_count, select_device(device))
    options_path = directory / OPTIONS_FILE
    requested = {
        name: str(value.resolve() if isinstance(value, Path) else value)
        for name, value in (options | {"--steps": step_count}).items()
    }
    outputs = [path for pattern in OUTPUT_PATTERNS for path in directory.glob(pattern)]
    if outputs and not options_path.exists():
        raise InputError(f"{outputs[0]}: would be replaced; choose another --output")
    if outputs or (directory / STATE_FILE).exists():
        stored = json.loads(options_path.read_bytes()) if options_path.exists() else {}
        for name, value in requested.items():
            if stored.get(name) != value:
                raise InputError(
                    f"{directory}: holds a run whose {name} was {stored.get(name)}, not {value}; "
                    "repeat that command to resume it, or choose another --output"
                )
    with write_atomically(options_path) as temporary_path:
        temporary_path.write_text(json.dumps(requested, indent=1))
    return run


def train_network(
    network: nn.Module,
    parameter_groups: list[dict[str, Any]],
    compute_step_loss: Callable[[int], Tensor],
    run: TrainingRun,
) -> nn.Module:
    """Train with AdamW and a cosine schedule. Return the network's EMA, on the CPU."""
    step_count = run.step_count
    network.to(run.device, memory_format=torch.channels_last)
    update_ema = get_ema_multi_avg_fn(max(1 - 20 / step_count, 0))
    average = AveragedModel(network, multi_avg_fn=update_ema, use_buffers=True)
    optimizer = torch.optim.AdamW(parameter_groups, weight_decay=0.05, fused=True)
    warmup_steps = min(100, 1 + step_count // 10)

    def compute_rate_factor(step: int) -> float:
        return min((step + 1) / warmup_steps, 0.51 + 0.49 * math.cos(math.pi * step / step_count))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_rate_factor)
    # These keys, with their spelling, are the format of the state file.
    parts = {"network": network, "average": average, "optimiser": optimizer, "schedule": schedule}
    if (state_path := run.directory / STATE_FILE).exists():
        state = load_torch_file(state_path)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        print(f"resuming after step {schedule.last_epoch}", file=sys.stderr)
    losses = []
    save_interval = next_save_time = 0.0
    steps = range(schedule.last_epoch, step_count)
    for step in show_progress(steps, "Training", len(steps)):
        optimizer.zero_grad()
        with autocast_half(run.device, training=True):
            loss = compute_step_loss(step)
        if not loss.isfinite():
            raise InputError(f"the loss is {loss.item()} at step {step}; check the labels")
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 5)
        optimizer.step()
        schedule.step()
        average.update_parameters(network)
        losses.append(loss.item())
        if (start_time := time.monotonic()) > next_save_time or step + 1 == step_count:
            with write_atomically(state_path) as temporary_path, temporary_path.open("wb") as file:
                torch.save({name: part.state_dict() for name, part in parts.items()}, file)
            mean_loss = sum(losses) / len(losses)
            print(f"step {step + 1} of {step_count}: loss {mean_loss:.3f}", file=sys.stderr)
            losses.clear()
            min_interval = (time.monotonic() - start_time) / MAX_SAVE_TIME_FRACTION
            save_interval = min(2 * save_interval + min_interval, MAX_SAVE_INTERVAL_SECONDS)
            next_save_time = time.monotonic() + save_interval
    return average.module.to("cpu", memory_format=torch.contiguous_format).eval()
