"""Gives the shards of a stack of dynamic tables their indexes, which live in cc/cpu/key_index.h."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_sparse.ops import library
from tf_sparse.tables.layout import Layout

# The columns of a key's record.
KEY, COUNT, DATE, PLACE = range(RECORD_FIELDS := 4)


class KeyRules(NamedTuple):
    """How one dynamic table admits, keeps and starts its keys."""

    capacity: int
    min_count: int
    ttl: int | None
    eviction: str
    distribution: tuple[int, float, float]  # as an Initializer in cc/cpu/initial_rows.h
    fixed_seed: int | None  # one that the user chose, which a saved one does not replace


class KeyIndex:
    """An index belongs to its shard's variable, so ops reach it through that variable's handle."""

    def __init__(
        self, variables: Mapping[int, tf.Variable], layout: Layout, rules: Sequence[KeyRules]
    ) -> None:
        self.variables, self.rules, self._layout = variables, rules, layout
        self.id_dtype = tf.int64 if len(rules) == 1 else tf.complex128
        self.has_evicted: set[int] = set()  # the tables that have said so
        parameters = [own.distribution[1:] for own in rules]
        for shard, variable in variables.items():
            fields = [
                [
                    *(run.start, len(run.rows), own.min_count, own.ttl or 0),
                    *(int(own.eviction == "lfu"), own.distribution[0]),
                ]
                for run, own in zip(layout.runs(shard), rules, strict=True)
            ]
            with tf.init_scope(), tf.device(variable.device):
                library.kernels.tf_sparse_create_index(variable.handle, fields, parameters)

    def held_rows(self, shard: int) -> tf.Tensor:
        """Returns a shard's rows that have a key, in ascending order."""
        handle, every = self.variables[shard].handle, tf.int64.max
        return tf.concat(
            [
                run.start
                + library.kernels.tf_sparse_list_keys(handle, 0, every, table, False)[:, PLACE]
                for table, run in enumerate(self._layout.runs(shard))
            ],
            0,
        )

    def attach(self, state: Mapping[int, tf.Variable], value: float) -> None:
        """From now on, a key that takes a row finds `value` in that row of the state."""
        for shard, variable in self.variables.items():
            with tf.init_scope(), tf.device(variable.device):
                library.kernels.tf_sparse_attach_state(variable.handle, state[shard].handle, value)
