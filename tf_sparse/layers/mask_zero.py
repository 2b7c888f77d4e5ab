"""The mask that `mask_zero` hands to later layers."""

import keras
import tensorflow as tf

from tf_sparse.step.inputs.features import AnyTensor
from tf_sparse.tables.fixed.table import Table
from tf_sparse.tables.keyed.table import DynamicTable


def makes_mask(table: Table) -> bool:
    return table.mask_zero and table.combiner is None


def mask_of(ids: AnyTensor, table: Table) -> AnyTensor | None:
    if not makes_mask(table):
        return None
    return IsNotPadding()(ids) if isinstance(table, DynamicTable) else keras.ops.not_equal(ids, 0)


@keras.saving.register_keras_serializable("tf_sparse")
class IsNotPadding(keras.Operation):
    """Keras's own comparison takes no strings. Saved models name this class."""

    def call(self, keys: AnyTensor) -> AnyTensor:
        return tf.not_equal(keys, tf.zeros([], keys.dtype))

    def compute_output_spec(self, keys: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(keys.shape, "bool", ragged=keys.ragged)
