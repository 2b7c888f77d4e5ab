"""The multi-worker strategy, mended for Keras 3."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.cluster.processes import Processes
from tf_sparse.cluster.shuffling import shuffled_alike
from tf_sparse.cluster.workers import DEFAULT_TIMEOUT, Workers
from tf_sparse.compat import call_stack
from tf_sparse.compat.keras import keras_loops
from tf_sparse.compat.keras.idle_replicas import Averaged
from tf_sparse.compat.keras.models import all_layers
from tf_sparse.compat.tf import strategies
from tf_sparse.layers.base import TableLayer


class MultiWorkerMirroredStrategy(
    tf.distribute.MultiWorkerMirroredStrategy, keras_loops.MendsKerasLoops
):
    """TensorFlow's strategy, under which Keras 3's `fit`, `evaluate` and `predict` work.

    It has the methods of `tf.distribute.MultiWorkerMirroredStrategy`. Make it before any other use
    of TensorFlow. :doc:`/docs/distributed` describes the cluster, and how to keep it private.

    Args:
        cluster_resolver: As in TensorFlow. The default reads `TF_CONFIG`.
        communication_options: As in TensorFlow. Leave its `timeout_seconds` alone: it costs a
            sleeping thread for every collective.
        timeout: How many seconds a worker waits for the others in a step before it raises. Allow
            for whatever one of them does alone between steps.

    Raises:
        ValueError: `timeout` is not a number above 0.

    Example:
        Each of two workers runs this, with its own `TF_CONFIG`.

        >>> import keras, numpy as np, tf_sparse
        >>> strategy = tf_sparse.distribute.MultiWorkerMirroredStrategy()
        >>> with strategy.scope():
        ...     layer = tf_sparse.DistEmbedding(1000, 1)
        ...     model = keras.Sequential([keras.Input((), dtype="int64"), layer])
        ...     model.compile(tf_sparse.SparseAdagrad(), "mse")
        >>> _ = model.fit(np.arange(8), np.ones(8), batch_size=4, verbose=0)
        >>> [tuple(shard.shape) for shard in layer.weights], layer.get_table().shape
        ([(500, 1)], (1000, 1))
    """

    def __init__(
        self,
        cluster_resolver: tf.distribute.cluster_resolver.ClusterResolver | None = None,
        communication_options: tf.distribute.experimental.CommunicationOptions | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        timeout = arguments.positive_number("timeout", timeout)
        super().__init__(cluster_resolver, communication_options)
        self.timeout = timeout
        self._processes = Workers.of(self) if strategies.has_several_workers(self) else Processes()

    def scope(self) -> AbstractContextManager[Any]:
        # Keras enters it at the start of every `fit`, before any callback runs.
        if self._processes.count > 1 and call_stack.keras_is_peeking_at_a_batch():
            _refuse_stock_checkpoints()
        return super().scope()

    def run(
        self, fn: Callable[..., Any], args: Any = (), kwargs: Any = None, options: Any = None
    ) -> Any:
        return keras_loops.run_step(self, super().run, fn, args, kwargs, options)

    @tf.autograph.experimental.do_not_convert
    def reduce(self, reduce_op: Any, value: Any, axis: Any = None) -> Any:
        if isinstance(value, Averaged):
            return value.value
        if call_stack.keras_is_peeking_at_a_batch():
            return self.experimental_local_results(value)[0]  # Keras needs only its shapes
        first = self.experimental_local_results(value)[0] if axis == 0 else None
        if isinstance(first, tf.Tensor) and first.shape.rank == 0:
            axis = None  # Keras asks for axis 0 of each of its logs
        reduce = functools.partial(super().reduce, reduce_op, value, axis)
        return keras_loops.for_any_steps_per_execution(self._processes.run_stock_collective(reduce))

    @tf.autograph.experimental.do_not_convert
    def gather(self, value: Any, axis: int) -> Any:
        return self._processes.run_stock_collective(functools.partial(super().gather, value, axis))

    def experimental_distribute_dataset(
        self, dataset: tf.data.Dataset, options: tf.distribute.InputOptions | None = None
    ) -> tf.distribute.DistributedDataset:
        is_divided = functools.partial(self._divides_elements, dataset)
        dataset = shuffled_alike(dataset, self._processes, is_divided)
        distributed = super().experimental_distribute_dataset(dataset, options)
        if (length := self._common_length(dataset.cardinality)) is not None:
            strategies.set_length_in_keras_loop(length)
        return self._with_common_length(distributed)

    def distribute_datasets_from_function(
        self,
        dataset_fn: Callable[[tf.distribute.InputContext], tf.data.Dataset],
        options: tf.distribute.InputOptions | None = None,
    ) -> tf.distribute.DistributedDataset:
        def make(context: tf.distribute.InputContext) -> tf.data.Dataset:
            return shuffled_alike(dataset_fn(context), self._processes, lambda: False)

        return self._with_common_length(super().distribute_datasets_from_function(make, options))

    def _divides_elements(self, dataset: tf.data.Dataset) -> bool:
        """Whether TensorFlow deals out the elements. Where it can, it deals out files instead."""
        policies = tf.data.experimental.AutoShardPolicy
        policy = dataset.options().experimental_distribute.auto_shard_policy
        if policy != policies.AUTO:
            return policy == policies.DATA
        by_file = tf.data.Options()
        by_file.experimental_distribute.auto_shard_policy = policies.FILE
        try:
            super().experimental_distribute_dataset(dataset.with_options(by_file))
        except tf.errors.OpError:
            return True
        return False

    def _with_common_length(
        self, dataset: tf.distribute.DistributedDataset
    ) -> tf.distribute.DistributedDataset:
        if (length := self._common_length(lambda: dataset.cardinality)) is not None:
            strategies.set_length(dataset, length)
        return dataset

    def _common_length(self, read_length: Callable[[], Any]) -> int | None:
        """Returns the number of batches that all workers should expect, or None if they agree.

        TensorFlow gives empty batches to a worker whose data has ended, until all have ended. But
        Keras ends an epoch after as many batches as this worker's data says that it has.
        """
        if self._processes.count == 1 or not tf.executing_eagerly():
            return None
        lengths = set(map(int, self._processes.texts(str(int(read_length())))))
        if len(lengths) == 1 or tf.data.INFINITE_CARDINALITY in lengths:
            return None
        return max(lengths) if min(lengths) >= 0 else int(tf.data.UNKNOWN_CARDINALITY)


def _refuse_stock_checkpoints() -> None:
    """Raises if `fit` has a callback of Keras's that would fail when it first saved a table."""
    model = call_stack.variable_of_fit("self")
    if model is None or not any(isinstance(layer, TableLayer) for layer in all_layers(model)):
        return
    for callback in call_stack.callbacks_of_fit():
        for name in ("ModelCheckpoint", "BackupAndRestore"):
            if type(callback) is getattr(keras.callbacks, name):
                raise ValueError(
                    f"keras.callbacks.{name} cannot save tables that are sharded across workers. "
                    f"Use tf_sparse.callbacks.{name}."
                )
