"""What the layers with one table and one input share."""

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_sparse.arguments import DTypeLike
from tf_sparse.layers import masks, row_files
from tf_sparse.layers import rows as rows_of
from tf_sparse.layers.base import TableLayer
from tf_sparse.layers.table_set import Stacking
from tf_sparse.step.inputs import features as forms
from tf_sparse.step.inputs.features import AnyTensor
from tf_sparse.step.inputs.queries import output_spec
from tf_sparse.tables import keras_store
from tf_sparse.tables.layout import Section
from tf_sparse.tables.table import TableOptions

# The name of the one table, and of its variables.
TABLE = "embeddings"


class SingleTableLayer(TableLayer):
    """A layer with one table, whose options are also the layer's attributes."""

    def __init__(self, table: TableOptions, wire_dtype: DTypeLike, **kwargs: Any) -> None:
        super().__init__({TABLE: table}, wire_dtype, **kwargs)
        for option in self._table_config():
            setattr(self, option, getattr(table, option))

    @property
    def _table(self) -> TableOptions:
        return self._tables.options[TABLE]

    def _table_config(self) -> dict[str, Any]:
        """Returns the table's options, less those that a single layer does not offer."""
        config = self._table.get_config()
        return {name: config[name] for name in config if name not in ("sharding", "trainable")}

    def _stacking(self) -> Stacking:
        holders = self._tables.holder_count(self._tables.placement_of(self._table))
        return {TABLE: {TABLE: Section(self._table.partition_over(holders))}}

    def get_rows(self, ids: ArrayLike) -> np.ndarray:
        """Reads some rows outside a step. Every worker must call this, with any ids.

        A key that a dynamic table does not hold reads zeros, or its learned `unknown` row.

        Args:
            ids: Ids of any shape. A dynamic table takes strings too.

        Returns:
            A NumPy array with a copy of each id's row. A bfloat16 table gives float32.

        Raises:
            TypeError: The ids have a type that the table does not take.
            ValueError: An id is outside a fixed table.

        Example:
            >>> import tf_sparse
            >>> tf_sparse.DistEmbedding(10, 2, "ones").get_rows([7, 3]).tolist()
            [[1.0, 1.0], [1.0, 1.0]]
        """
        return rows_of.get_rows(self._built_tables(), TABLE, ids)

    def set_rows(self, ids: ArrayLike, rows: ArrayLike) -> None:
        """Overwrites the row of each id, and leaves the optimizer's state as it is.

        FTRL starts from the weights that change. A dynamic table admits the keys that it does not
        hold, and evicts others if it must. Every worker must call this, with the same arguments.

        Args:
            ids: As in `get_rows`. A repeated id gets its last row.
            rows: Real numbers in the shape of the ids, with one more axis of `output_dim`.

        Raises:
            TypeError: The ids have a type that the table does not take.
            ValueError: An id is outside a fixed table, a dynamic table is given its padding or more
                keys than it can hold, the rows do not fit, or the workers' arguments differ.

        Example:
            >>> import tf_sparse
            >>> layer = tf_sparse.DynamicEmbedding(100, 2)
            >>> layer.set_rows(["cat"], [[1.0, 2.0]])
            >>> layer.get_rows(["cat", "dog"]).tolist()
            [[1.0, 2.0], [0.0, 0.0]]
        """
        rows_of.set_rows(self._built_tables(), TABLE, ids, rows)

    def reset_rows(self, ids: ArrayLike) -> int:
        """Gives the ids their rows from the initializer again, and fresh optimizer state.

        A dynamic table forgets the keys. Every worker must call this, with the same ids.

        Args:
            ids: As in `get_rows`, or a set.

        Returns:
            How many distinct ids had a row or were waiting for one.

        Raises:
            TypeError: The ids have a type that the table does not take.
            ValueError: An id is outside a fixed table, or the workers' ids differ.

        Example:
            >>> import tf_sparse
            >>> layer = tf_sparse.DistEmbedding(10, 1, "ones")
            >>> layer.set_rows([7], [[5.0]])
            >>> layer.reset_rows([7, 7]), layer.get_rows([7]).tolist()
            (1, [[1.0]])
        """
        return rows_of.reset_rows(self._built_tables(), TABLE, ids)

    def import_rows(
        self,
        path: str | os.PathLike[str],
        *,
        vocabulary: Iterable[Any] | None = None,
        strings: bool | None = None,
    ) -> int:
        """Gives each id in a file its row, as `set_rows` does, and leaves the other rows alone.

        The whole file is checked before the first row is written, and memory does not grow with
        its size. A dynamic table admits the keys at once, and evicts none. Every worker must call
        this, with the same file.

        Args:
            path: The file, whose suffix names the format: `.parquet` (columns `id` and `vector`;
                it may be a folder of parts), `.npz` (`ids` and `rows`), `.npy` (a whole fixed
                table), or `.vec` or `.txt` (the text of word2vec, fastText and GloVe).
            vocabulary: For a fixed table, the word or raw id that each id stands for, as
                `get_vocabulary()` lists them. The file's other words are left out.
            strings: Whether the ids in a text file are strings, even if they look like integers.
                By default they are if the table keeps strings, or if most are not integers.

        Returns:
            How many rows were written.

        Raises:
            ValueError: The file is malformed, has NaN or inf, or does not fit the table. The
                message names the line, row or column, and the table is as it was.
            OSError: The file cannot be read.
            ImportError: The file is Parquet, and pyarrow is not installed.

        Example:
            >>> import pathlib, tf_sparse
            >>> path = pathlib.Path("words.txt")
            >>> _ = path.write_text("cat 1 2\\ndog 3 4\\n")
            >>> layer = tf_sparse.DistEmbedding(2, 2, "zeros")
            >>> layer.import_rows(path, vocabulary=["[UNK]", "dog"])
            1
            >>> layer.get_table().tolist()
            [[0.0, 0.0], [3.0, 4.0]]
        """
        return row_files.import_rows(self._built_tables(), TABLE, path, vocabulary, strings)

    def export_rows(self, path: str | os.PathLike[str], *, strings: bool | None = None) -> int:
        """Writes the ids that have a row, and those rows as float32, to a file.

        The file appears, or replaces an earlier one, only once it is complete. Memory does not
        grow with the table. Every worker must call this, and the chief writes.

        Args:
            path: The file, whose suffix names one of the formats of `import_rows`.
            strings: Whether to write the kept strings in place of the keys. By default a table
                with `keep_strings` does.

        Returns:
            How many rows were written.

        Raises:
            ValueError: A row has NaN or inf, or the format cannot hold the ids.
            OSError: The file cannot be written.
            ImportError: The file is Parquet, and pyarrow is not installed.

        Example:
            >>> import pathlib, tf_sparse
            >>> path = pathlib.Path("words.txt")
            >>> layer = tf_sparse.DynamicEmbedding(10, 2, keep_strings=True)
            >>> layer.set_rows(["cat"], [[0.5, 2]])
            >>> layer.export_rows(path), path.read_text()
            (1, 'cat 0.5 2\\n')
        """
        return row_files.export_rows(self._built_tables(), TABLE, path, strings)

    @tf.autograph.experimental.do_not_convert
    def sample(
        self, count: Any, power: float = 0.0, seed: Any = None, counts: Any = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Draws ids with replacement, for example as negatives. See :doc:`/docs/retrieval`.

        It never draws padding, and changes nothing. A lookup of the returned tensor itself trains
        the rows, but does not admit, count or refresh their keys. Every worker must call this, and
        each replica gets draws of its own.

        Args:
            count: How many ids to draw, or the shape to draw them in.
            power: An id is drawn in proportion to its count to this power, so uniformly by default.
                It may be from 0 to 16.
            seed: An integer gives the same draws at every call, and a `keras.random.SeedGenerator`
                new ones. By default they follow TensorFlow's global seed.
            counts: For a `power` on a fixed table, a number for each id, in the order of the ids.
                Without them its draws are uniform. A dynamic table draws among its held keys, by
                the counts that it keeps.

        Returns:
            The ids, and the probability of each in one draw, which is 0 if there was none to draw.

        Raises:
            ValueError: An argument is not valid, a dynamic table is given `counts`, or the call is
                part of an export.

        Example:
            >>> import tf_sparse
            >>> layer = tf_sparse.DistEmbedding(4, 2)
            >>> ids, probabilities = layer.sample(2, power=1, counts=[0, 0, 0, 5])
            >>> ids.numpy().tolist(), probabilities.numpy().tolist()
            ([3, 3], [1.0, 1.0])
        """
        return self._retrieval(TABLE).sample(count, power, seed, counts)

    @tf.autograph.experimental.do_not_convert
    def top_k(
        self, queries: Any, k: int | tf.Tensor, exclude: Any = None, metric: str = "dot"
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Finds each query's best `k` rows by an exact search. Every worker must call this.

        Padding is never returned, and the scores have no gradient. In an export's endpoint this
        searches the served table.

        Args:
            queries: Floats of shape [..., output_dim].
            k: How many to return for each.
            exclude: For each query the ids not to return, as lists, a ragged tensor, or an array
                that is padded with any id that has no row, such as -1 or "".
            metric: `"dot"`, `"cosine"`, or `"l2"` for the negated Euclidean distance.

        Returns:
            The ids and their scores, each of shape [..., k], best first. Of equal scores, the lower
            id comes first. If fewer than `k` rows remain, the rest score -inf and have the id -1.
            With `keep_strings` the ids are strings, and those of the rest are empty.

        Raises:
            TypeError: The queries are ragged, sparse, or a symbolic Keras tensor.
            ValueError: A shape, `k` or `metric` is not valid, or the call is compiled by XLA.

        Example:
            >>> import tf_sparse
            >>> layer = tf_sparse.DistEmbedding(4, 1, weights=[[1.0], [4.0], [2.0], [3.0]])
            >>> ids, scores = layer.top_k([[10.0]], 2, exclude=[[1]])
            >>> ids.numpy().tolist(), scores.numpy().tolist()
            ([[3, 2]], [[30.0, 20.0]])
        """
        return self._retrieval(TABLE).top_k(queries, k, exclude, metric)

    @tf.autograph.experimental.do_not_convert
    def rank(
        self, queries: Any, labels: Any, exclude: Any = None, metric: str = "dot"
    ) -> tf.Tensor:
        """Finds each label's place among all the rows for its query. Every worker must call this.

        Each tie counts half a place. Excluded ids do not count, though a label always does. One
        that is not held, is padding or scores NaN comes after all the others.

        Args:
            queries: Floats of shape [..., output_dim].
            labels: One id for each query.
            exclude, metric: As in `top_k`.

        Returns:
            A float32 tensor in the shape of the labels, in which the best place is 1.

        Raises:
            TypeError: The queries or the labels are ragged, sparse, or symbolic Keras tensors.
            ValueError: A shape or `metric` is not valid, or the call is under XLA or in an export.
            tf.errors.InvalidArgumentError: A label is outside a fixed table that refuses such ids.

        Example:
            >>> import tf_sparse
            >>> layer = tf_sparse.DistEmbedding(4, 1, weights=[[1.0], [4.0], [2.0], [2.0]])
            >>> layer.rank([[1.0], [1.0]], labels=[1, 2]).numpy().tolist()
            [1.0, 2.5]
        """
        return self._retrieval(TABLE).rank(queries, labels, exclude, metric)

    @tf.autograph.experimental.do_not_convert
    def contains(self, keys: Any) -> Any:
        """Tells which ids have a row and are not padding. Every worker must call this.

        It works in an export's endpoint too.

        Args:
            keys: Ids of any shape. They may be out of range.

        Returns:
            A boolean for each id: in a tensor if the ids are one or if the call is in a
            `tf.function`, and otherwise in a NumPy array.

        Raises:
            TypeError: The ids have a type that the table does not take.

        Example:
            >>> import tf_sparse
            >>> tf_sparse.DistEmbedding(10, 2, mask_zero=True).contains([0, 9, 10]).tolist()
            [False, True, False]
        """
        return self._retrieval(TABLE).contains(keys)

    def _converting(
        self, weights: Any, kwargs: dict[str, Any], hidden: Any = None
    ) -> AbstractContextManager[None]:
        """Puts a call's weights and queries into `kwargs` as tensors. Make the call in the block.

        Scores keep the mask of the queries there, and logits that of `hidden`.
        """
        kept = {}
        if weights is not None:
            kwargs["weights"] = forms.as_floats(weights, self.name, "weights")
        if kwargs.get("queries") is not None and masks.may_score(self):
            queries = kwargs["queries"] = forms.as_floats(kwargs["queries"], self.name, "queries")
            kept[TABLE] = masks.of_queries(queries, kwargs)
        if hidden is not None:
            kept[TABLE] = masks.of_vectors(hidden, "mask", kwargs)
        return masks.keeping(kept)

    def compute_mask(self, inputs: AnyTensor, previous_mask: object = None) -> AnyTensor | None:
        return masks.kept()[TABLE] if masks.kept() else self._table.mask_of(inputs)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return forms.output_shape(self._table, self._shape_if_known(input_shape))

    def compute_output_spec(
        self,
        inputs: AnyTensor,
        weights: AnyTensor | None = None,
        training: bool | None = None,
        queries: AnyTensor | None = None,
        queries_mask: AnyTensor | None = None,
    ) -> keras.KerasTensor:
        return output_spec(self.name, self._table, inputs, weights, queries, self.compute_dtype)

    def _entries(self) -> list[keras_store.Entries]:
        self._built_tables()
        return keras_store.numbered(self.weights)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._table_config()}
