"""A stock hash table that gives its memory back."""

import tensorflow as tf


class HashTable(tf.lookup.experimental.MutableHashTable):
    """A table that is freed with the model that was loaded with it.

    The stock one lasts as long as the process, and an anonymous one does not work in a session.
    """

    def _destroy_resource(self) -> None:
        tf.raw_ops.DestroyResourceOp(resource=self.resource_handle, ignore_lookup_error=True)
