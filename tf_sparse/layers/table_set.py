"""The tables of one layer, and the stacks that hold them."""

import copy
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tf_sparse.cluster.devices import DeviceMap
from tf_sparse.cluster.wire import Wire
from tf_sparse.tables.fixed.table import Table, check_constraint
from tf_sparse.tables.initial_values import TableInitializer, agreed_seed, method_of
from tf_sparse.tables.keyed import key_spread
from tf_sparse.tables.keyed.span import Census, KeyedSpan
from tf_sparse.tables.keyed.table import DynamicTable, rules_of
from tf_sparse.tables.layout import Layout, Section
from tf_sparse.tables.span import TableSpan
from tf_sparse.tables.stack import Stack
from tf_sparse.tables.storage import Storage
from tf_sparse.transport.base import Transport
from tf_sparse.transport.choice import current_transport

# For the name of each stack, its tables by name.
Stacking: TypeAlias = dict[str, dict[str, Section]]


class TableSet:
    """A layer's tables and the stacks that store them. It is not trackable, so Keras skips it."""

    def __init__(self, tables: Mapping[str, Table], default_dtype: str, wire: Wire) -> None:
        self.options = {name: copy.copy(table) for name, table in tables.items()}
        self.stacks: list[Stack] = []
        self.initializers: dict[str, TableInitializer] = {}
        self.default_dtype = default_dtype
        self._wire = wire
        self._transport = current_transport()
        self._positions: dict[str, tuple[int, int]] = {}  # of a table's stack, and of it in there

    @property
    def transport(self) -> Transport:
        """It is that of the scope where the layer was made, or else where it is built."""
        chosen = self._transport.strategy is not None or self.stacks
        return self._transport if chosen else current_transport()

    def devices_for(self, placement: str) -> DeviceMap:
        return self.transport.host_devices() if placement == "host" else self.transport.devices

    def dtype_of(self, table: Table) -> tf.DType:
        return tf.as_dtype(table.table_dtype or self.default_dtype)

    def find(self, table: str) -> tuple[Stack, TableSpan]:
        stack_index, table_index = self._positions[table]
        return self.stacks[stack_index], self.stacks[stack_index].tables[table_index]

    def create(self, layer: str, stacking: Stacking) -> None:
        """Allocates and fills the stacks."""
        self._transport = self.transport
        self._transport.check_same_tables(layer, list(self._describe(stacking)))
        layouts = {name: Layout(list(sections.values())) for name, sections in stacking.items()}
        for name, sections in stacking.items():
            for table in sections:
                check_constraint(self.options[table], layouts[name].shards)
                self._check_dtype(table)
        self.stacks = [
            self._create_stack(name, list(sections), layouts[name])
            for name, sections in stacking.items()
        ]
        for stack_index, sections in enumerate(stacking.values()):
            self._positions |= {table: (stack_index, i) for i, table in enumerate(sections)}

    def _check_dtype(self, name: str) -> None:
        table = self.options[name]
        if isinstance(table, DynamicTable) and self.dtype_of(table) == tf.float64:
            raise ValueError('A dynamic table cannot be float64. Pass table_dtype="float32".')

    def _describe(self, stacking: Stacking) -> Iterator[str]:
        """Says all that decides where a row lies, and what the workers send each other."""
        for stack, sections in stacking.items():
            for name, (partition, _, copies) in sections.items():
                table = self.options[name]
                start = "given weights"
                if table.weights is None:
                    start = method_of(table.embeddings_initializer)
                if isinstance(table, DynamicTable):
                    start += f", by key with {rules_of(table)}"
                yield (
                    f"'{name}' of {table.input_dim} x {table.output_dim} "
                    f"{self.dtype_of(table).name} (stack={stack}, shards={partition.shards}, "
                    f"boundaries={partition.boundaries}, copies={copies}, "
                    f"placement={table.placement}, wire_dtype={self._wire.dtype}, "
                    f"trainable={table.trainable}, rate times {table.learning_rate_scale}, "
                    f"regularized={table.embeddings_regularizer is not None}, filled from {start})"
                )

    def _create_stack(self, name: str, tables: list[str], layout: Layout) -> Stack:
        """The tables of a stack agree in every option that is read from the first."""
        first, transport = self.options[tables[0]], self._transport
        devices = self.devices_for(first.placement)
        options = [self.options[table] for table in tables]
        rules = [rules_of(own) for own in options if isinstance(own, DynamicTable)] or None
        shape, dtype = [first.output_dim], self.dtype_of(first)
        array = Storage(name, layout, shape, dtype, devices, first.trainable, rules)
        stack = Stack(
            array,
            transport.processes,
            transport.replica_count,
            self._wire,
            first.embeddings_regularizer,
            transport.host_lookup_device() if first.placement == "host" else None,
        )
        with tf.init_scope():
            for table_name, span in zip(tables, stack.tables, strict=True):
                self._start(table_name, span, stack)
        for shard in stack.shards:
            shard.constraint = first.embeddings_constraint
            shard.learning_rate_scale = first.learning_rate_scale
        return stack

    def _start(self, name: str, span: TableSpan, stack: Stack) -> None:
        table = self.options[name]
        if isinstance(span, KeyedSpan):
            none = [0] * len(span.owners)
            seed = agreed_seed(table.embeddings_initializer, stack.processes)
            span.clear(
                Census(seed, 0, 0, 0, 0, key_spread.limits_for(span.shape[0], none), none, none)
            )
            return
        initializer = TableInitializer(span, table.embeddings_initializer, stack.processes)
        self.initializers[name] = initializer
        if table.weights is None:
            initializer.fill()
        else:
            span.check_range(np.asarray(table.weights))
            with span.given():
                span.write(table.weights)
            table.weights = None
