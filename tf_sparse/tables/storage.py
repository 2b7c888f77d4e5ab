"""An array whose rows are spread over variables: a stack of tables, or its optimizer state."""

import itertools
import weakref
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sparse.cluster.devices import DeviceMap, create_plainly
from tf_sparse.compat.tf.graphs import compiling_with_xla
from tf_sparse.ops import library
from tf_sparse.ops.keys import ANY_KEY
from tf_sparse.tables.keyed.key_index import KeyIndex, KeyRules
from tf_sparse.tables.layout import Layout
from tf_sparse.tables.trainers import Trainers

FOR_RAW_IDS = "For raw ids of any size, tf_sparse.DynamicEmbedding holds only those that occur."

_numbers = itertools.count()


class Storage:
    """It allocates this process's shards. Their values are undefined until they are written.

    For dynamic tables, `keys` is each table's rules, or for their state the index that they have.
    """

    def __init__(
        self,
        name: str,
        layout: Layout,
        row_shape: Sequence[int],
        dtype: tf.DType,
        devices: DeviceMap,
        trainable: bool = False,
        keys: Sequence[KeyRules] | KeyIndex | None = None,
    ) -> None:
        self.name = name
        self.number = next(_numbers)  # by which turns.py knows it
        self.half_written_by: str | None = None  # see turns.py
        self.path = name  # for messages; `Shard.create_all` puts the layer's name in front
        self.layout = layout
        self.row_shape = tuple(row_shape)
        self.shape = (layout.rows, *row_shape)
        self.dtype = dtype
        self.devices = devices
        # Each is called after any write but a step's.
        self.on_write: list[Callable[[], object]] = []
        # Those that were built for it, whether or not they have trained it.
        self.stock_optimizers: weakref.WeakSet[object] = weakref.WeakSet()
        self.optimizers = Trainers()
        self.variables = {
            shard: self._allocate(shard, trainable, lazily=keys is not None)
            for shard in devices.local_shards(layout.shards)
        }
        self.keys = KeyIndex(self.variables, layout, keys) if isinstance(keys, Sequence) else keys

    def gradient_shape(self, shard: int | None = None) -> tuple[int, ...]:
        """Returns that of a gradient for one shard, or else for the whole array."""
        rows = self.layout.rows if shard is None else self.layout.size_of(shard)
        return (ANY_KEY if self.keys else rows, *self.row_shape)

    @property
    def is_one_variable(self) -> bool:
        return self.layout.shards == 1 and not self.devices.spans_processes

    def _allocate(self, shard: int, trainable: bool, lazily: bool) -> tf.Variable:
        """Asks for huge pages before anything touches the memory, when they are free."""
        shape = (self.layout.size_of(shard), *self.row_shape)
        if max(shape) > tf.int32.max:
            raise ValueError(
                f"A shard of '{self.name}' would have shape {shape}, but a dimension may be at "
                f"most {tf.int32.max}. Use more shards. "
                + ("Or lower the `capacity`." if lazily else FOR_RAW_IDS)
            )

        def make() -> tf.Variable:
            if lazily:
                zeros = library.kernels.tf_sparse_reserve(shape, self.dtype)
                return tf.Variable(zeros, trainable=trainable, name=self.name)
            try:
                empty = tf.raw_ops.Empty(shape=shape, dtype=self.dtype)
            except tf.errors.ResourceExhaustedError as error:
                raise type(error)(None, None, f"{error.message} {FOR_RAW_IDS}") from None
            variable = tf.Variable(empty, trainable=trainable, name=self.name)
            library.use_huge_pages(variable)
            return variable

        variable = create_plainly(make, self.devices.device_of(shard))
        self.devices.note_allocation(variable)
        return variable

    def require_local(self, action: str, remedy: str) -> None:
        """Raises unless this process can reach every row."""
        if self.devices.spans_processes:
            raise ValueError(
                f"'{self.path}' is sharded across workers, so {action} would hold only a part of "
                f"it. Call tf_sparse.{remedy} on every worker instead."
            )

    def require_fixed(self, action: str, remedy: str) -> None:
        """Raises if the rows mean nothing without their keys."""
        if self.keys:
            raise ValueError(
                f"'{self.path}' belongs to a dynamic table, so {action} would part its rows from "
                f"their keys. Use {remedy} instead."
            )

    def require_no_xla(self) -> None:
        if compiling_with_xla():
            raise ValueError(
                f"'{self.path}' is a dynamic table, which XLA cannot compile. Pass "
                "jit_compile=False, or look the rows up outside the compiled function."
            )

    def notify_written(self) -> None:
        for listener in self.on_write:
            listener()
