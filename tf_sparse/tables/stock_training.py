"""Which tables one of Keras's own optimizers may train."""

import warnings

from tf_sparse.compat import call_stack
from tf_sparse.ops.rounding import is_half
from tf_sparse.tables import table_patterns, training
from tf_sparse.tables.storage import Storage


def admit_caller(array: Storage, path: str, scales_rate: bool, is_on_host: bool) -> None:
    """If a stock optimizer is building or applying, refuses it or notes it on the array.

    It would clip each shard by itself, add up different shards across replicas, save state that
    loads as other rows, and do its arithmetic in the table's dtype.
    """
    callers = list(call_stack.calling_optimizers())
    if not callers or training.wrapped_by(callers[0]) or hasattr(callers[0], "trains_shards"):
        return
    optimizer, applies = callers[0], call_stack.optimizer_is_applying()
    obstacles = {
        "is a dynamic table": array.keys,
        "is sharded": not array.is_one_variable or array.devices.beside_distributed_variables,
        "has a `learning_rate_scale`": scales_rate,
        # Building is harmless, and a file that holds such an optimizer cannot load without it.
        f"is {array.dtype.name} and would lose small updates": applies and is_half(array.dtype),
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise ValueError(
            f"{type(optimizer).__name__} cannot train '{array.path}', which {obstacle}. "
            "Use tf_sparse.SparseAdam, SparseAdagrad, SparseFtrl or SparseSGD, for the whole "
            "model or through keras.optimizers.MultiOptimizer."
        )
    table_patterns.check_stock(optimizer, array, path)
    if optimizer not in array.stock_optimizers and is_on_host:
        warnings.warn(
            f"'{array.path}' is on the host, but {type(optimizer).__name__} keeps its state on "
            "the GPU and moves the whole table at every step. Use an optimizer of tf_sparse.",
            stacklevel=3,
        )
    array.stock_optimizers.add(optimizer)
    if applies:
        training.note_trainer(array, optimizer)
