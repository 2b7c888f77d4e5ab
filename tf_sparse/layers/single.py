"""What the layers with one table and one input share."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_sparse.arguments import DTypeLike
from tf_sparse.layers import rows as rows_of
from tf_sparse.layers.base import TableLayer
from tf_sparse.layers.mask_zero import mask_of
from tf_sparse.layers.table_set import Stacking
from tf_sparse.step.inputs import features as forms
from tf_sparse.step.inputs import ids as id_rules
from tf_sparse.step.inputs.features import AnyTensor
from tf_sparse.tables import keras_store
from tf_sparse.tables.fixed.table import Table
from tf_sparse.tables.keyed.table import partition_of
from tf_sparse.tables.layout import Section

# The name of the one table, and of its variables.
TABLE = "embeddings"


class SingleTableLayer(TableLayer):
    def __init__(self, table: Table, wire_dtype: DTypeLike, **kwargs: Any) -> None:
        super().__init__({TABLE: table}, wire_dtype, **kwargs)
        for option in self._table_config():
            setattr(self, option, getattr(table, option))

    @property
    def _table(self) -> Table:
        return self._tables.options[TABLE]

    def _table_config(self) -> dict[str, Any]:
        config = self._table.get_config()
        return {name: own for name, own in config.items() if name not in ("sharding", "trainable")}

    def _stacking(self) -> Stacking:
        holders = self._tables.devices_for(self._table.placement).holder_count
        return {TABLE: {TABLE: Section(partition_of(self._table, holders))}}

    def get_rows(self, ids: ArrayLike) -> np.ndarray:
        """Returns a copy of the row of each id. Every worker must call this, with any ids.

        A key that a dynamic table does not hold reads zeros. A bfloat16 table gives float32.
        """
        return rows_of.get_rows(self._built_tables(), TABLE, ids)

    def set_rows(self, ids: ArrayLike, rows: ArrayLike) -> None:
        """Overwrites the row of each id, and leaves the optimizer's state as it is.

        FTRL starts from the weights that change. A repeated id gets its last row. A dynamic table
        admits the keys that it does not hold, and evicts others if it must. Every worker must call
        this, with the same arguments.
        """
        rows_of.set_rows(self._built_tables(), TABLE, ids, rows)

    def reset_rows(self, ids: ArrayLike) -> None:
        """Gives the ids their rows from the initializer again, and fresh optimizer state.

        A dynamic table forgets the keys. Every worker must call this, with the same ids.
        """
        rows_of.reset_rows(self._built_tables(), TABLE, ids)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Any, weights: Any = None, **kwargs: Any) -> Any:
        if weights is not None:
            kwargs["weights"] = forms.weights_as_tensor(weights, self.name)
        return super().__call__(id_rules.as_tensor(inputs, self.name, self._table), **kwargs)

    def compute_mask(self, inputs: AnyTensor, previous_mask: object = None) -> AnyTensor | None:
        return mask_of(inputs, self._table)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return forms.output_shape(self._table, input_shape)

    def compute_output_spec(
        self, inputs: AnyTensor, weights: AnyTensor | None = None, training: bool | None = None
    ) -> keras.KerasTensor:
        return forms.output_spec(self.name, self._table, inputs, weights, self.compute_dtype)

    def save_own_variables(self, store: keras_store.Store) -> None:
        keras_store.save_variables(self.weights, store)

    def load_own_variables(self, store: keras_store.Store) -> None:
        if len(store.keys()) > 0 or self.built:
            keras_store.load_variables(self._built_tables().stacks[0].shards, store, self.name)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._table_config()}
