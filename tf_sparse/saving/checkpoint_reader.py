"""Reads a checkpoint without its model.

It takes no lock, because a reader that was left open would then stop a training job's saves. A save
writes a new data folder, so a reader never mixes two checkpoints: it finds its files gone.
"""

import collections
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse.saving import files, folder, foreign, shipments, slots, table_names
from tf_sparse.saving.manifest import Array, Manifest
from tf_sparse.saving.reader import check_files, read_part, read_piece
from tf_sparse.tables.row_files.base import IdsAndRows
from tf_sparse.tables.saved import COMMON_BUNDLE, unknown_row_name
from tf_sparse.tables.saved_rows import SavedRows

# One thread checks about 1 GB a second, which is less than a good disk delivers.
_CHECKING_THREADS = 4


def read_checkpoint(directory: str | os.PathLike[str]) -> "CheckpointReader":
    """Opens what `save_checkpoint` or a callback wrote, with no model and no cluster.

    It reads only the manifest now, and each piece of a table when that is asked for.
    :doc:`/docs/reading-checkpoints` also has the commands that do the same.

    Args:
        directory: The checkpoint's folder; any path that `tf.io.gfile` takes.

    Returns:
        A `CheckpointReader`, whose `tables` describes each table and whose `rows` reads them.

    Raises:
        FileNotFoundError: The path holds no checkpoint. The message says what it does hold.
        ValueError: The manifest is damaged, or is of a later format version.
        OSError: The storage failed.

    Example:
        >>> import keras, tf_sparse
        >>> items = tf_sparse.DistEmbedding(100, 2, "ones", name="items")
        >>> model = keras.Sequential([keras.Input((), dtype="int64"), items])
        >>> tf_sparse.save_checkpoint(model, "checkpoint")
        >>> tf_sparse.read_checkpoint("checkpoint").row("items", 7).tolist()
        [1.0, 1.0]
    """
    directory = files.checked_path(directory)
    with files.naming_io_errors(directory):
        if folder.is_unfinished(directory) and (found := foreign.what_is(directory)):
            raise FileNotFoundError(f"There is no checkpoint to read: {found}")
        return CheckpointReader(directory, Manifest.read(directory))


