"""The tables of one layer, and the stacks that hold them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.cluster.wire import Wire
from tf_sparse.optimizers.own import OwnOptimizer
from tf_sparse.tables.layout import Layout, Section
from tf_sparse.tables.span import Span
from tf_sparse.tables.stack import Stack
from tf_sparse.tables.table import TableOptions
from tf_sparse.transport.base import Transport
from tf_sparse.transport.choice import current_transport

# For the name of each stack, its tables by name.
Stacking: TypeAlias = dict[str, dict[str, Section]]


class TableSet:
    """A layer's tables and the stacks that store them. It is not trackable, so Keras skips it."""

    def __init__(self, tables: Mapping[str, TableOptions], default_dtype: str, wire: Wire) -> None:
        self.options = {name: copy.copy(table) for name, table in tables.items()}
        self.stacks: list[Stack] = []
        self.unknown_rows: dict[str, keras.Variable] = {}  # of the tables that learn one
        self.owners: list[OwnOptimizer] = []  # of the tables that were given an optimizer
        self.default_dtype = default_dtype
        self._wire = wire
        self._transport = current_transport()
        self._places: dict[str, tuple[Stack, Span]] = {}

    @property
    def transport(self) -> Transport:
        """The transport of the scope where the layer was made, or else where it is built."""
        is_chosen = self._transport.topology.strategy is not None or self.stacks
        return self._transport if is_chosen else current_transport()

    @property
    def processes(self) -> Processes:
        return self.transport.topology.processes

    def placement_of(self, table: TableOptions) -> str:
        return table.placement_among(self.transport.topology.devices)

    def holder_count(self, placement: str) -> int:
        return self.transport.topology.devices_for(placement).holder_count

    def dtype_of(self, table: TableOptions) -> tf.DType:
        return tf.as_dtype(table.table_dtype or self.default_dtype)

    def find(self, table: str) -> tuple[Stack, Span]:
        """Returns the stack that holds the table of this name, and the table's part of it."""
        return self._places[table]

    def weights_of(self, tables: Sequence[str]) -> list[keras.Variable]:
        """Returns the shards that hold these tables, and then their learned unknown rows."""
        stacks = dict.fromkeys(self.find(table)[0] for table in tables)
        rows = [self.unknown_rows[table] for table in tables if table in self.unknown_rows]
        return [*(shard for stack in stacks for shard in stack.shards), *rows]

    def create(self, layer: str, stacking: Stacking) -> None:
        """Allocates and fills the stacks."""
        self._transport = self.transport
        self._check_same_everywhere(layer, list(self._describe(stacking)))
        layouts = {name: Layout(list(sections.values())) for name, sections in stacking.items()}
        for name, sections in stacking.items():
            for table in sections:
                self.options[table].check_constraint(layouts[name].shards)
        self.stacks = [
            self._create_stack(name, [self.options[table] for table in sections], layouts[name])
            for name, sections in stacking.items()
        ]
        for stack, sections in zip(self.stacks, stacking.values(), strict=True):
            self._places |= {table: (stack, stack.spans[i]) for i, table in enumerate(sections)}

    def _check_same_everywhere(self, layer: str, descriptions: list[str]) -> None:
        if entries := self.processes.first_difference(descriptions):
            other = next(index for index, entry in enumerate(entries) if entry != entries[0])
            raise ValueError(
                f"The workers' tables differ in layer '{layer}', so they would read each other's "
                f"wrong rows. Worker 0 has {entries[0]}, but worker {other} has {entries[other]}. "
                "Give every worker the same arguments, and the same vocabulary."
            )

    def _describe(self, stacking: Stacking) -> Iterator[str]:
        """Says for each table all that decides where a row lies, and what the workers send."""
        for stack, sections in stacking.items():
            for name, (partition, _, copies) in sections.items():
                table = self.options[name]
                yield (
                    f"'{name}' of {table.size} x {table.output_dim} "
                    f"{self.dtype_of(table).name} (stack={stack}, shards={partition.shards}, "
                    f"boundaries={partition.boundaries}, copies={copies}, "
                    f"placement={self.placement_of(table)}, wire_dtype={self._wire.dtype}, "
                    f"trainable={table.trainable}, rate times {table.learning_rate_scale}, "
                    f"regularized={table.embeddings_regularizer is not None}, "
                    f"optimizer={table.optimizer and type(table.optimizer).__name__}, "
                    f"filled from {table.describe_start()})"
                )

    def _create_stack(self, name: str, tables: list[TableOptions], layout: Layout) -> Stack:
        """Makes and fills one stack. Its tables agree in the options read from the first."""
        first, topology = tables[0], self._transport.topology
        shape, dtype = [first.output_dim], self.dtype_of(first)
        devices = topology.devices_for(self.placement_of(first))
        storage = first.storage_class(name, tables, layout, shape, dtype, devices, first.trainable)
        stack = Stack(storage, topology, self._wire)
        with tf.init_scope():
            for span in stack.spans:
                span.start(topology.processes)
        return stack
