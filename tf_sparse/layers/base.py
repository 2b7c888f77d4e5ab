"""What both layers do: hold stacks of tables, and look features up in them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_sparse.arguments import DTypeLike
from tf_sparse.cluster.wire import Wire
from tf_sparse.layers import rows as rows_of
from tf_sparse.layers import served
from tf_sparse.layers.mask_zero import makes_mask
from tf_sparse.layers.stock import StockOptions
from tf_sparse.layers.table_set import Stacking, TableSet
from tf_sparse.step.inputs.features import AnyTensor, Feature
from tf_sparse.step.lookup import StackLookup
from tf_sparse.step.penalty import Penalties
from tf_sparse.tables.fixed.table import Table, checked_values
from tf_sparse.tables.keyed.table import DynamicTable
from tf_sparse.tables.span import TableSpan
from tf_sparse.tables.stack import Stack


class Input(NamedTuple):
    """What one call gives for one feature."""

    name: str
    table: str
    options: Table  # the table's, with the feature's combiner
    ids: AnyTensor
    weights: AnyTensor | None


class TableLayer(StockOptions):
    """A subclass says in `_stacking` which tables are stacked, and where their rows live."""

    def __init__(self, tables: Mapping[str, Table], wire_dtype: DTypeLike, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.wire_dtype = Wire.of(wire_dtype).dtype
        self._tables = TableSet(tables, self.variable_dtype, Wire(self.wire_dtype))
        self._penalties = Penalties()
        self.supports_masking = any(map(makes_mask, tables.values()))
        # XLA cannot raise on a bad id, and would replace the kernels with the slower portable form.
        self.supports_jit = False

    def _stacking(self) -> Stacking:
        raise NotImplementedError

    def build(self, input_shape: Any = None) -> None:
        if self._tables.stacks:
            return
        self._tables.default_dtype = self.variable_dtype
        self._tables.create(self.name, self._stacking())
        for index, stack in enumerate(self._tables.stacks):
            for position, shard in enumerate(stack.shards):
                # `tf.train.Checkpoint` finds the shards by these names.
                setattr(self, f"_shard{index or ''}_{position}", shard)
                shard.trainable = self.trainable and shard.trainable

    def _built_tables(self) -> TableSet:
        if not self._tables.stacks:
            with keras.name_scope(self.name, caller=self):
                self.build(None)
        return self._tables

    def _span(self, table: str) -> TableSpan:
        return self._built_tables().find(table)[1]

    def _require_fixed(self, table: str) -> None:
        if isinstance(self._tables.options[table], DynamicTable):
            raise ValueError(
                f"Table '{table}' is dynamic, so its rows have keys and no order. Use `keys`, "
                "`get_rows` and `set_rows`."
            )

    def _read(self, table: str) -> np.ndarray:
        self._require_fixed(table)
        return rows_of.get_table(self._built_tables(), table)

    def _write(self, table: str, array: ArrayLike, subject: str) -> None:
        self._require_fixed(table)
        values = checked_values(self._tables.options[table], array, subject)
        if self._tables.stacks:
            rows_of.set_table(self._tables, table, values)
        else:
            self._tables.options[table].weights = values
            self._built_tables()

    @property
    def variables(self) -> list[keras.Variable]:
        """In the order of the stacks, whichever of them are frozen."""
        return [shard for stack in self._tables.stacks for shard in stack.shards]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "wire_dtype": self.wire_dtype}

    def _look_up(
        self,
        inputs: Sequence[Input],
        training: bool | tf.Tensor | None = None,
    ) -> dict[str, AnyTensor]:
        """Returns the outputs by the features' names."""
        tables = self._built_tables()
        given = [
            (table, Feature.of(name, options, tables.find(table)[1], ids, weights))
            for name, table, options, ids, weights in inputs
        ]
        if server := served.current():
            pairs = zip(given, server.look_up(self.name, tables, given), strict=True)
            return {own.name: own.output(rows, self.compute_dtype) for (_, own), rows in pairs}
        by_stack: dict[Stack, list[Feature]] = defaultdict(list)
        for table, feature in given:
            by_stack[tables.find(table)[0]].append(feature)
        transport, outputs = tables.transport, {}
        parts = [StackLookup(transport, *own, training) for own in by_stack.items()]
        requests = iter(transport.fetch_ahead([one for part in parts for one in part.lookups]))
        for (stack, features), part in zip(by_stack.items(), parts, strict=True):
            trains = self.trainable and features[0].table.trainable
            penalty = self._penalties.of(stack, transport) if trains else None
            found = part.rows([next(requests) for _ in part.lookups], penalty)
            for feature, rows in zip(features, found, strict=True):
                outputs[feature.name] = feature.output(rows, self.compute_dtype)
        self._add_losses(self._penalties.take_new())
        return outputs

    def _add_losses(self, losses: Sequence[tf.Tensor]) -> None:
        for loss in losses:
            self.add_loss(loss)

    def _begin_forward_pass(self) -> None:
        self._penalties.begin_forward_pass()

    def _complete_losses(self) -> None:
        self._penalties.settle()
        self._add_losses(self._penalties.take_new())


def tables_of(layer: TableLayer) -> TableSet:
    """This is no method, because users are handed the layer."""
    return layer._tables
