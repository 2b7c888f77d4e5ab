"""The contender that runs on PyTorch, in an environment of its own: see peers.txt."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

from benchmarks.common.workloads import LEARNING_RATE, Tables

# As in examples/click_model.py, which this environment cannot import.
COUNTS, BOTTOM, TOP = 13, (512, 256), (512, 256)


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
        products = _SymmetricProducts.apply if task == "dlrm_tuned" else _products
        return _dlrm(lambda batch: layer(*batches[batch]), products, workload)
    if task == "lookup":
        return torch.no_grad()(lambda batch: layer(*batches[batch]))
    upstream = torch.from_numpy(np.concatenate(list(workload.gradient()), 1))
    return lambda batch: layer(*batches[batch]).backward(upstream)


def _layers(sizes: Sequence[int]) -> list[Any]:
    pairs = itertools.pairwise(sizes)
    return [layer for pair in pairs for layer in (torch.nn.Linear(*pair), torch.nn.ReLU(True))]


def _products(vectors: Any, left: Any, right: Any) -> Any:
    """As PyTorch's users write it."""
    return torch.bmm(vectors, vectors.transpose(1, 2))[:, left, right]


class _SymmetricProducts(torch.autograd.Function):
    """With the gradient that the example's PairProducts has."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> Any:
        context.save_for_backward(*inputs)
        return _products(*inputs)

    @staticmethod
    def backward(context: Any, upstream: Any) -> Any:
        vectors, left, right = context.saved_tensors
        places = torch.full((vectors.shape[1],) * 2, len(left))
        places[left, right] = places[right, left] = torch.arange(len(left))
        return torch.nn.functional.pad(upstream, (0, 1))[:, places] @ vectors, None, None


def _dlrm(look_up: Callable[[int], Any], products: Any, workload: Tables) -> Callable[[int], None]:
    count, width = workload.count + 1, workload.width
    left, right = torch.tril_indices(count, count, -1)
    bottom = torch.nn.Sequential(*_layers([COUNTS, *BOTTOM, width]))
    top = torch.nn.Sequential(*_layers([width + len(left), *TOP]), torch.nn.Linear(TOP[-1], 1))
    parameters = [*bottom.parameters(), *top.parameters()]
    optimizer = torch.optim.Adagrad(parameters, LEARNING_RATE, initial_accumulator_value=0.1)
    counts, labels = map(torch.from_numpy, workload.counts_and_labels(COUNTS))

    def step(batch: int) -> None:
        vector = bottom(counts[batch])
        stacked = torch.cat([vector, look_up(batch)], 1).view(-1, count, width)
        logits = top(torch.cat([vector, products(stacked, left, right)], 1))
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels[batch]).backward()
        optimizer.step()

    return step
