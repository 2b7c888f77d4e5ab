"""An array whose rows are spread over variables: a stack of tables, or its optimizer state."""

import weakref
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_sparse.ops import library
from tf_sparse.storage.devices import DeviceMap, create_plainly
from tf_sparse.storage.layout import Layout


class ShardedArray:
    """It allocates this process's shards. Their values are undefined until they are written."""

    def __init__(
        self,
        name: str,
        layout: Layout,
        row_shape: Sequence[int],
        dtype: tf.DType,
        devices: DeviceMap,
        trainable: bool = False,
    ) -> None:
        self.name = name
        self.path = name  # for messages; `Shard.create_all` puts the layer's name in front
        self.layout = layout
        self.row_shape = tuple(row_shape)
        self.shape = (layout.rows, *row_shape)
        self.dtype = dtype
        self.devices = devices
        self.on_write: list[
            Callable[[], object]
        ] = []  # each is called after any write but a step's
        self.stock_optimizers: weakref.WeakSet[object] = weakref.WeakSet()  # that have written it
        self.variables = {
            shard: self._allocate(shard, trainable) for shard in devices.local_shards(layout.shards)
        }

    @property
    def is_one_variable(self) -> bool:
        return self.layout.shards == 1 and not self.devices.spans_processes

    def _allocate(self, shard: int, trainable: bool) -> tf.Variable:
        """Asks for huge pages before anything touches the memory, when they are free."""
        shape = (self.layout.size_of(shard), *self.row_shape)
        if max(shape) > tf.int32.max:
            raise ValueError(
                f"A shard of '{self.name}' would have shape {shape}, but a dimension may be at "
                f"most {tf.int32.max}. Use more shards."
            )

        def make() -> tf.Variable:
            empty = tf.raw_ops.Empty(shape=shape, dtype=self.dtype)
            variable = tf.Variable(empty, trainable=trainable, name=self.name)
            library.use_huge_pages(variable)
            return variable

        return create_plainly(make, self.devices.device_of(shard))

    def require_local(self, action: str, remedy: str) -> None:
        """Raises unless this process can reach every row."""
        if self.devices.spans_processes:
            raise ValueError(
                f"'{self.path}' is sharded across workers, so {action} would hold only a part of "
                f"it. Call tf_sparse.{remedy} on every worker instead."
            )

    def notify_written(self) -> None:
        for listener in self.on_write:
            listener()
