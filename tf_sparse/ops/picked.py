"""Rows picked from several matrices, which are copied out only if someone needs them so.

The gradient of a pooled lookup has a row for each id, but that is only its bag's row, scaled. It is
handed on as ordinary `tf.IndexedSlices`. If those reach our ops untouched within one graph, the ops
read the bags' rows instead, and TensorFlow drops the copy as unused.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse.compat.tf.graphs import in_control_flow
from tf_sparse.ops import library
from tf_sparse.ops.host import on_host, placed
from tf_sparse.ops.mode import BackEnd

# What TfSparseSpread is told as its table's number of rows, if the ids have no range.
_NO_RANGE = 2**63 - 1


class Picked(NamedTuple):
    """Row i is row picks[i] of the matrices, one under another, times scales[i]."""

    matrices: Sequence[tf.Tensor]  # of any rank: rows run along the last axis
    picks: tf.Tensor  # int32
    scales: tf.Tensor | None = None

    def take(self, places: tf.Tensor) -> "Picked":
        """Returns the rows at these places, and copies none of them."""
        with on_host():
            picks = tf.gather(self.picks, places)
        return Picked(self.matrices, picks, self._scales_by(lambda old: tf.gather(old, places)))

    def zeros_unless(self, kept: tf.Tensor) -> "Picked":
        """Picks zeros for each row that is not `kept`. A scale of 0 would leave a NaN as it is."""
        first = self.matrices[0]
        zeros = tf.zeros([1, tf.shape(first)[-1] if first.shape[-1] is None else first.shape[-1]])
        with on_host():
            picks = tf.where(kept, self.picks + 1, 0)
        scales = self._scales_by(lambda old: tf.where(kept, old, 0.0))
        return Picked([zeros, *self.matrices], picks, scales)

    def _scales_by(self, change: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor | None:
        """Changes the scales where they lie: a bag's are on the host, and a score's are not."""
        if self.scales is None:
            return None
        with placed(self.scales.device):
            return change(self.scales)

    def trimmed(self) -> "Picked":
        """Cuts each matrix, which must have rank 2, down to the picked rows on its own device."""
        sizes = []
        for matrix in self.matrices:
            with tf.device(matrix.device):
                sizes.append(tf.shape(matrix)[0])
        with on_host():
            starts = tf.cumsum(sizes, exclusive=True)
            sources = tf.searchsorted(starts, self.picks, side="right") - 1
            places = tf.dynamic_partition(tf.range(tf.size(sources)), sources, len(sizes))
            wanted = [tf.gather(self.picks, part) - starts[i] for i, part in enumerate(places)]
            picks = tf.math.invert_permutation(tf.concat(places, 0))
        matrices = []
        for matrix, rows in zip(self.matrices, wanted, strict=True):
            with tf.device(matrix.device):
                matrices.append(tf.gather(matrix, rows))
        return Picked(matrices, picks, self.scales)

    def op_inputs(self) -> dict[str, tf.Tensor]:
        return {"picks": self.picks, "scales": scales_input(self.scales)}

    def values(self, ids: tf.Tensor | None = None, table_rows: int = -1) -> tf.Tensor:
        """Copies the rows out into one matrix. The arguments are a record for `behind`."""
        if BackEnd.of(self.matrices[0].dtype) is BackEnd.KERNEL:
            ids = self.picks if ids is None else ids
            return library.kernels.tf_sparse_spread(
                self.matrices,
                ids,
                **self.op_inputs(),
                table_rows=table_rows,
                checked=are_shapes_checked(in_control_flow()),
            )
        return self.values_portably()

    def values_portably(self) -> tf.Tensor:
        """Does the work of `values` in stock ops."""
        stacked = tf.concat([tf.reshape(m, [-1, m.shape[-1]]) for m in self.matrices], 0)
        values = tf.gather(stacked, self.picks)
        return values if self.scales is None else values * self.scales[:, None]

    def slices(self, ids: tf.Tensor, shape: Sequence[int | None]) -> tf.IndexedSlices:
        """Returns the rows as a gradient for ids that are known to be valid for this shape."""
        values = self.values(ids, _NO_RANGE if shape[0] is None else shape[0])
        return tf.IndexedSlices(values, ids, dense_shape(shape))

    @classmethod
    def behind(cls, slices: object, table_rows: int | tf.Tensor | None) -> "Picked | None":
        """Returns what `slices` made a gradient from, if in this graph and for such a table."""
        table_rows = _NO_RANGE if table_rows is None else table_rows
        if not isinstance(slices, tf.IndexedSlices) or not tf.is_symbolic_tensor(slices.values):
            return None
        op = slices.values.op
        if op.type == "ConcatV2":
            return cls._behind_sum(slices, table_rows)
        if op.type != "TfSparseSpread" or not isinstance(table_rows, int):
            return None
        *matrices, ids, picks, scales = op.inputs
        fits = ids is slices.indices and op.get_attr("table_rows") == table_rows >= 0
        return cls(matrices, picks, None if scales.shape == [0] else scales) if fits else None

    @classmethod
    def _behind_sum(cls, slices: tf.IndexedSlices, table_rows: int | tf.Tensor) -> "Picked | None":
        """Does as `behind` for several lookups' gradients, which a tape lays end to end."""
        ops = [part.op for part in (slices.values, slices.indices) if tf.is_symbolic_tensor(part)]
        axes = [tf.get_static_value(op.inputs[-1]) for op in ops if op.type == "ConcatV2"]
        if axes != [0, 0]:
            return None
        values, ids = (op.inputs[:-1] for op in ops)
        found = [cls.behind(part, table_rows) for part in map(tf.IndexedSlices, values, ids)]
        parts = [part for part in found if part is not None]
        return cls.one_after_another(parts) if len(parts) == len(values) == len(ids) else None

    @classmethod
    def one_after_another(cls, parts: Sequence["Picked"]) -> "Picked":
        """Returns the rows of all the parts, and copies none of them."""
        picks, first = [], 0
        for part in parts:
            shapes = tf.shape_n(part.matrices)
            with on_host():
                picks.append(part.picks + first)
                first += tf.add_n([tf.reduce_prod(shape[:-1]) for shape in shapes])
        scales = None
        if any(part.scales is not None for part in parts):
            ones = [
                tf.ones_like(p.picks, tf.float32) if p.scales is None else p.scales for p in parts
            ]
            scales = tf.concat(ones, 0)
        with on_host():
            return cls([m for part in parts for m in part.matrices], tf.concat(picks, 0), scales)


