"""Sums the replicas' gradients of mirrored variables, with the same bits on every replica."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse.cluster.compression import Compression, Float16, Sparsifier, TopK
from tf_sparse.cluster.topology import Topology
from tf_sparse.cluster.wire import float16_exponent, power_of_two
from tf_sparse.ops.host import placed
from tf_sparse.ops.rows import Gradient

Copies = Sequence[tf.Tensor | tf.IndexedSlices | tf.Variable]  # one for each local replica


class Share(NamedTuple):
    """One variable's part in a step."""

    variable: tf.Variable | None  # None for a matrix that is no variable's, and never compressed
    gradients: Copies
    residuals: Copies  # variables, or none at all


class Summed(NamedTuple):
    """One variable's gradient over all replicas, on each of this process's."""

    gradients: Copies
    residuals: Copies = ()  # what they should hold once the step has passed its checks


def sum_over_replicas(
    topology: Topology, shares: Sequence[Share], compression: Compression | None, loss_scale: float
) -> list[Summed]:
    """Sums each share, from the cross-replica context. Dense ones of one dtype travel together."""
    groups = defaultdict(list)
    for index, share in enumerate(shares):
        first = share.gradients[0]
        sparse = isinstance(first, tf.IndexedSlices)
        compressed = compression is not None and not sparse and share.variable is not None
        groups[first.dtype, sparse, compressed].append(index)
    results: dict[int, Summed] = {}
    for (_, _, compressed), indices in groups.items():
        group = [shares[index] for index in indices]
        if isinstance(compression, Sparsifier) and compressed:
            summed = _sum_chosen(topology, group, compression, loss_scale)
        elif isinstance(compression, Float16) and compressed:
            summed = _sum_in_float16(topology, group)
        else:
            summed = list(map(Summed, _all_reduce(topology, group)))
        results.update(zip(indices, summed, strict=True))
    return [results[index] for index in range(len(shares))]


