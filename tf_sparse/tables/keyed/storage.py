"""The storage of dynamic tables. A row may change hands at any update, so ids stay keys.

Only an op that holds a shard's lock turns them into rows: `read` for a lookup, and `resolve` for an
update, which also counts, admits and evicts.

In a stack of one table, a stack id is the int64 key. In a stack of several, it is a key and then
its table's number. TensorFlow has no integer that wide, and `tf.IndexedSlices` needs a vector, so
the 16 bytes travel as one complex128. They are only ever copied, never computed with.
"""

import math
import warnings
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.wire import from_words
from tf_sparse.compat.tf import graphs
from tf_sparse.ops import checks, library
from tf_sparse.ops.autodiff import handle_for_reading
from tf_sparse.ops.host import on_host, placed
from tf_sparse.ops.merge import Merged, merge
from tf_sparse.ops.mode import Mode
from tf_sparse.ops.picked import Picked
from tf_sparse.ops.rows import Candidates, Gradient
from tf_sparse.tables.keyed.index import KeyIndex
from tf_sparse.tables.keyed.refusals import REFUSALS
from tf_sparse.tables.keyed.span import KeyedSpan
from tf_sparse.tables.keyed.strings import keys_of
from tf_sparse.tables.shard import Shard
from tf_sparse.tables.storage import Counted, FlatIds, Storage
from tf_sparse.tables.table import TableOptions


