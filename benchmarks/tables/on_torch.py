"""The contender that runs on PyTorch, in an environment of its own: see peers.txt."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

from benchmarks.common.torch_dlrm import COUNTS, Dlrm, pair_products
from benchmarks.common.workloads import LEARNING_RATE, Tables


def fbgemm(task: str, workload: Tables) -> Callable[[int], None]:
    """Returns a step with FBGEMM, which gets all tables' ids and offsets already joined."""
    on_host = (workload.width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    rules = {"lookup": "EXACT_SGD", "row_wise": "EXACT_ROWWISE_ADAGRAD"}
    layer = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, *on_host) for rows in workload.rows],
        optimizer=tbe.OptimType[rules.get(task, "EXACT_ADAGRAD")],
        learning_rate=LEARNING_RATE,
    )
    batches = []
    for batch in workload.bags():
        ids, lengths = (np.concatenate(parts) for parts in zip(*batch, strict=True))
        batches.append((torch.from_numpy(ids), torch.from_numpy(np.cumsum(np.append(0, lengths)))))
    if task.startswith("dlrm"):
        products = _SymmetricProducts.apply if task == "dlrm_tuned" else pair_products
        return _dlrm(lambda batch: layer(*batches[batch]), products, workload)
    if task == "lookup":
        return torch.no_grad()(lambda batch: layer(*batches[batch]))
    upstream = torch.from_numpy(np.concatenate(list(workload.gradient()), 1))
    return lambda batch: layer(*batches[batch]).backward(upstream)


class _SymmetricProducts(torch.autograd.Function):
    """With the gradient that the example's PairProducts has."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> Any:
        context.save_for_backward(*inputs)
        return pair_products(*inputs)

    @staticmethod
    def backward(context: Any, upstream: Any) -> Any:
        vectors, left, right = context.saved_tensors
        places = torch.full((vectors.shape[1],) * 2, len(left))
        places[left, right] = places[right, left] = torch.arange(len(left))
        return torch.nn.functional.pad(upstream, (0, 1))[:, places] @ vectors, None, None


def _dlrm(look_up: Callable[[int], Any], products: Any, workload: Tables) -> Callable[[int], None]:
    model = Dlrm(workload.count, workload.width, products)
    optimizer = torch.optim.Adagrad(
        model.parameters(), LEARNING_RATE, initial_accumulator_value=0.1
    )
    counts, labels = map(torch.from_numpy, workload.counts_and_labels(COUNTS))

    def step(batch: int) -> None:
        logits = model(counts[batch], look_up(batch))
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[batch]).backward()
        optimizer.step()

    return step