def _all_reduce(topology: Topology, shares: Sequence[Share]) -> list[Copies]:
    """Sums the shares as they are. A graph packs them into buffers of `bytes_per_pack`."""
    strategy: Any = topology.strategy
    local = len(strategy.extended.worker_devices)

    def distributed(copies: Copies) -> tf.distribute.DistributedValues:
        return strategy.experimental_distribute_values_from_function(
            lambda context: copies[context.replica_id_in_sync_group % len(copies)]
        )

    values = [distributed(list(map(_padded, share.gradients))) for share in shares]
    pairs = [
        (value, value if share.variable is None else share.variable)
        for value, share in zip(values, shares, strict=True)
    ]

    def reduce() -> list[Copies]:
        summed = strategy.extended.batch_reduce_to(tf.distribute.ReduceOp.SUM, pairs)
        # A sum has only one part if all the replicas are given the very same object.
        parts = map(strategy.experimental_local_results, summed)
        return [copies * (local // len(copies)) for copies in parts]

    return [list(map(_unpadded, sums)) for sums in topology.processes.run_stock_collective(reduce)]


def _padded(gradient: Gradient) -> Gradient:
    """Adds a row to slices. TensorFlow's collective crashes if those of all replicas are empty."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    ids, values = gradient.indices, gradient.values
    with placed(values.device):
        row = tf.zeros(tf.concat([[1], tf.shape(values)[1:]], 0), values.dtype)
        ids, values = tf.concat([ids, [ids.dtype.min]], 0), tf.concat([values, row], 0)
    return tf.IndexedSlices(values, ids, gradient.dense_shape)


def _unpadded(gradient: Gradient) -> Gradient:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    with placed(gradient.values.device):
        kept = tf.where(gradient.indices > gradient.indices.dtype.min)[:, 0]
        values, ids = (tf.gather(part, kept) for part in (gradient.values, gradient.indices))
    return tf.IndexedSlices(values, ids, gradient.dense_shape)


def _on_each_replica(
    topology: Topology, function: Callable[..., Any], *copies: Sequence[Copies]
) -> list[Any]:
    """Calls `function` on each replica's device, with that replica's list from each argument."""
    strategy: Any = topology.strategy
    results = []
    for index, device in enumerate(strategy.extended.worker_devices):
        with tf.device(device):
            results.append(function(*([one[index] for one in given if one] for given in copies)))
    return results


def _sum_in_float16(topology: Topology, shares: Sequence[Share]) -> list[Summed]:
    """Scales each gradient by a power of two that all replicas agree on, and sums in float16."""
    gradients = [share.gradients for share in shares]
    dtype = gradients[0][0].dtype

    def peaks(local: list[tf.Tensor]) -> tf.Tensor:
        return tf.maximum(tf.stack([tf.reduce_max(tf.abs(gradient)) for gradient in local]), 0)

    def factors(bounds: list[tf.Tensor]) -> list[tf.Tensor]:
        return tf.unstack(power_of_two(float16_exponent(bounds[0]), dtype), len(shares))

    def narrow(local: list[tf.Tensor], scales: list[list[tf.Tensor]]) -> list[tf.Tensor]:
        return [tf.cast(g * scale, tf.float16) for g, scale in zip(local, *scales, strict=True)]

    def widen(local: list[tf.Tensor], scales: list[list[tf.Tensor]]) -> list[tf.Tensor]:
        return [tf.cast(g, dtype) / scale for g, scale in zip(local, *scales, strict=True)]

    # No partial sum on the way exceeds the sum of the replicas' peaks.
    local_peaks = shares[0]._replace(gradients=_on_each_replica(topology, peaks, gradients))
    scales = [_on_each_replica(topology, factors, _all_reduce(topology, [local_peaks]))]
    halves = zip(*_on_each_replica(topology, narrow, gradients, scales), strict=True)
    narrowed = [share._replace(gradients=half) for share, half in zip(shares, halves, strict=True)]
    sums = _all_reduce(topology, narrowed)
    return list(map(Summed, zip(*_on_each_replica(topology, widen, sums, scales), strict=True)))


def _sum_chosen(
    topology: Topology, shares: Sequence[Share], sparsifier: Sparsifier, loss_scale: float
) -> list[Summed]:
    """Sums the entries that the sparsifier chooses. Each travels as its value and index's bits."""
    shapes = [share.variable.shape for share in shares if share.variable is not None]
    sizes = [shape.num_elements() for shape in shapes]
    *starts, end = 0, *itertools.accumulate(sizes)
    dtype = shares[0].gradients[0].dtype
    index_dtype = tf.int32 if dtype.size == 4 else tf.int64
    if end >= tf.int32.max:
        raise ValueError(f"Sparsified weights may have {tf.int32.max} entries in all, not {end}.")

    def choose(
        gradients: list[tf.Tensor], residuals: list[tf.Variable]
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        indices, values, left = [], [], []
        for i, gradient in enumerate(gradients):
            total = tf.reshape(gradient, shapes[i])
            total = tf.reshape(total + residuals[i] if residuals else total, [-1])
            chosen = sparsifier.choose(tf.abs(total), loss_scale)
            indices.append(chosen + starts[i])
            values.append(tf.gather(total, chosen))
            if residuals:
                finite = tf.where(tf.math.is_finite(total), total, 0)
                zeros = tf.zeros_like(values[i])
                rest = tf.tensor_scatter_nd_update(finite, chosen[:, None], zeros)
                left.append(tf.reshape(rest, shapes[i]))
        bits = tf.bitcast(tf.cast(tf.concat(indices, 0), index_dtype), dtype)
        return tf.stack([tf.concat(values, 0), bits], 1), left

    def add_up() -> list[tf.Tensor]:
        total = tf.zeros([end], dtype)
        for entries in everyones:  # in one order everywhere, even where a scatter uses atomics
            indices = tf.bitcast(entries[:, 1], index_dtype)
            total = tf.tensor_scatter_nd_add(total, indices[:, None], entries[:, 0])
        return list(map(tf.reshape, tf.split(total, sizes), shapes))

    gradients, residuals = [s.gradients for s in shares], [s.residuals for s in shares]
    sent, left = zip(*_on_each_replica(topology, choose, gradients, residuals), strict=True)
    # A row of padding adds 0 to the first entry.
    everyones = topology.processes.gather_matrices(sent, same_size=isinstance(sparsifier, TopK))
    sums = _on_each_replica(topology, add_up)
    return [
        Summed([total[i] for total in sums], [rest[i] for rest in left if rest])
        for i in range(len(shares))
    ]
