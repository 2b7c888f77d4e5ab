"""Sums bags of a table's rows with the fused ops, wherever its shards are."""

from typing import NamedTuple

import tensorflow as tf

from tf_sparse.distribute.backward import with_gradient
from tf_sparse.distribute.lookup import fetch
from tf_sparse.distribute.sharded_array import ShardedArray
from tf_sparse.ops import checks, library
from tf_sparse.ops.picked import Picked, scales_input


class Bags(NamedTuple):
    """What TfSparsePackBags returns: see cc/ops/ops.cc."""

    rows: tf.Tensor
    bags: tf.Tensor
    scales: tf.Tensor | None
    shapes: tf.Tensor
    ranks: list[int]
    weighted: bool  # whether the scales can have a gradient
    conditions: list[checks.Check]  # only across workers, which must raise together


def pool(table: ShardedArray, bags: Bags) -> list[tf.Tensor]:
    """A float32 tensor for each feature."""
    common = {
        "bags": bags.bags,
        "scales": scales_input(bags.scales),
        "shapes": bags.shapes,
        "ranks": bags.ranks,
        "num_outputs": len(bags.ranks),
    }
    variable = table.shards[0].variable
    nearby = table.is_whole and not table.replicas.on_servers
    found = None if nearby else fetch(table, bags.rows, bags.conditions)
    if found:
        sums = library.kernels.tf_sparse_pool(found.matrices, found.picks, **common)
    else:
        sums = library.kernels.tf_sparse_pool_variable(variable.handle, bags.rows, **common)

    def of_scales(upstream: list[tf.Tensor]) -> tf.Tensor:
        rows = found.values() if found else tf.cast(tf.gather(variable, bags.rows), tf.float32)
        return tf.einsum("ij,ij->i", Picked(upstream, bags.bags).values(), rows)

    return with_gradient(
        table, bags.rows, sums, bags.bags, bags.scales, of_scales if bags.weighted else None
    )
