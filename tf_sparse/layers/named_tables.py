"""A collection's tables, and the methods that take one's name."""

import os
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_sparse.compat.keras.models import child_layers
from tf_sparse.layers import row_files
from tf_sparse.layers import rows as rows_of
from tf_sparse.layers.base import TableLayer
from tf_sparse.layers.stacking import plan_for, stacking_for
from tf_sparse.layers.table_set import Stacking
from tf_sparse.tables import keras_store
from tf_sparse.tables.planner import Plan
from tf_sparse.tables.shard import Shard


class NamedTablesLayer(TableLayer):
    """A layer with any number of tables, each of which has a name. A subclass defines `call`."""

    @property
    def plan(self) -> Plan:
        """A `Plan` of where each table's rows go. It can be read before any memory is taken.

        Example:
            >>> from tf_sparse import DistEmbeddingCollection, Table
            >>> layer = DistEmbeddingCollection({"items": Table(100, 8, num_shards=2)})
            >>> layer.plan["items"].sharding
            'rows'
        """
        return plan_for(self._tables)

    def _stacking(self) -> Stacking:
        return stacking_for(self._tables)

    def _known(self, table: str) -> str:
        if not isinstance(table, str) or table not in self._tables.options:
            raise ValueError(
                f"Layer '{self.name}' has no table {table!r}, but only "
                f"{list(self._tables.options)}."
            )
        return table

    def optimizer_of(self, name: str) -> keras.Optimizer | None:
        """Returns the optimizer that updates a table, if the table was given one.

        It is this layer's copy of the table's `optimizer`. Tables whose optimizers are equal have
        the same copy.

        Args:
            name: The table's name.

        Returns:
            The optimizer, or None for a table that the model's optimizer trains, or that has
            `trainable=False`.

        Raises:
            ValueError: The layer has no table of this name.

        Example:
            >>> from tf_sparse import DistEmbeddingCollection, SparseAdagrad, Table
            >>> tables = {"items": Table(100, 8, optimizer=SparseAdagrad(0.5))}
            >>> optimizer = DistEmbeddingCollection(tables).optimizer_of("items")
            >>> optimizer.learning_rate = 0.25
            >>> float(optimizer.learning_rate)
            0.25
        """
        table, owners = self._known(name), self._built_tables().owners
        return next((owner.optimizer for owner in owners if table in owner.tables), None)

    def get_table(self, name: str) -> np.ndarray:
        """Returns a copy of one whole table, as `DistEmbedding.get_table` does.

        Args:
            name: The table's name.

        Raises:
            ValueError: No fixed table has this name.

        Example:
            >>> from tf_sparse import DistEmbeddingCollection, Table
            >>> layer = DistEmbeddingCollection({"items": Table(100, 8)})
            >>> layer.get_table("items").shape
            (100, 8)
        """
        return self._get_table(self._known(name))

    def set_table(self, name: str, array: ArrayLike) -> None:
        """Overwrites one whole table, as `DistEmbedding.set_table` does.

        Args:
            name: The table's name.
            array: As in `DistEmbedding.set_table`.

        Raises:
            ValueError: No fixed table has this name. That method lists the other errors.

        Example:
            >>> from tf_sparse import DistEmbeddingCollection, Table
            >>> layer = DistEmbeddingCollection({"items": Table(2, 1)})
            >>> layer.set_table("items", [[1.0], [2.0]])
        """
        self._set_table(self._known(name), array, f"Table '{name}'")

    def get_rows(self, name: str, ids: ArrayLike) -> np.ndarray:
        """Returns a copy of some rows of one table, as `DistEmbedding.get_rows` does.

        Args:
            name: The table's name.
            ids: As in `DistEmbedding.get_rows`.

        Raises:
            ValueError: No table has this name. That method lists the other errors.

        Example:
            >>> from tf_sparse import DistEmbeddingCollection, Table
            >>> layer = DistEmbeddingCollection({"items": Table(3, 1, weights=[[1], [3], [2]])})
            >>> layer.get_rows("items", [2, 0]).tolist()
            [[2.0], [1.0]]
        """
        return rows_of.get_rows(self._built_tables(), self._known(name), ids)

    def set_rows(self, name: str, ids: ArrayLike, rows: ArrayLike) -> None:
        """Overwrites some rows of one table, as `DistEmbedding.set_rows` does.

        Args:
            name: The table's name.
            ids, rows: As in `DistEmbedding.set_rows`.

        Raises:
            ValueError: No table has this name. That method lists the other errors.

        Example:
            >>> from tf_sparse import DistEmbeddingCollection, Table
            >>> layer = DistEmbeddingCollection({"items": Table(100, 2)})
            >>> layer.set_rows("items", [7], [[1.0, 2.0]])
        """
        rows_of.set_rows(self._built_tables(), self._known(name), ids, rows)

    def reset_rows(self, name: str, ids: ArrayLike) -> int:
        """Resets some rows of one table and returns how many, as `DistEmbedding.reset_rows` does.

        Args:
            name: The table's name.
            ids: As in `DistEmbedding.reset_rows`.

        Raises:
            ValueError: No table has this name. That method lists the other errors.

        Example:
            >>> from tf_sparse import DistEmbeddingCollection, Table
            >>> layer = DistEmbeddingCollection({"items": Table(100, 2)})
            >>> layer.reset_rows("items", [7, 7, 9])
            2
        """
        return rows_of.reset_rows(self._built_tables(), self._known(name), ids)

    def import_rows(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        vocabulary: Iterable[Any] | None = None,
        strings: bool | None = None,
    ) -> int:
        """Reads a file into one table, and returns how many rows it has set.

        Args:
            name: The table's name.
            path, vocabulary, strings: As in `DistEmbedding.import_rows`.

        Raises:
            ValueError: No table has this name. That method lists the other errors.

        Example:
            >>> import numpy as np, tf_sparse
            >>> layer = tf_sparse.DistEmbeddingCollection({"users": tf_sparse.Table(9, 2)})
            >>> np.savez("users.npz", ids=[7], rows=[[1, 2]])
            >>> layer.import_rows("users", "users.npz")
            1
        """
        tables, name = self._built_tables(), self._known(name)
        return row_files.import_rows(tables, name, path, vocabulary, strings)

    def export_rows(
        self, name: str, path: str | os.PathLike[str], *, strings: bool | None = None
    ) -> int:
        """Writes one table to a file, and returns how many rows it has written.

        Args:
            name: The table's name.
            path, strings: As in `DistEmbedding.export_rows`.

        Raises:
            ValueError: No table has this name. That method lists the other errors.

        Example:
            >>> import tf_sparse
            >>> layer = tf_sparse.DistEmbeddingCollection({"users": tf_sparse.Table(9, 2)})
            >>> layer.export_rows("users", "users.npy")
            9
        """
        return row_files.export_rows(self._built_tables(), self._known(name), path, strings)

    @tf.autograph.experimental.do_not_convert
    def keys(self, name: str) -> np.ndarray:
        """Returns the keys that one dynamic table holds, as `DynamicEmbedding.keys` does.

        Args:
            name: The table's name.

        Raises:
            ValueError: No dynamic table has this name.

        Example:
            >>> from tf_sparse import DistEmbeddingCollection, DynamicTable
            >>> layer = DistEmbeddingCollection({"users": DynamicTable(9, 1)})
            >>> layer.set_rows("users", [8, 4], [[1.0], [2.0]])
            >>> layer.keys("users").tolist()
            [4, 8]
        """
        return self._retrieval(self._known(name)).keys()

    @tf.autograph.experimental.do_not_convert
    def strings(self, name: str, keys: Any) -> np.ndarray:
        """Returns the strings of one table's keys, as `DynamicEmbedding.strings` does.

        Args:
            name: The table's name.
            keys: As in `DynamicEmbedding.strings`.

        Raises:
            ValueError: No table has this name. That method lists the other errors.

        Example:
            >>> from tf_sparse import DistEmbeddingCollection, DynamicTable
            >>> layer = DistEmbeddingCollection({"users": DynamicTable(9, 1, keep_strings=True)})
            >>> layer.set_rows("users", ["ada"], [[1.0]])
            >>> layer.strings("users", layer.keys("users")).tolist()
            [b'ada']
        """
        return self._retrieval(self._known(name)).strings(keys)

    @tf.autograph.experimental.do_not_convert
    def contains(self, name: str, keys: Any) -> Any:
        """Returns which ids have a row in one table, as `DistEmbedding.contains` does.

        Args:
            name: The table's name.
            keys: As in `DistEmbedding.contains`.

        Raises:
            ValueError: No table has this name. That method lists the other errors.

        Example:
            >>> from tf_sparse import DistEmbeddingCollection, Table
            >>> layer = DistEmbeddingCollection({"items": Table(100, 2)})
            >>> layer.contains("items", [99, 100]).tolist()
            [True, False]
        """
        return self._retrieval(self._known(name)).contains(keys)

    @tf.autograph.experimental.do_not_convert
    def sample(
        self, name: str, count: Any, power: float = 0.0, seed: Any = None, counts: Any = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns random ids of one table and their probabilities, as `DistEmbedding.sample` does.

        Args:
            name: The table's name.
            count, power, seed, counts: As in `DistEmbedding.sample`.

        Raises:
            ValueError: No table has this name. That method lists the other errors.

        Example:
            >>> from tf_sparse import DistEmbeddingCollection, Table
            >>> layer = DistEmbeddingCollection({"items": Table(4, 2)})
            >>> ids, probabilities = layer.sample("items", 2)
            >>> probabilities.numpy().tolist()
            [0.25, 0.25]
        """
        return self._retrieval(self._known(name)).sample(count, power, seed, counts)

    @tf.autograph.experimental.do_not_convert
    def top_k(
        self, name: str, queries: Any, k: int | tf.Tensor, exclude: Any = None, metric: str = "dot"
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the ids and scores of one table's best rows, as `DistEmbedding.top_k` does.

        Args:
            name: The table's name.
            queries, k, exclude, metric: As in `DistEmbedding.top_k`.

        Raises:
            ValueError: No table has this name. That method lists the other errors.

        Example:
            >>> from tf_sparse import DistEmbeddingCollection, Table
            >>> layer = DistEmbeddingCollection({"items": Table(3, 1, weights=[[1], [3], [2]])})
            >>> ids, scores = layer.top_k("items", [[1.0]], 2)
            >>> ids.numpy().tolist()
            [[1, 2]]
        """
        return self._retrieval(self._known(name)).top_k(queries, k, exclude, metric)

    @tf.autograph.experimental.do_not_convert
    def rank(
        self, name: str, queries: Any, labels: Any, exclude: Any = None, metric: str = "dot"
    ) -> tf.Tensor:
        """Returns each label's place among one table's rows, as `DistEmbedding.rank` does.

        Args:
            name: The table's name.
            queries, labels, exclude, metric: As in `DistEmbedding.rank`.

        Raises:
            ValueError: No table has this name. That method lists the other errors.

        Example:
            >>> from tf_sparse import DistEmbeddingCollection, Table
            >>> layer = DistEmbeddingCollection({"items": Table(3, 1, weights=[[1], [3], [2]])})
            >>> layer.rank("items", [[1.0]], labels=[0]).numpy().tolist()
            [3.0]
        """
        return self._retrieval(self._known(name)).rank(queries, labels, exclude, metric)

    def stats(self, name: str) -> dict[str, int]:
        """Returns the counts of one dynamic table's keys, as `DynamicEmbedding.stats` does.

        Args:
            name: The table's name.

        Raises:
            ValueError: No dynamic table has this name.

        Example:
            >>> from tf_sparse import DistEmbeddingCollection, DynamicTable
            >>> layer = DistEmbeddingCollection({"users": DynamicTable(9, 1)})
            >>> layer.stats("users")["held"]
            0
        """
        return rows_of.statistics(self._built_tables(), self._known(name))

    def next_period(self, name: str) -> int:
        """Ends a period and returns how many keys expired, as `DynamicEmbedding.next_period` does.

        Args:
            name: The table's name.

        Raises:
            ValueError: No table has this name. That method lists the other errors.

        Example:
            >>> from tf_sparse import DistEmbeddingCollection, DynamicTable
            >>> users = DynamicTable(9, 1, ttl=30, ttl_unit="periods")
            >>> DistEmbeddingCollection({"users": users}).next_period("users")
            0
        """
        return rows_of.next_period(self._built_tables(), self._known(name))

    def _entries(self) -> list[keras_store.Entries]:
        tables = self._built_tables()
        entries = [tables.find(name)[1].entries(_store_key(name)) for name in tables.options]
        inner = {id(weight) for layer in child_layers(self) for weight in layer.weights}
        added = [w for w in self.weights if id(w) not in inner and not isinstance(w, Shard)]
        return entries + keras_store.numbered(added)  # unknown rows, and a subclass's


def _store_key(table: str) -> str:
    """Returns a table's name in a Keras file, escaped because HDF5 takes a slash for a folder."""
    return "table " + table.replace("%", "%25").replace("/", "%2F")
