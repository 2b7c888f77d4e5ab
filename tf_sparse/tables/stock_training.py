"""Which tables one of Keras's own optimizers may train."""

import warnings

from tf_sparse.compat import call_stack
from tf_sparse.ops.rows import is_half
from tf_sparse.tables import table_patterns, trainers
from tf_sparse.tables.storage import Storage, Use


def admit_caller(storage: Storage, path: str, scales_rate: bool, is_on_host: bool) -> None:
    """If a stock optimizer is building or applying, refuses it or notes it on the storage.

    Such an optimizer would clip each shard by itself, add up different shards across replicas,
    save state that loads as other rows, and do its arithmetic in the table's dtype.
    """
    if (optimizer := trainers.stock_caller()) is None:
        return
    applies = call_stack.optimizer_is_applying()
    name = type(optimizer).__name__
    obstacles = {
        "is sharded": not storage.is_one_variable or storage.devices.beside_distributed_variables,
        "has a `learning_rate_scale`": scales_rate,
        # Building is harmless, and a file that holds such an optimizer cannot load without it.
        f"is {storage.dtype.name} and would lose small updates": applies and is_half(storage.dtype),
    }
    causes = [storage.refusal(Use.STOCK_OPTIMIZER, storage.path, name)]
    causes += [
        f"{name} cannot train '{storage.path}', which {o}." for o in obstacles if obstacles[o]
    ]
    for cause in filter(None, causes):
        raise ValueError(
            f"{cause} Use tf_sparse.SparseAdam, SparseAdagrad, SparseFtrl or SparseSGD, for the "
            "whole model, as the `optimizer` of a collection's table, or through "
            "keras.optimizers.MultiOptimizer."
        )
    table_patterns.check_stock_optimizer(optimizer, storage, path)
    if optimizer not in storage.stock_optimizers and is_on_host:
        warnings.warn(
            f"'{storage.path}' is on the host, but {name} keeps its state on the GPU and "
            "moves the whole table at every step. Use an optimizer of tf_sparse.",
            stacklevel=3,
        )
    storage.stock_optimizers.add(optimizer)
    if applies:
        trainers.note_trainer(storage, optimizer)
