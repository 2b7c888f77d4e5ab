"""A softmax over a whole table, estimated from a few of its rows."""

from typing import Any

import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.compat.tf.graphs import compiling_with_xla
from tf_sparse.layers.base import Given, TableLayer, tables_of
from tf_sparse.layers.collection import DistEmbeddingCollection
from tf_sparse.ops import checks, dense_xla
from tf_sparse.ops.host import on_host

_MASKED = -1e30


@tf.autograph.experimental.do_not_convert
def sampled_softmax_loss(
    layer: TableLayer,
    queries: Any,
    labels: Any,
    negatives: int = 256,
    *,
    power: float = 0.0,
    counts: Any = None,
    seed: Any = None,
    table: str | None = None,
) -> tf.Tensor:
    """Returns each label's cross-entropy among its own row and some rows that are drawn at random.

    A logit is a query's dot product with a row. All the queries share the negatives. Each
    negative's logit is less the log of its expected count, and is left out where it is the label.
    So with many negatives this approaches the softmax over the whole table. Unlike
    `tf.nn.sampled_softmax_loss`, it leaves the label's logit as it is. A learned row for unknown
    ids is one more class, which is the answer for each label that has no row.

    Only the labels' and the negatives' rows are read and trained. A negative is never admitted,
    counted or refreshed. Every worker must call this.

    Args:
        layer: One of our layers.
        queries: Floats of shape [..., width].
        labels: Ids of shape [...]. Padding gives a loss of 0.
        negatives: How many rows to draw, with replacement.
        power, counts, seed: As in `DistEmbedding.sample`.
        table: For a collection of several tables, the name of one.

    Returns:
        A loss for each label, in float32 under any mixed precision.

    Raises:
        TypeError: `layer` is not one of ours, or the queries or the labels are ragged, sparse, or
            symbolic Keras tensors.
        ValueError: A shape or another argument is not valid, or the call is part of an export.
        tf.errors.InvalidArgumentError: A label is out of range for a table that refuses such ids.

    Example:
        >>> import tensorflow as tf, tf_sparse
        >>> items = tf_sparse.DistEmbedding(10_000, 8)
        >>> tf_sparse.sampled_softmax_loss(items, tf.ones([2, 8]), labels=[7, 9_999]).shape
        TensorShape([2])
    """
    negatives, table = arguments.positive_integer("negatives", negatives), _chosen(layer, table)
    retrieval = layer._retrieval(table)
    inputs, name = retrieval.inputs("sampled_softmax_loss"), retrieval.name
    varies, queries = hasattr(queries, dense_xla.VARIES), inputs.queries(queries)
    labels = inputs.labels(labels, queries)
    label_ids, present, *_ = inputs.flat(labels)
    with on_host():  # a batch without a label must not bring momentum to any row
        count = (
            negatives if compiling_with_xla() else tf.where(tf.reduce_any(present), negatives, 0)
        )
    drawn, probabilities = retrieval.sample(count, power, seed, counts)
    # The lookup checks the labels and their queries, on all workers together.
    unpooled = retrieval.options.with_combiner(None)
    of_labels = Given(name, table, unpooled, labels[..., None], queries=queries)
    of_negatives = Given(f"{name} (negatives)", table, unpooled, drawn)
    layer._join_forward_pass()
    found = layer._look_up([of_labels, of_negatives], dtype=queries.dtype.name)
    label_logits, rows = found.values()

    width = retrieval.options.output_dim
    matrix = tf.reshape(queries, [-1, width])
    logits = tf.matmul(matrix, rows, transpose_b=True)
    expected = tf.cast(probabilities, logits.dtype) * negatives
    logits += tf.where(expected > 0, -tf.math.log(expected), _MASKED)
    logits = tf.where(
        tf.equal(label_ids[:, None], drawn), tf.constant(_MASKED, logits.dtype), logits
    )
    columns = [tf.reshape(label_logits, [-1, 1]), logits]
    if (unknown := tables_of(layer).unknown_rows.get(table)) is not None:
        # It is never drawn. As only ever a right answer, it would grow without bound.
        shared = tf.gather(unknown.value, tf.zeros([tf.minimum(count, 1)], tf.int64))
        of_shared = tf.matmul(matrix, tf.cast(shared, matrix.dtype), transpose_b=True)
        is_held = tf.reshape(retrieval.contains(labels), [-1, 1])
        columns.append(tf.where(is_held, of_shared, _MASKED))
    logits = tf.concat(columns, 1)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.zeros_like(label_ids), logits)
    losses = tf.where(present, losses, tf.zeros([], losses.dtype))
    losses = tf.ensure_shape(tf.reshape(losses, tf.shape(labels)), labels.shape)
    if varies:
        dense_xla.note_varying(losses)
    return losses


def _chosen(layer: object, table: object) -> str:
    """Returns the name of the table that the arguments mean."""
    if not isinstance(layer, TableLayer):
        raise TypeError(f"`layer` must be one of tf_sparse's layers. Received: layer={layer!r}")
    names = list(tables_of(layer).options)
    if table is None and len(names) == 1:
        return names[0]
    if not isinstance(layer, DistEmbeddingCollection):
        raise ValueError(f"{checks.prefix(layer.name)}`table` is only for a collection.")
    return arguments.one_of("table", table, names)
