"""What the layers with one table and one input share."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from tf_sparse.arguments import DTypeLike
from tf_sparse.layers import masks
from tf_sparse.layers import rows as rows_of
from tf_sparse.layers.base import TableLayer
from tf_sparse.layers.table_set import Stacking
from tf_sparse.step.inputs import features as forms
from tf_sparse.step.inputs.features import AnyTensor
from tf_sparse.step.inputs.queries import output_spec
from tf_sparse.tables import keras_store
from tf_sparse.tables.layout import Section
from tf_sparse.tables.table import TableOptions

# The name of the one table, and of its variables.
TABLE = "embeddings"


class SingleTableLayer(TableLayer):
    """A layer with one table, whose options are also the layer's attributes."""

    def __init__(self, table: TableOptions, wire_dtype: DTypeLike, **kwargs: Any) -> None:
        super().__init__({TABLE: table}, wire_dtype, **kwargs)
        for option in self._table_config():
            setattr(self, option, getattr(table, option))

    @property
    def _table(self) -> TableOptions:
        return self._tables.options[TABLE]

    def _table_config(self) -> dict[str, Any]:
        """Returns the table's options, less those that a single layer does not offer."""
        config = self._table.get_config()
        return {name: config[name] for name in config if name not in ("sharding", "trainable")}

    def _stacking(self) -> Stacking:
        holders = self._tables.holder_count(self._table.placement)
        return {TABLE: {TABLE: Section(self._table.partition_over(holders))}}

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

    def _converting(
        self, weights: Any, kwargs: dict[str, Any], hidden: Any = None
    ) -> AbstractContextManager[None]:
        """Puts a call's weights and queries into `kwargs` as tensors. Make the call in the block.

        Scores keep the mask of the queries there, and logits that of `hidden`.
        """
        kept = {}
        if weights is not None:
            kwargs["weights"] = forms.as_floats(weights, self.name, "weights")
        if kwargs.get("queries") is not None and masks.may_score(self):
            queries = kwargs["queries"] = forms.as_floats(kwargs["queries"], self.name, "queries")
            kept[TABLE] = masks.of_queries(queries, kwargs)
        if hidden is not None:
            kept[TABLE] = masks.of_vectors(hidden, "mask", kwargs)
        return masks.keeping(kept)

    def compute_mask(self, inputs: AnyTensor, previous_mask: object = None) -> AnyTensor | None:
        return masks.kept()[TABLE] if masks.kept() else self._table.mask_of(inputs)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return forms.output_shape(self._table, self._shape_if_known(input_shape))

    def compute_output_spec(
        self,
        inputs: AnyTensor,
        weights: AnyTensor | None = None,
        training: bool | None = None,
        queries: AnyTensor | None = None,
        queries_mask: AnyTensor | None = None,
    ) -> keras.KerasTensor:
        return output_spec(self.name, self._table, inputs, weights, queries, self.compute_dtype)

    def _entries(self) -> list[keras_store.Entries]:
        self._built_tables()
        return keras_store.numbered(self.weights)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._table_config()}