class KeyedStorage(Storage):
    """Variables with an index of keys. Optimizer state shares its table's `index`.

    The variables are reserved address space on the host, or are allocated whole on a GPU. The index
    is on the host either way, and so is all work on keys. See cc/kernels/shard_rows.h.
    """

    counts_occurrences = True
    refusals = REFUSALS
    size_remedy = "Or lower the `capacity`."
    shard_class = Shard

    def __init__(self, *args: Any, index: KeyIndex | None = None) -> None:
        self.is_state = index is not None
        super().__init__(*args)
        self._trains_negatives = False  # until some gradient has been for drawn keys
        self._was_read_in: weakref.WeakSet[tf.Graph] = weakref.WeakSet()
        self.index = index or KeyIndex(self.variables, self.layout, self.tables)
        self.id_dtype = tf.int64 if len(self.tables) == 1 else tf.complex128

    def _allocate(self, shape: tuple[int, ...], trainable: bool) -> tf.Variable:
        if self.dtype == tf.float64:
            raise ValueError('A dynamic table cannot be float64. Pass table_dtype="float32".')
        allocate = (
            self._zeros_on_gpu if library.runs_on_gpu() else library.kernels.tf_sparse_reserve
        )
        return tf.Variable(allocate(shape, self.dtype), trainable=trainable, name=self.name)

    def _zeros_on_gpu(self, shape: tuple[int, ...], dtype: tf.DType) -> tf.Tensor:
        """Takes all the memory now. To grow later, some step would have to copy the table."""
        try:
            return tf.zeros(shape, dtype)
        except tf.errors.ResourceExhaustedError:
            mib, tables = math.prod(shape) * dtype.size / 2**20, []
            for section, table in zip(self.layout.sections, self.tables, strict=True):
                name = f"'{section.name}'" if section.name else "a dynamic table"
                tables.append(f"{name} with capacity={table.size:,}")
            message = (
                f"The GPU has no room for the {'optimizer state' if self.is_state else 'rows'} of "
                f"{' and '.join(tables)}, which would take {mib:,.0f} MiB there at once. Lower the "
                '`capacity`, or pass placement="host".'
            )
            raise tf.errors.ResourceExhaustedError(None, None, message) from None

    def new_state(
        self, name: str, row_shape: Sequence[int], dtype: tf.DType, value: float
    ) -> Storage:
        state = KeyedStorage(
            name, self.tables, self.layout, row_shape, dtype, self.devices, index=self.index
        )
        self.index.attach(state.variables, value)
        return state

    def span(self, table_index: int) -> KeyedSpan:
        return KeyedSpan(self, table_index)

    # A lookup.

    def flatten(
        self, ids: tf.Tensor, size: int | tf.Tensor, options: TableOptions, name: str, mode: Mode
    ) -> FlatIds:
        """Returns ids as a vector of int64 keys. Every value is a key, except padding.

        TfSparsePackBags hashes strings alike. Stored keys rest on the hash, so it never changes.
        """
        conditions, ids = checks.check_exact(ids, name)[1], tf.reshape(ids, [-1])
        present = tf.not_equal(ids, tf.zeros([], ids.dtype)) if options.drops_zero else None
        if ids.dtype == tf.string:
            ids = keys_of(ids)
        return FlatIds(tf.cast(ids, tf.int64), present, None, conditions)

    def stack_ids(self, keys: tf.Tensor, table_index: int) -> tf.Tensor:
        if self.id_dtype == tf.int64:
            return keys
        numbers = tf.fill(tf.shape(keys), tf.constant(table_index, tf.int64))
        return from_words(tf.stack([keys, numbers], 1))

    def packing(self, table_indices: Sequence[int]) -> dict[str, Any]:
        return {"first_rows": table_indices, "key_words": self.id_dtype.size // tf.int64.size}

    def unique(self, ids: tf.Tensor, mode: Mode) -> tuple[tf.Tensor, tf.Tensor]:
        return _unique(ids)

    def shard_of(self, ids: tf.Tensor, reader: int) -> tf.Tensor:
        owners = self.index.owners
        firsts, counts = [shards.start for shards in owners], list(map(len, owners))
        with on_host():
            return library.kernels.tf_sparse_key_owners(ids, firsts, counts)

    def local_ids(self, ids: tf.Tensor, shard: int) -> tf.Tensor:
        return ids

    def read(
        self, shard: Shard, ids: tf.Tensor, training: bool | tf.Tensor, marks: bool, mode: Mode
    ) -> tf.Tensor:
        self._was_read_in.update(graphs.enclosing_graphs())
        handle = handle_for_reading(shard.variable, mode)
        with on_host():
            flag = tf.convert_to_tensor(training)
        with placed(shard.device if library.is_on_gpu(shard.variable) else None):
            found = library.kernels.tf_sparse_read_keys(handle, ids, flag, self.dtype, marks=marks)
        found.set_shape(ids.shape.concatenate([self.row_shape[0] + marks]))
        return found

    def needs_marks(self, training: bool | tf.Tensor) -> bool:
        if self.index.tables[0].learns_unknown:  # and so has the stack to itself
            return True
        if training is True:
            return any(table.min_count > 1 for table in self.index.tables)
        return training is not False

    # An update.

    def gradient_shape(self, shard: int | None = None) -> tuple[int | None, ...]:
        return (None, *self.row_shape)

    def as_slices(self, gradient: Gradient, shard: int) -> tf.IndexedSlices:
        if not isinstance(gradient, tf.IndexedSlices):
            raise ValueError(
                f"'{self.path}' is a dynamic table, so its gradient must be the tf.IndexedSlices "
                "that its lookups give. A dense one does not say which keys it is for."
            )
        shape = tf.TensorShape(self.gradient_shape())
        slices = checks.standardize(gradient, shape, self.path, tf.float32, tf.complex128)
        ids = slices.indices
        if ids.shape != [0] and ids.dtype.is_complex != self.id_dtype.is_complex:
            raise ValueError(
                f"The ids of a gradient for '{self.path}' must be those that its lookups give, "
                f"which are {self.id_dtype.name}. Received: {ids.dtype.name}"
            )
        return slices

    def merge(
        self, slices: tf.IndexedSlices, shard: int | None, occurrences: tf.Tensor | None = None
    ) -> Merged:
        """Merges by each key's place among the distinct ones, which stay in order of occurrence."""
        distinct, places = _unique(slices.indices)
        picked, bound = Picked.behind(slices, None), tf.int32.max
        rows = picked.slices(places, [bound]) if picked else tf.IndexedSlices(slices.values, places)
        return merge(rows, bound, self.path, occurrences)._replace(ids=distinct)

    def note_drawn(self, ids: tf.Tensor) -> tf.Tensor:
        """Leaves a note for `occurrences`. cc/cpu/drawn_runs.h says why slices cannot carry it."""
        self._trains_negatives = True
        with on_host():
            return library.kernels.tf_sparse_note_drawn(ids, self.number)

    def occurrences(self, ids: tf.Tensor, duplicates: str) -> tf.Tensor | None:
        """Returns 0 for a drawn negative, which `resolve` then neither admits nor refreshes."""
        # A function that is handed its gradients may get such keys only after it has been traced.
        around = list(graphs.enclosing_graphs())
        may_get_them = around and around[-1] not in self._was_read_in and duplicates != "mean"
        if not (self._trains_negatives or may_get_them):
            return None
        if duplicates == "mean":
            raise ValueError(
                f"'{self.path}' is trained with drawn negatives, which do not count as occurrences "
                'of their keys. So its optimizer cannot have duplicates="mean".'
            )
        with on_host():
            return library.kernels.tf_sparse_occurrences(ids, self.number)

    def demand(self, by_shard: Mapping[int, Counted]) -> tf.Tensor:
        """Returns for each table the keys beyond a shard's limit, and then a count of its keys."""
        demands = []
        for shard, (gradient, counts) in by_shard.items():
            with placed((variable := self.variables[shard]).device):
                inputs = variable.handle, gradient.indices, [] if counts is None else [counts]
                demands.append(library.kernels.tf_sparse_excess_keys(*inputs, counts=True))
        with on_host():
            largest = demands[0] if len(demands) == 1 else tf.reduce_max(demands, 0)
        largest.set_shape([2 * len(self.tables)])
        return largest

    def check_demand(self, demand: tf.Tensor) -> list[checks.Check]:
        """Returns the check that each shard can hold all its keys of the update at once."""
        excess = demand[: len(self.tables)]

        def message() -> list[checks.Part]:
            path = tf.gather([checks.prefix(span.path) for span in self.spans()], tf.argmax(excess))
            remedy = "Raise its `capacity`, or put fewer examples into an update."
            cause = " distinct keys for shards that cannot hold so many at once. "
            return [path, "one update has ", tf.reduce_max(excess), cause, remedy]

        return [checks.Check(tf.equal(tf.reduce_max(excess), 0), message)]

    def resolve(
        self, shard: int, rows: Counted, demand: tf.Tensor | None, ends: bool | tf.Tensor
    ) -> Counted:
        """Counts and admits the keys. A table grows older only if some shard has a key for it."""
        assert demand is not None
        gradient, occurrences = rows
        with on_host():
            variable, is_trained = self.variables[shard], demand[len(self.tables) :] > 0
            counts = tf.zeros([0], tf.int64) if occurrences is None else occurrences
            grows_older = is_trained if ends is True else is_trained & ends
        places, held, began_evicting = library.kernels.tf_sparse_admit_keys(
            variable.handle, gradient.indices, counts, grows_older
        )
        with on_host():
            self._warn_of_eviction(began_evicting)
            kept = None if occurrences is None else tf.gather(occurrences, held)
        picked = Picked.behind(gradient, None)
        picked = picked.take(held) if picked else Picked([gradient.values], held)
        return picked.slices(places, variable.shape), kept

    def rows_in_use(self, shard: int) -> Candidates:
        return partial(self.index.held_rows, shard)

    def _warn_of_eviction(self, tables: tf.Tensor) -> None:
        """Warns of each of these tables. A server cannot call Python, and prints instead."""
        index, are_remote = self.index, self.devices.are_remote
        messages = [self.span(table).eviction_warning for table in range(len(self.tables))]

        def warn(numbers: np.ndarray) -> None:
            for table in filter(index.is_first_eviction, numbers.tolist()):
                warnings.warn(messages[table], stacklevel=1)

        def in_graph() -> None:
            if are_remote:
                tf.print(tf.strings.reduce_join(tf.gather(messages, tables), separator="\n"))
            else:
                tf.numpy_function(warn, [tables], [])

        if tf.executing_eagerly():
            warn(tables.numpy())
        else:
            tf.cond(tf.size(tables) > 0, in_graph, lambda: None)


def _unique(ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    with on_host():
        return library.kernels.tf_sparse_unique_keys(ids)
