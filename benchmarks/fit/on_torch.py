"""The same models in PyTorch, in an environment of its own: see peers.txt."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

from benchmarks.common.workloads import BATCHES, LEARNING_RATE
from benchmarks.fit.models import STEPS, Model


def sparse(task: str, model: Model) -> Callable[[int], None]:
    tables = [torch.nn.Embedding(rows, model.width, sparse=True) for rows in model.rows]
    for table in tables:
        torch.nn.init.uniform_(table.weight, -0.05, 0.05)
    ids = list(map(torch.from_numpy, model.id_batches()))

    def look_up(batch: int) -> Any:
        found = [table(table_ids[batch]) for table, table_ids in zip(tables, ids, strict=True)]
        return torch.cat(found, 2).flatten(1) if model.head == "linear" else found

    return _trainer(model, look_up, [table.weight for table in tables])


def fbgemm(task: str, model: Model) -> Callable[[int], None]:
    """Each id of an example is a feature with bags of one, and all are joined in advance."""
    on_host = (model.width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    layer = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, *on_host) for rows in model.rows],
        feature_table_map=np.repeat(range(len(model.ids)), model.ids).tolist(),
        optimizer=tbe.OptimType.EXACT_ADAGRAD,
        learning_rate=LEARNING_RATE,
    )
    by_feature = np.concatenate(model.id_batches(), 2).transpose(0, 2, 1)
    ids = torch.from_numpy(np.ascontiguousarray(by_feature).reshape(BATCHES, -1))
    offsets = torch.arange(ids.shape[1] + 1)

    def look_up(batch: int) -> Any:
        found = layer(ids[batch], offsets)
        if model.head == "linear":
            return found
        return found.view(model.batch, -1, model.width).split(list(model.ids), 1)

    return _trainer(model, look_up, [])


def _trainer(
    model: Model, look_up: Callable[[int], Any], tables: list[Any]
) -> Callable[[int], None]:
    linear = torch.nn.Linear(sum(model.ids) * model.width, 1) if model.head == "linear" else None
    parameters = [*tables, *(linear.parameters() if linear else [])]
    optimizers = (
        [torch.optim.Adagrad(parameters, LEARNING_RATE, initial_accumulator_value=0.1)]
        if parameters
        else []
    )
    labels = torch.from_numpy(model.labels())

    def run(_: int) -> None:
        for step in range(STEPS):
            found = look_up(step % BATCHES)
            outputs = linear(found) if linear else (found[0] * found[1]).sum(2).mean(1, True)
            torch.nn.functional.mse_loss(outputs, labels[step % BATCHES]).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    return run
