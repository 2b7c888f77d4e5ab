"""Dynamic loss scaling that leaves sparse gradients sparse."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_sparse.ops.rows import Gradient, values_of
from tf_sparse.tables import keras_store


@keras.saving.register_keras_serializable("tf_sparse")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """`keras.optimizers.LossScaleOptimizer`, with a check for inf that reads only the given rows.

    Keras's check allocates a whole table at every step, and sees one replica only; here all skip
    a step together. Under the `mixed_float16` policy `compile`
    adds Keras's wrapper unless the optimizer is already wrapped, so pass this one yourself:

    >>> import tf_sparse
    >>> optimizer = tf_sparse.LossScaleOptimizer(tf_sparse.SparseAdam())

    The arguments are Keras's.
    """

    def check_finite(self, grads: Sequence[Gradient | None]) -> tf.Tensor:
        finite = [tf.reduce_all(tf.math.is_finite(values_of(g))) for g in grads if g is not None]
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            return tf.reduce_all(finite)
        failures = context.merge_call(
            lambda strategy, failed: strategy.reduce("SUM", failed, axis=None),
            args=(tf.cast(~tf.reduce_all(finite), tf.float32),),
        )
        return tf.equal(failures, 0)

    def _scaling_variables(self) -> list[keras.Variable]:
        """Returns the variables less the inner optimizer's, which store themselves."""
        inner = {id(variable) for variable in self.inner_optimizer.variables}
        return [variable for variable in self.variables if id(variable) not in inner]

    def save_own_variables(self, store: keras_store.Store) -> None:
        keras_store.save(keras_store.numbered(self._scaling_variables()), store)

    def load_own_variables(self, store: keras_store.Store) -> None:
        entries = keras_store.numbered(self._scaling_variables())
        keras_store.load_optimizer(entries, store, self.name)
