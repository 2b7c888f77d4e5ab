"""The storage of fixed tables, where an id's shard and row are arithmetic on the layout."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import tensorflow as tf

from tf_sparse.ops import checks, library
from tf_sparse.ops.autodiff import handle_for_reading
from tf_sparse.ops.host import on_host
from tf_sparse.ops.mode import Mode
from tf_sparse.ops.rows import Gradient, compute_dtype
from tf_sparse.tables.fixed.entries import RowEntries
from tf_sparse.tables.fixed.initializer import TableInitializer
from tf_sparse.tables.fixed.shard import FixedShard
from tf_sparse.tables.fixed.span import FixedSpan
from tf_sparse.tables.keras_store import Entries
from tf_sparse.tables.pieces import as_ids
from tf_sparse.tables.shard import Shard
from tf_sparse.tables.storage import Counted, FlatIds, Storage, Use
from tf_sparse.tables.table import TableOptions


class FixedStorage(Storage):
    """Stack ids run through the tables in order, and a local id is a row. See layout.py."""

    has_stable_rows = True
    refusals: ClassVar[Mapping[Use, str]] = {
        Use.LISTING: "'{path}' has no keys, because it is not a tf_sparse.DynamicTable.",
        Use.PERIODS: "'{path}' has no periods, because it is not a tf_sparse.DynamicTable.",
    }
    size_remedy = "For raw ids of any size, tf_sparse.DynamicEmbedding holds only those that occur."
    shard_class = FixedShard

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.initializers: dict[int, TableInitializer] = {}  # by table, for resetting rows

    def _allocate(self, shape: tuple[int, ...], trainable: bool) -> tf.Variable:
        try:
            empty = tf.raw_ops.Empty(shape=shape, dtype=self.dtype)
        except tf.errors.ResourceExhaustedError as error:
            raise type(error)(None, None, f"{error.message} {self.size_remedy}") from None
        variable = tf.Variable(empty, trainable=trainable, name=self.name)
        library.use_huge_pages(variable)  # which are free until something touches the memory
        return variable

    def new_state(
        self, name: str, row_shape: Sequence[int], dtype: tf.DType, value: float
    ) -> Storage:
        return FixedStorage(name, (), self.layout, row_shape, dtype, self.devices).filled(value)

    def filled(self, value: float) -> Storage:
        for span in self.spans():
            span.fill(value)
        return self

    def span(self, table_index: int) -> FixedSpan:
        return FixedSpan(self, table_index)

    def entries(self, name: str) -> list[Entries]:
        return [RowEntries(name, self.spans())]

    def flatten(
        self, ids: tf.Tensor, size: int | tf.Tensor, options: TableOptions, name: str, mode: Mode
    ) -> FlatIds:
        """Checks that ids are below `size`. cc/cpu/pack_bags.cc has the same rule, fused."""
        exact, conditions = checks.check_exact(ids, name)
        ids = tf.reshape(ids, [-1])
        numbers, raises = tf.cast(ids, tf.int64), options.out_of_range == "error"
        present, refused = checks.in_range(numbers, size), None
        if mode.is_xla:
            accepted = present if raises else tf.ones_like(present)
            accepted &= True if exact is None else exact
            present, refused, conditions = present & accepted, ~accepted, []
        elif raises:
            remedy = [*checks.outside(size), ' To read zeros, set out_of_range="zeros".']
            shown = ids if exact is None else numbers
            conditions.append(checks.check_ids(present, shown, name, remedy))
            present = None
        if options.drops_zero:
            present = (numbers != 0) & (True if present is None else present)
        return FlatIds(numbers, present, refused, conditions)

    def stack_ids(self, ids: tf.Tensor, table_index: int) -> tf.Tensor:
        return ids + first if (first := self.layout.starts[table_index]) else ids

    def packing(self, table_indices: Sequence[int]) -> dict[str, Any]:
        return {"first_rows": [self.layout.starts[index] for index in table_indices]}

    def unique(self, ids: tf.Tensor, mode: Mode) -> tuple[tf.Tensor, tf.Tensor]:
        with on_host():
            ids = tf.maximum(ids, 0)  # a bad id may be reported only later, by all workers at once
            return (library.kernels.tf_sparse_unique if mode.has_kernel else tf.unique)(ids)

    def shard_of(self, ids: tf.Tensor, reader: int) -> tf.Tensor:
        if self.layout.shards == 1:
            return tf.zeros_like(ids, tf.int32)
        return self.layout.locate(ids, reader)[0]

    def local_ids(self, ids: tf.Tensor, shard: int) -> tf.Tensor:
        return ids if self.layout.shards == 1 else self.layout.rows_in(shard, ids)

    def any_local_id(self) -> int | None:
        runs = (run.rows for shard in self.variables for run in self.layout.runs(shard))
        return next((ids[0] for ids in runs if ids), None)

    def read(
        self, shard: Shard, ids: tf.Tensor, training: bool | tf.Tensor, marks: bool, mode: Mode
    ) -> tf.Tensor:
        if mode.needs_stock_gradient or not mode.in_control_flow:
            # Gathering from the `tf.Variable` reads only these rows; a Keras op reads them all.
            return tf.gather(shard.value, ids)
        handle = handle_for_reading(shard.variable, mode)
        found = tf.raw_ops.ResourceGather(resource=handle, indices=ids, dtype=self.dtype)
        found.set_shape(ids.shape.concatenate(self.row_shape))
        return found

    def as_slices(self, gradient: Gradient, shard: int) -> tf.IndexedSlices:
        """Returns slices, even for a dense gradient of the shard's shape or the whole stack's."""
        of_shard = self.variables[shard].shape
        if isinstance(gradient, tf.Tensor) and gradient.shape == of_shard != self.shape:
            runs = sorted(self.layout.runs(shard), key=lambda run: run.start)
            gradient = tf.IndexedSlices(gradient, tf.concat([as_ids(r.rows) for r in runs], 0))
        shape, dtype = tf.TensorShape(self.shape), compute_dtype(self.dtype)
        gradient = checks.standardize(gradient, shape, self.path, dtype)
        is_dense = not isinstance(gradient, tf.IndexedSlices)
        return tf.IndexedSlices(gradient, tf.range(self.shape[0])) if is_dense else gradient

    def demand(self, by_shard: Mapping[int, Counted]) -> None:
        return None

    def resolve(
        self, shard: int, rows: Counted, demand: tf.Tensor | None, ends: bool | tf.Tensor
    ) -> Counted:
        return rows
