"""What the stages of a lookup hand to each other."""

from typing import NamedTuple

import tensorflow as tf

from tf_sparse.ops.checks import Check
from tf_sparse.ops.mode import Mode
from tf_sparse.tables.stack import Stack


class Bags(NamedTuple):
    """How the pooling ops sum some ids' rows. TfSparsePackBags in cc/ops/ops.cc makes these."""

    numbers: tf.Tensor  # of each id's bag
    scales: tf.Tensor | None  # each id's multiplier
    shapes: tf.Tensor
    ranks: list[int]
    weighted: bool  # whether the scales can have a gradient


class Share(NamedTuple):
    """The part of a lookup's ids that one shard holds."""

    local_ids: tf.Tensor
    positions: tf.Tensor  # among all the ids
    picks: tf.Tensor  # for each id, its row of the outputs


class Lookup(NamedTuple):
    """Some ids to read from one stack."""

    stack: Stack
    mode: Mode
    training: bool | tf.Tensor  # as `Storage.training_flag` gives it
    ids: tf.Tensor  # a vector of stack ids, valid where present if the conditions hold
    conditions: list[Check]  # which are enforced before any row is read
    present: tf.Tensor | None = None  # an absent id reads zeros and has no gradient; None: all are
    bags: Bags | None = None  # None asks for a row for each id
    queries: tf.Tensor | None = None  # one for each bag; these ask for a score for each id
    is_drawn: bool = False  # whether the ids are negatives, which do not count as having occurred
    shares: list[Share] | None = None  # for each shard, if the gradient needs them made beforehand
