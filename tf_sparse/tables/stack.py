"""A stack of tables as a step sees it: ids and gradients, dealt out to this process's shards."""

from collections.abc import Sequence

import tensorflow as tf

from tf_sparse.cluster.topology import Topology
from tf_sparse.cluster.wire import Wire
from tf_sparse.ops import checks, library
from tf_sparse.ops.host import on_host
from tf_sparse.ops.mode import Mode
from tf_sparse.ops.picked import Picked
from tf_sparse.ops.rows import Gradient, compute_dtype, is_half
from tf_sparse.tables.shard import Shard, create_shards
from tf_sparse.tables.storage import Storage


class Stack:
    """Tables that share variables, and so the ops that read and update them.

    They agree in their width, dtype, placement, regularizer, constraint and learning rate.
    """

    def __init__(self, storage: Storage, topology: Topology, wire: Wire) -> None:
        options = storage.tables[0]
        self.storage, self.topology = storage, topology
        self.number = topology.processes.number_for_stack()
        self.compute_dtype = compute_dtype(storage.dtype)
        self.regularizer = options.embeddings_regularizer
        self.lookup_device = topology.pinned_device(options.placement_among(topology.devices))
        self.gradient_wire = Wire() if topology.is_local else wire
        self.row_wire = Wire() if is_half(storage.dtype) else self.gradient_wire
        # Two records for duplicates="mean", which must know how often each id occurred.
        self.tied_in: list[tf.Graph | None] = []  # where tied logits got a gradient, until applied
        self.was_read_again = False  # by the regularizer of the latest forward pass
        self.shards = create_shards(storage)  # those of this process
        self.spans = storage.spans()
        for shard in self.shards:
            library.try_gpu(shard.variable.device)  # all of them, before a step picks its form
            shard.stack, shard.constraint = self, options.embeddings_constraint
            shard.learning_rate_scale = options.learning_rate_scale

    @property
    def gets_gradients_by_row(self) -> bool:
        """Whether a tape gives each shard slices by row. If not, one gets them all, by stack id."""
        return self.topology.replica_count == 1 and self.storage.has_stable_rows

    def nearest_shard(self) -> Shard:
        """Returns the first shard on the calling replica's device, if that has any."""
        context = tf.distribute.get_replica_context()
        replica = tf.get_static_value(context.replica_id_in_sync_group) if context else 0
        return self.shards[int(replica or 0) % len(self.storage.devices.devices) % len(self.shards)]

    def shard_positions(self, ids: tf.Tensor, present: tf.Tensor | None = None) -> tf.Tensor:
        """For ids that this process holds, returns the position of each one's shard in `shards`.

        An id that is not `present` gets the position after the last.
        """
        shard = self.storage.shard_of(ids, self.nearest_shard().index)
        if self.storage.devices.spans_processes:
            shard = tf.searchsorted([local.index for local in self.shards], shard)
        return shard if present is None else tf.where(present, shard, len(self.shards))

    def split_by_shard(self, ids: tf.Tensor, present: tf.Tensor | None = None) -> list[tf.Tensor]:
        """Returns the positions of the ids that each of `shards` holds, and last of absent ones."""
        positions = self.shard_positions(ids, present)
        return tf.dynamic_partition(tf.range(tf.size(ids)), positions, len(self.shards) + 1)

    # Rows.

    def read(
        self, shard: Shard, ids: tf.Tensor, training: bool | tf.Tensor, mode: Mode
    ) -> tf.Tensor:
        """Returns the rows of stack ids that one shard holds, with marks if they are needed."""
        storage = self.storage
        local = storage.local_ids(ids, shard.index)
        return storage.read(shard, local, training, storage.needs_marks(training), mode)

    def width_read(self, training: bool | tf.Tensor) -> int:
        return self.storage.row_shape[0] + self.storage.needs_marks(training)

    def gather(
        self, ids: tf.Tensor, present: tf.Tensor | None, training: bool | tf.Tensor, mode: Mode
    ) -> tf.Tensor:
        """Reads valid stack ids from the local shards, in order. Those not `present` get zeros."""
        if len(self.shards) == 1 and present is None:
            return self.read(self.shards[0], ids, training, mode)
        if mode.has_fixed_shapes:
            return self._gather_with_fixed_shapes(ids, present, mode)
        with on_host(mode.is_ordinary):
            positions = self.split_by_shard(ids, present)
            asked = [tf.gather(ids, places) for places in positions[:-1]]
        pairs, width = zip(self.shards, asked, strict=True), self.width_read(training)
        found = [self.read(shard, shard_ids, training, mode) for shard, shard_ids in pairs]
        found.append(tf.zeros([tf.size(positions[-1]), width], self.storage.dtype))
        return tf.ensure_shape(tf.dynamic_stitch(positions, found), [None, width])

    def _gather_with_fixed_shapes(
        self, ids: tf.Tensor, present: tf.Tensor | None, mode: Mode
    ) -> tf.Tensor:
        """Asks every shard for every id. Under XLA a row past the end is safe, and not updated."""
        storage, positions = self.storage, self.shard_positions(ids, present)
        result = tf.zeros([], storage.dtype)
        for position, shard in enumerate(self.shards):
            if shard.shape[0] > 0:
                held, filler = tf.equal(positions, position), shard.shape[0] if mode.is_xla else 0
                rows = tf.where(held, storage.local_ids(ids, shard.index), filler)
                found = storage.read(shard, rows, False, False, mode)
                result = tf.where(held[:, None], found, result)
        return result

    def penalty(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns the regularizer's penalty on some distinct rows."""
        try:
            return tf.convert_to_tensor(self.regularizer(rows))
        except (TypeError, ValueError) as error:
            if rows.shape[0] is not None:
                raise
            raise ValueError(
                f"The `embeddings_regularizer` of '{self.storage.path}', {self.regularizer!r}, is "
                "given the distinct rows of a batch, whose number is unknown while a step is "
                "traced. Use one that needs no static number of rows, or for a penalty on the "
                "whole table add `regularizer(layer.embeddings)` to the loss. It failed with: "
                f"{error}"
            ) from error

    # Gradients.

    def join(
        self, gradients: Sequence[Gradient | None]
    ) -> tuple[tf.IndexedSlices, list[checks.Check]]:
        """Returns the shards' gradients as one by stack id, and the checks that it must still pass.

        Meanwhile a bad id is replaced, so that no op fails before all workers can raise together.
        """
        storage, shape = self.storage, tf.TensorShape(self.storage.gradient_shape())
        pairs = zip(self.shards, gradients, strict=True)
        parts = [storage.as_slices(g, shard.index) for shard, g in pairs if g is not None]
        parts = [part for part in parts if part.indices.shape != [0]]
        if len(parts) == 1 and Picked.behind(parts[0], shape[0]):
            return parts[0], []
        conditions = [c for part in parts for c in checks.check_gradient(part, shape, storage.path)]
        values = [part.values for part in parts] or [tf.zeros([0, *shape[1:]], self.compute_dtype)]
        with on_host():
            ids = [tf.cast(part.indices, storage.id_dtype) for part in parts]
            ids = tf.concat(ids or [tf.zeros([0], storage.id_dtype)], 0)
            if shape[0] is not None:
                ids = tf.where(checks.in_range(ids, shape[0]), ids, 0)
        return tf.IndexedSlices(tf.concat(values, 0), ids), conditions

    def split(
        self, ids: tf.Tensor, present: tf.Tensor | None, rows: Picked, under_xla: bool
    ) -> list[tf.IndexedSlices]:
        """Deals the gradient rows of valid stack ids out to the local shards, by local id.

        Under XLA each shard gets every row, and those of other shards are numbered past its end.
        """
        storage, slices = self.storage, []
        with on_host():
            positions = (self.shard_positions if under_xla else self.split_by_shard)(ids, present)
        for position, shard in enumerate(self.shards):
            if under_xla:
                local, taken = storage.local_ids(ids, shard.index), rows
                local = tf.where(tf.equal(positions, position), local, shard.shape[0])
            else:
                local = storage.local_ids(tf.gather(ids, positions[position]), shard.index)
                taken = rows.take(positions[position])
            slices.append(taken.slices(local, storage.gradient_shape(shard.index)))
        return slices
