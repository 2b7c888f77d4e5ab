"""Dynamic loss scaling that leaves sparse gradients sparse."""

import math
from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_sparse.ops import finite
from tf_sparse.ops.rows import Gradient, values_of
from tf_sparse.optimizers.state import StatefulOptimizer, state_of
from tf_sparse.step.options.skipping import step_if
from tf_sparse.tables import keras_store


@keras.saving.register_keras_serializable("tf_sparse")
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """`keras.optimizers.LossScaleOptimizer`, with a check for inf that reads only the given rows.

    Keras's check allocates a whole table at every step, and sees one replica only; here all skip a
    step together. Under the `mixed_float16` policy `compile` adds Keras's wrapper unless the
    optimizer is already wrapped, so pass this one yourself.

    Args:
        inner_optimizer: The optimizer that takes the steps.
        initial_scale: What the loss is multiplied by at first. A step whose gradients are not
            finite is skipped, and halves the scale.
        dynamic_growth_steps: After how many finite steps in a row the scale doubles.
        name: The optimizer's name.
        **kwargs: Only for loading older configs. Give options such as `clipnorm` to the inner
            optimizer.

    Raises:
        ValueError: It is given an option that belongs to the inner optimizer.

    Example:
        >>> import keras, tf_sparse
        >>> model = keras.Sequential([tf_sparse.DistEmbedding(100, 8, dtype="mixed_float16")])
        >>> model.compile(tf_sparse.LossScaleOptimizer(tf_sparse.SparseAdam(clipnorm=1.0)), "mse")
        >>> model.optimizer.initial_scale
        32768.0
    """

    @property
    def skipped_steps(self) -> int | tf.Tensor:
        """The inner optimizer's `skipped_steps`.

        With its `skip_non_finite`, they include the steps that this wrapper skips. Without it they
        are 0.

        Example:
            >>> import tf_sparse
            >>> inner = tf_sparse.SparseAdam(skip_non_finite=True)
            >>> tf_sparse.LossScaleOptimizer(inner).skipped_steps
            0
        """
        return getattr(self.inner_optimizer, "skipped_steps", 0)

    def check_finite(self, grads: Sequence[Gradient | None]) -> tf.Tensor:
        values = [tf.convert_to_tensor(values_of(g)) for g in grads if g is not None]
        is_finite = finite.all_below(values, math.inf)
        context = tf.distribute.get_replica_context()
        if context is None or context.num_replicas_in_sync == 1:
            return self._noted(is_finite)

        def of_all_replicas(strategy: tf.distribute.Strategy, failed: tf.Tensor) -> tf.Tensor:
            return self._noted(tf.equal(strategy.reduce("SUM", failed, axis=None), 0))

        return context.merge_call(of_all_replicas, args=(tf.cast(~is_finite, tf.float32),))

    def _noted(self, is_finite: tf.Tensor) -> tf.Tensor:
        """Has the inner optimizer count a step that is skipped before it gets there."""
        inner = self.inner_optimizer
        if isinstance(inner, StatefulOptimizer):
            step_if(is_finite, state_of(inner).skipping, lambda: None)
        return is_finite

    def _scaling_variables(self) -> list[keras.Variable]:
        """Returns the variables less the inner optimizer's, which store themselves."""
        inner = {id(variable) for variable in self.inner_optimizer.variables}
        return [variable for variable in self.variables if id(variable) not in inner]

    def save_own_variables(self, store: keras_store.Store) -> None:
        keras_store.save(keras_store.numbered(self._scaling_variables()), store)

    def load_own_variables(self, store: keras_store.Store) -> None:
        entries = keras_store.numbered(self._scaling_variables())
        keras_store.load_optimizer(entries, store, self.name)