class CheckpointReader:
    """What `read_checkpoint` returns: one checkpoint, of any sharding and any format version.

    All that it reads is checked. In every method, a missing file raises FileNotFoundError and a
    damaged or foreign one ValueError, with the file's name. If a save has replaced the checkpoint,
    it raises OSError.

    Attributes:
        tables: A `TableDescription` for each table's name. That is its layer's name, and in a
            collection "layer/table". Tables that would share a name have the names of the models
            around them in front, or else "#1", "#2" and so on at the end, in the model's order.

    Example:
        >>> import keras, tf_sparse
        >>> words = tf_sparse.DynamicTable(100, 2, "ones", unknown="learned", keep_strings=True)
        >>> tables = tf_sparse.DistEmbeddingCollection({"words": words}, name="tables")
        >>> tables.set_rows("words", ["cat"], [[3.0, 4.0]])
        >>> inputs = {"words": keras.Input((), dtype="string", name="words")}
        >>> tf_sparse.save_checkpoint(keras.Model(inputs, tables(inputs)), "checkpoint")
        >>> reader = tf_sparse.read_checkpoint("checkpoint")
        >>> list(reader.tables)
        ['tables/words']
    """

    def __init__(self, directory: str, manifest: Manifest) -> None:
        self.directory, self.manifest = directory, manifest
        self._data = tf.io.gfile.join(directory, manifest.generation)
        self._arrays = table_names.by_name(manifest.model)
        self.tables = {
            name: self._rows_of(name).describe(self._unknown_row_of(array) is not None)
            for name, array in self._arrays.items()
        }

    def __repr__(self) -> str:
        return f"<the checkpoint in {self.directory}, with the tables {list(self.tables)}>"

    def rows(self, name: str, ids: Any = None, *, strings: bool = False) -> Iterator[IdsAndRows]:
        """Yields `(ids, rows)` of a table in pieces, as NumPy arrays. bfloat16 becomes float32.

        Args:
            name: The table's name. That of a collection may be left out, unless two would fit.
            ids: Some ids, keys or strings. Only those among them that have a row are yielded, each
                once and in any order. By default all are, and ids that run from 0 in order.
            strings: Whether to yield the keys' strings, as bytes, in place of the keys.

        Raises:
            TypeError: The ids have a type that the table does not take.
            ValueError: The name fits no table or several, an id is out of range, or `strings` is
                asked of keys that have none.

        Example:
            This goes on from the class's example.

            >>> for ids, rows in reader.rows("words", strings=True):
            ...     print(ids.tolist(), rows.tolist())
            [b'cat'] [[3.0, 4.0]]
        """
        name = self.full_name(name)
        with self._noticing_saves():
            check_files(self.manifest, self._data, [self._arrays[name]])
        return self._watched(self._rows_of(name).read(ids, strings))

    def row(self, name: str, id: int | str | bytes) -> np.ndarray | None:
        """Returns the row of one id, key or string, or None if the table does not hold that key.

        Args:
            name: As in `CheckpointReader.rows`.
            id: An integer, or a string if the table takes those.

        Raises:
            TypeError: `id` is not one id of a type that the table takes.
            ValueError: The name fits no table or several, or the id is out of range.

        Example:
            This goes on from the class's example.

            >>> reader.row("words", "cat").tolist(), reader.row("words", "dog")
            ([3.0, 4.0], None)
        """
        if np.ndim(id):
            raise TypeError(f"`row` takes one id. For several, use `rows`. Received: {id!r}")
        return next((rows[0] for _, rows in self.rows(name, [id])), None)

    def unknown_row(self, name: str) -> np.ndarray | None:
        """Returns the row that a table with `unknown="learned"` has for other keys, or None.

        Args:
            name: As in `CheckpointReader.rows`.

        Raises:
            ValueError: The name fits no table or several.

        Example:
            This goes on from the class's example.

            >>> reader.unknown_row("words").tolist()
            [1.0, 1.0]
        """
        array = self._unknown_row_of(self._arrays[self.full_name(name)])
        return self._common([array])[0][0] if array else None

    @cached_property
    def step(self) -> int | None:
        """How often the optimizer had been applied, or None without one. Of several, the most.

        Example:
            This goes on from the class's example, whose model has no optimizer.

            >>> print(reader.step)
            None
        """
        counters = list(filter(slots.is_step_counter, self.manifest.optimizer))
        return max(map(int, self._common(counters)), default=None)

    def full_name(self, name: str) -> str:
        """Returns the name under which `tables` has a table.

        Args:
            name: The table's name, with or without those of its collection and models in front.

        Raises:
            ValueError: The name fits no table or several.

        Example:
            This goes on from the class's example.

            >>> reader.full_name("words")
            'tables/words'
        """
        fitting = table_names.meant_by(name, self._arrays)
        if len(fitting) == 1:
            return fitting[0]
        cause = "several tables that are" if fitting else "no table that is"
        raise ValueError(
            f"The checkpoint in {self.directory} has {cause} called {name!r}. Choose from "
            f"{fitting or list(self._arrays)}."
        )

    def check(self, on_progress: Callable[[int, int], object] = lambda *_: None) -> None:
        """Reads every file, a few pieces at a time, and raises unless the checkpoint is whole.

        Args:
            on_progress: Is called with the number of pieces that are done, and that of all.

        Raises:
            FileNotFoundError: A file is missing.
            ValueError: A file is damaged, or is another checkpoint's.

        Example:
            This goes on from the class's example.

            >>> reader.check(lambda done, total: print(done, "of", total))
            1 of 2
            2 of 2
        """
        self.check_listing()
        reads = list(self._reads())
        with self._noticing_saves(), ThreadPoolExecutor(_CHECKING_THREADS) as pool:
            # Closing cancels the reads that have not begun. Their results are dropped at once.
            results: Any = pool.map(lambda read: read() is None, reads)
            with contextlib.closing(results):
                for done, _ in enumerate(results, 1):
                    on_progress(done, len(reads))

    def check_listing(self) -> None:
        """Raises unless the files are those that the manifest lists. It reads none of a table.

        Raises:
            FileNotFoundError: A file is missing.
            ValueError: A file does not fit the manifest.

        Example:
            This goes on from the class's example.

            >>> reader.check_listing()
        """
        with self._noticing_saves():
            check_files(self.manifest, self._data, self.manifest.arrays)

    def _reads(self) -> Iterator[Callable[[], object]]:
        """Yields functions that together read all that the manifest describes."""
        manifest, data = self.manifest, self._data
        yield partial(self._common, [array for array in manifest.arrays if not array.piece_rows])
        for array in manifest.arrays:
            for piece in array.pieces() if array.piece_rows else []:
                yield partial(read_piece, manifest, data, piece, array.specs(piece))
            for number in range(array.parts) if array.parts and array.parts > 1 else []:
                yield partial(read_part, data, array, number)
        for number, shipment in enumerate(manifest.shipments):
            hashes = shipments.saved_fingerprints(data, number, shipment)
            yield partial(collections.deque, hashes, 0)

    def _rows_of(self, name: str) -> SavedRows:
        return SavedRows(name, self._arrays[name], partial(read_piece, self.manifest, self._data))

    def _common(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        with self._noticing_saves(), files.opened(self._data, COMMON_BUNDLE) as bundle:
            return [bundle.read(a.key, tf.TensorSpec(a.shape, a.dtype)).numpy() for a in arrays]

    def _unknown_row_of(self, table: Array) -> Array | None:
        """Returns the table's learned row, which is a later weight of the same layer."""
        layer, _, variable = table.path.rpartition("/")
        name = f"{layer}/{unknown_row_name(table.table or variable)}".removeprefix("/")
        later = self.manifest.model[int(table.key.removeprefix("model")) + 1 :]
        of_this_layer = itertools.takewhile(lambda array: array.name != table.name, later)
        return next((array for array in of_this_layer if array.name == name), None)

    def _watched(self, pieces: Iterator[IdsAndRows]) -> Iterator[IdsAndRows]:
        with self._noticing_saves():
            yield from pieces

    @contextlib.contextmanager
    def _noticing_saves(self) -> Iterator[None]:
        """Keeps the files that a later save has deleted from being reported as damage."""
        try:
            yield
        except (OSError, ValueError):
            if folder.generation_in(self.directory) == self.manifest.generation:
                raise
            raise OSError(
                f"The checkpoint in {self.directory} was replaced or deleted while it was being "
                "read, which is what a running job's next save does. Try again, or read a "
                "checkpoint that is kept for longer."
            ) from None