@tf.RegisterGradient("TfSparseSpread")
def _spread_gradient(op: tf.Operation, upstream: tf.Tensor) -> list[tf.Tensor | None]:
    """Differentiates `Picked.values`, which is needed for the gradient of a gradient."""
    *matrices, _, picks, scales = op.inputs
    matrices = tf.identity_n(matrices)  # a tape would give a repeated one its total each time
    ones = tf.ones([tf.size(picks) - tf.size(scales)])
    with tf.GradientTape() as tape:
        tape.watch([*matrices, scales])
        values = Picked(matrices, picks, tf.concat([scales, ones], 0)).values_portably()
    *of_matrices, of_scales = tape.gradient(values, [*matrices, scales], upstream)
    return [*of_matrices, None, None, of_scales]


def are_shapes_checked(is_in_control_flow: bool) -> bool:
    """Whether step/gradient.py checks the shapes of the gradients that rows are picked from.

    In a loop or a branch that keeps the outputs alive, which is worth it only where the op's own
    check would wait for a GPU.
    """
    return not is_in_control_flow or library.sees_gpu()


def dense_shape(shape: Sequence[int | None]) -> tf.Tensor | None:
    """Returns the `dense_shape` of slices. Ids without a range get none, so never turn dense."""
    return None if shape[0] is None else tf.constant(list(shape), tf.int64)


def scales_input(scales: tf.Tensor | None) -> tf.Tensor:
    """Returns the scales as our ops take them, where an empty vector stands for all ones."""
    return tf.zeros([0]) if scales is None else scales
