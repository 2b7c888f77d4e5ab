"""Contenders on PyTorch. They run in an environment of their own: see peers.txt."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.common.workloads import BATCHES, LEARNING_RATE, Workload


def _batches(workload: Workload) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    ids = [torch.from_numpy(batch).clone() for batch in workload.id_batches()]
    return ids, [torch.from_numpy(g).clone() for g in workload.gradients()]


def _optimizer(optimizer_class: Any, workload: Workload) -> Callable[[int], None]:
    table = torch.nn.Parameter(torch.rand(workload.rows, workload.width))
    optimizer = optimizer_class([table], lr=LEARNING_RATE)
    ids, values = _batches(workload)

    def step(batch: int) -> None:
        gradient = values[batch % len(values)]
        if workload.ids:  # as `Embedding(sparse=True)` leaves it: not coalesced
            gradient = torch.sparse_coo_tensor(
                ids[batch][None], gradient, table.shape, check_invariants=False
            )
        table.grad = gradient
        optimizer.step()

    return step


def pytorch(rule: str, workload: Workload) -> Callable[[int], None]:
    return _optimizer(torch.optim.SparseAdam if rule == "adam" else torch.optim.Adagrad, workload)


def deepspeed(rule: str, workload: Workload) -> Callable[[int], None]:
    from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad

    return _optimizer(DeepSpeedCPUAdagrad, workload)


def fbgemm(rule: str, workload: Workload) -> Callable[[int], None]:
    """FBGEMM updates in its backward pass, so that alone is timed, on bags of one id."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    width = -(-workload.width // 4) * 4  # it takes only multiples of four
    layer = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(workload.rows, width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=tbe.OptimType.EXACT_ADAGRAD,
        learning_rate=LEARNING_RATE,
    )
    ids, values = _batches(workload)
    values = [torch.nn.functional.pad(v, (0, width - workload.width)) for v in values]
    outputs = [layer(ids[batch], torch.arange(len(ids[batch]) + 1)) for batch in range(BATCHES)]
    return lambda batch: outputs[batch].backward(values[batch], retain_graph=True)
