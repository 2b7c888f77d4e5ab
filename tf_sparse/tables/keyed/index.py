"""Gives the shards of a stack of dynamic tables their indexes, which live in cc/cpu/key_index.h."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_sparse.compat.tf.resources import declare_read_only
from tf_sparse.ops import library
from tf_sparse.tables.initial_values import fixed_seed, key_distribution
from tf_sparse.tables.keyed import spread
from tf_sparse.tables.layout import Layout

# The columns of a key's record.
KEY, COUNT, DATE, PLACE = range(RECORD_FIELDS := 4)
# A key's count stops here. See Stamp in cc/cpu/key_set.h.
MAX_COUNT = 2**24 - 1

for _op in ("FindKeys", "KeyOwners", "ReadKeys", "UniqueKeys"):
    tf.no_gradient(f"TfSparse{_op}")
for _op in ("ExcessKeys", "FindKeys", "KeyLedger", "ListKeys", "ReadKeys"):
    declare_read_only(f"TfSparse{_op}")


class KeyRules(NamedTuple):
    """How one dynamic table admits, keeps and starts its keys."""

    capacity: int
    min_count: int
    ttl: int | None
    eviction: str
    distribution: tuple[int, float, float]  # as an Initializer in cc/cpu/initial_rows.h
    fixed_seed: int | None  # one that the user chose, which a saved one does not replace


def rules_of(table: Any) -> KeyRules:
    initializer = table.embeddings_initializer
    distribution = key_distribution(initializer, table.capacity, table.output_dim)
    limits = table.capacity, table.min_count, table.ttl, table.eviction
    return KeyRules(*limits, distribution, fixed_seed(initializer))


class KeyIndex:
    """The indexes of a stack's local shards, which the stack and its optimizer state share.

    Each belongs to its shard's variable, so ops reach it through that variable's handle.
    """

    def __init__(
        self, variables: Mapping[int, tf.Variable], layout: Layout, tables: Sequence[Any]
    ) -> None:
        self.variables, self._layout = variables, layout
        self.rules = rules = list(map(rules_of, tables))
        self.owners = [spread.owners(section.partition) for section in layout.sections]
        self._have_evicted: set[int] = set()
        settings = [
            [table.min_count, table.ttl or 0, int(table.eviction == "lfu"), table.distribution[0]]
            for table in rules
        ]
        parameters = [table.distribution[1:] for table in rules]
        for shard, variable in variables.items():
            fields = [[r.start, len(r.rows), *settings[r.section]] for r in layout.runs(shard)]
            with tf.init_scope(), tf.device(variable.device):
                library.kernels.tf_sparse_create_index(variable.handle, fields, parameters)

    def held_rows(self, shard: int) -> tf.Tensor:
        """Returns a shard's rows that have a key, in ascending order."""
        handle, rows = self.variables[shard].handle, []
        for table, run in enumerate(self._layout.runs(shard)):
            records = library.kernels.tf_sparse_list_keys(handle, 0, tf.int64.max, table, False)
            rows.append(run.start + records[:, PLACE])
        return tf.concat(rows, 0)

    def attach(self, state: Mapping[int, tf.Variable], value: float) -> None:
        """Makes each key that takes a row from now on find `value` in that row of the state."""
        for shard, variable in self.variables.items():
            with tf.init_scope(), tf.device(variable.device):
                library.kernels.tf_sparse_attach_state(variable.handle, state[shard].handle, value)

    def is_first_eviction(self, table_index: int) -> bool:
        """Notes that one of a table's shards has evicted a key, and says if none had before."""
        is_first = table_index not in self._have_evicted
        self._have_evicted.add(table_index)
        return is_first
