"""A hash table of stock ops that an export can hold."""

import uuid
from collections.abc import Mapping

import tensorflow as tf


class HashTable(tf.saved_model.experimental.TrackableResource):
    """Maps int64 keys to scalars, or to vectors of some `width`. Each op is atomic.

    TensorFlow's `MutableHashTable` has the same ops, but pins them to the device of the process
    that exports. Like that one, this lasts as long as its session, or in Python its process. It has
    no `_destroy_resource`, because saving a loaded model again would call that on the live table.
    """

    def __init__(self, width: int | None = None, dtype: tf.DType = tf.int32) -> None:
        super().__init__()
        self._shape, self._dtype = [] if width is None else [width], dtype
        self._shared_name = f"rows_{uuid.uuid4().hex}"
        self._resource_handle = self._create_resource()

    def find(self, keys: tf.Tensor) -> tf.Tensor:
        """Returns each key's value, or zeros or an empty string for a key that is not there."""
        absent = tf.zeros(self._shape, self._dtype)
        found = tf.raw_ops.LookupTableFindV2(
            table_handle=self.resource_handle, keys=keys, default_value=absent
        )
        return tf.ensure_shape(found, keys.shape.concatenate(self._shape))

    def keys(self) -> tf.Tensor:
        return tf.ensure_shape(self._serialize_to_tensors()["keys"], [None])

    def insert(self, keys: tf.Tensor, values: tf.Tensor) -> tf.Operation:
        handle = self.resource_handle
        return tf.raw_ops.LookupTableInsertV2(table_handle=handle, keys=keys, values=values)

    def remove(self, keys: tf.Tensor) -> tf.Operation:
        return tf.raw_ops.LookupTableRemoveV2(table_handle=self.resource_handle, keys=keys)

    def _create_resource(self) -> tf.Tensor:
        options = {
            "key_dtype": tf.int64,
            "value_dtype": self._dtype,
            "shared_name": self._shared_name,
        }
        if self._shape:
            return tf.raw_ops.MutableHashTableOfTensorsV2(value_shape=self._shape, **options)
        return tf.raw_ops.MutableHashTableV2(**options)

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        keys, values = tf.raw_ops.LookupTableExportV2(
            table_handle=self.resource_handle, Tkeys=tf.int64, Tvalues=self._dtype
        )
        return {"keys": keys, "values": values}

    def _restore_from_tensors(self, restored_tensors: Mapping[str, tf.Tensor]) -> tf.Operation:
        return tf.raw_ops.LookupTableImportV2(table_handle=self.resource_handle, **restored_tensors)
