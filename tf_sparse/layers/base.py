"""What both layers do: hold stacks of tables, and look rows up in them."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.distribute.layout import Layout, Section
from tf_sparse.distribute.lookup import lookup, read_whole
from tf_sparse.distribute.pooling import pool
from tf_sparse.distribute.replicas import Replicas, placed
from tf_sparse.distribute.sharded_array import ShardedArray
from tf_sparse.distribute.window import Window
from tf_sparse.distribute.wire import Wire
from tf_sparse.keras_private import exporting
from tf_sparse.layers import portable_bags
from tf_sparse.layers.features import Feature
from tf_sparse.layers.ids import Rows
from tf_sparse.layers.initial_values import initialize
from tf_sparse.layers.packing import pack
from tf_sparse.layers.penalty import RowPenalty
from tf_sparse.layers.table import Table, check_constraint, checked_values
from tf_sparse.ops import library
from tf_sparse.ops.rows import compute_dtype


@dataclass
class Stack:
    """Tables that share variables, and so the ops that read and update them."""

    array: ShardedArray
    host: str | None = None  # the device of its lookups, if that is not the caller's
    penalty: RowPenalty = field(default_factory=RowPenalty)


@dataclass
class _Untracked:
    """Keeps containers from Keras and TensorFlow, which would search them for things to save."""

    replicas: Replicas
    tables: dict[str, Table]
    features: dict[str, str]  # each one's table
    stacks: list[Stack] = field(default_factory=list)
    places: dict[str, tuple[int, int]] = field(default_factory=dict)  # stack, and table within it


class TableLayer(keras.Layer):
    """A subclass says in `_stacking` which tables are stacked, and where their rows live."""

    def __init__(
        self,
        tables: Mapping[str, Table],
        features: Mapping[str, str],
        wire_dtype: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.wire_dtype = Wire.of(wire_dtype).dtype
        copies = {name: copy.copy(table) for name, table in tables.items()}
        self._own = _Untracked(Replicas.current(), copies, dict(features))
        self.supports_masking = any(map(makes_mask, tables.values()))
        # XLA would replace the kernels with the slower portable form, and cannot raise. It also
        # cannot reach host memory, and would compile anew for each number of ids in ragged bags.
        plain = all(t.placement == "auto" and t.combiner is None for t in tables.values())
        self.supports_jit = plain and library.sees_gpu() and not library.cuda_works()

    def _stacking(self) -> dict[str, dict[str, Section]]:
        """For the name of each stack, its tables by name."""
        raise NotImplementedError

    def _replicas(self, placement: str = "auto") -> Replicas:
        known = self._own.replicas.strategy or self._own.stacks
        replicas = self._own.replicas if known else Replicas.current()
        return replicas.on_host() if placement == "host" else replicas

    def _storage_dtype(self, table: Table) -> tf.DType:
        return tf.as_dtype(table.table_dtype or self.variable_dtype)

    def build(self, input_shape: Any = None) -> None:
        if self._own.stacks:
            return
        self._own.replicas = self._replicas()
        layouts = {}
        for name, sections in self._stacking().items():
            layouts[name] = list(sections), Layout(list(sections.values()))
            for table in sections:
                check_constraint(self._own.tables[table], layouts[name][1].shards)
        stacks = [self._create(name, *parts) for name, parts in layouts.items()]
        for index, (names, _) in enumerate(layouts.values()):
            self._own.places.update({name: (index, place) for place, name in enumerate(names)})
        self._own.stacks = stacks
        for index, stack in enumerate(stacks):
            for place, shard in enumerate(stack.array.shards):
                # `tf.train.Checkpoint` matches by attribute, and would miss what is in `_own`.
                setattr(self, f"_shard{index or ''}_{place}", shard)
                shard.trainable = self.trainable

    def _create(self, name: str, table_names: Sequence[str], layout: Layout) -> Stack:
        tables = [self._own.tables[table] for table in table_names]
        width, dtype = tables[0].output_dim, self._storage_dtype(tables[0])
        replicas = self._replicas(tables[0].placement)
        array = ShardedArray(name, layout, [width], dtype, replicas, trainable=True)
        with tf.init_scope():
            for table, window in zip(tables, array.tables, strict=True):
                if table.weights is None:
                    initialize(window, table.embeddings_initializer)
                else:
                    window.write(table.weights)
                    table.weights = None
        array.wire = Wire(self.wire_dtype)
        array.row_regularizer = tables[0].embeddings_regularizer
        for shard in array.shards:
            shard.constraint = tables[0].embeddings_constraint
        on_host = tables[0].placement == "host" and not replicas.on_servers
        return Stack(array, replicas.devices[0] if on_host else None)

    def _place(self, table: str) -> tuple[Stack, Window]:
        if not self._own.stacks:
            with keras.name_scope(self.name, caller=self):
                self.build(None)
        index, place = self._own.places[table]
        return self._own.stacks[index], self._own.stacks[index].array.tables[place]

    def _read(self, table: str) -> np.ndarray:
        return read_whole(self._place(table)[1])

    def _write(self, table: str, array: Any, subject: str) -> None:
        values = checked_values(self._own.tables[table], array, subject)
        if self._own.stacks:
            self._place(table)[1].write(values)
        else:
            self._own.tables[table].weights = values
            self._place(table)

    @property
    def variables(self) -> list[keras.Variable]:
        """What an export stores, which is what lookups read."""
        return [shard for stack in self._own.stacks for shard in stack.array.shards]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "wire_dtype": self.wire_dtype}

    @contextlib.contextmanager
    def _gathered(self, wanted: bool) -> Iterator[None]:
        """For `export`: while this lasts, a worker that wants it looks up a whole local copy."""
        sharded, copies = self._own.stacks, []
        for array in (stack.array for stack in sharded):
            layout = array.layout.unsharded()
            if wanted:
                whole = ShardedArray("embeddings", layout, array.row_shape, array.dtype, Replicas())
                copies.append(Stack(whole))
            for place, table in enumerate(array.tables):
                values = read_whole(table, wanted)
                if wanted:
                    whole.tables[place].write(values)
                del values
        self._own.stacks = copies or sharded
        try:
            yield
        finally:
            self._own.stacks = sharded

    def _look_up(self, stack: Stack, rows: Rows) -> tf.Tensor:
        """A row for each id, in stock ops."""
        with placed(None if exporting() else stack.host):
            found = lookup(stack.array, rows.numbers, rows.present, rows.conditions)
        if stack.array.row_regularizer is not None and self.trainable:
            stack.penalty.add(self, stack.array, rows, found)
        if rows.refused is not None:
            found = tf.where(rows.refused[:, None], tf.constant(np.nan, found.dtype), found)
        return found

    def _pool(self, stack: Stack, features: Sequence[Feature]) -> list[Any]:
        """An output for each feature, all of whose tables are in this stack."""
        array = stack.array
        fused = library.has_kernel(compute_dtype(array.dtype), array.shards[0].variable.device)
        if fused and array.row_regularizer is None and not exporting():
            with placed(stack.host):
                sums = pool(array, pack(features, raises=not array.replicas.workers))
        else:
            sums = portable_bags.pool(features, lambda rows: self._look_up(stack, rows))
        pairs = zip(features, sums, strict=True)
        return [feature.output(own, self.compute_dtype) for feature, own in pairs]


def makes_mask(table: Table) -> bool:
    return table.mask_zero and table.combiner is None
