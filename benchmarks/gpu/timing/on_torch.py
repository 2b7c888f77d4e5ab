"""The timed models in PyTorch. All tables are one sparse EmbeddingBag, its best without FBGEMM."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.common.torch_dlrm import COUNTS, Dlrm
from benchmarks.common.workloads import BATCHES, LEARNING_RATE
from benchmarks.gpu.part import Settings
from benchmarks.gpu.timing.models import Timed


class _Head(nn.Module):
    """Takes rows of shape [example, id or bag, width], and gives one output for each example."""

    def __init__(self, model: Timed) -> None:
        super().__init__()
        self.kind, width = model.head, model.width
        if self.kind == "dlrm":
            self.dlrm = Dlrm(len(model.rows), width)
        elif self.kind == "linear":
            self.linear = nn.Linear(sum(model.ids) * width, 1)
        elif self.kind == "transformer":
            block = partial(nn.TransformerEncoderLayer, width, model.heads, 4 * width, 0, "gelu")
            self.blocks = nn.Sequential(*(block(batch_first=True) for _ in range(model.blocks)))
            self.linear = nn.Linear(width, 1)

    def forward(self, rows: Any, counts: Any = None) -> Any:
        if self.kind == "dlrm":
            return self.dlrm(counts, rows.flatten(1))
        if self.kind == "products":
            return (rows[:, :1] * rows[:, 1:]).sum(2).mean(1, True)
        return self.linear(rows.flatten(1) if self.kind == "linear" else self.blocks(rows).mean(1))


def _prepare(device: str, model: Timed) -> Callable[[int], float]:
    torch.cuda.empty_cache()
    starts = np.cumsum([0, *model.rows[:-1]])
    joined = np.concatenate([i + s for i, s in zip(model.id_batches(), starts, strict=True)], 2)
    arrays = [joined, model.labels(), *([model.counts(COUNTS)] if model.head == "dlrm" else [])]
    tensors = [torch.from_numpy(array) for array in arrays]
    tensors = [tensor.pin_memory() for tensor in tensors] if device == "cuda" else tensors
    table = nn.EmbeddingBag(sum(model.rows), model.width, mode="sum", sparse=True, device=device)
    nn.init.uniform_(table.weight, -0.05, 0.05)
    head, bag = _Head(model).to(device), model.ids[0] if model.head == "dlrm" else 1
    # One sparse gradient would put the dense weights on the optimizer's slow path too.
    groups = filter(None, [[table.weight], list(head.parameters())])
    optimizers = [
        torch.optim.Adagrad(g, LEARNING_RATE, initial_accumulator_value=0.1) for g in groups
    ]

    def run(steps: int) -> float:
        start = time.perf_counter()
        for step in range(steps):
            ids, labels, *counts = (
                t[step % BATCHES].to(device, non_blocking=True) for t in tensors
            )
            rows = table(ids.view(-1, bag)).view(model.batch, -1, model.width)
            loss = nn.functional.mse_loss(head(rows, *counts), labels)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        if not math.isfinite(loss.item()):  # which waits for the card
            raise FloatingPointError(f"The loss is {loss.item()}.")
        return (time.perf_counter() - start) / steps

    run(BATCHES)
    return run


def start(settings: Settings) -> Callable[[Timed], Callable[[int], float]]:
    torch.backends.cuda.matmul.allow_tf32 = True  # as in TensorFlow
    return partial(_prepare, "cpu" if settings.stand_in else "cuda")
