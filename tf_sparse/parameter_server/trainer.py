"""The public class for parameter servers. training.py and evaluation.py have its loops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.ops import checks
from tf_sparse.ops.rows import Gradient
from tf_sparse.optimizers.base import SparseOptimizer, works_of
from tf_sparse.optimizers.state import build_once, state_of, with_owners
from tf_sparse.parameter_server.coordination import naming_lost_servers, take_turns_at
from tf_sparse.parameter_server.datasets import make_share
from tf_sparse.parameter_server.evaluation import Evaluation, Events
from tf_sparse.parameter_server.pushes import Pushes, PushRules, version_of
from tf_sparse.parameter_server.tally import Tally
from tf_sparse.parameter_server.training import Training
from tf_sparse.step import update
from tf_sparse.tables import turns
from tf_sparse.tables.storage import Storage
from tf_sparse.transport.servers import devices_of


class ParameterServerTrainer:
    """Trains a Keras model under `tf.distribute.ParameterServerStrategy`. It runs on the chief.

    A worker reads the weights at some version, computes a batch's gradients, and pushes them. The
    push's staleness is the number of updates that were applied meanwhile.
    :doc:`/docs/parameter-servers` shows how to start the other tasks, and what happens at a fault.

    Args:
        model: Made and compiled in the strategy's scope, with one of tf_sparse's optimizers.
        strategy: A `ParameterServerStrategy` without a `variable_partitioner`.
        grads_to_wait: 1 applies each push as it comes. With N, that many are merged and applied as
            one update.
        max_staleness: A staler push is rejected. None means no limit if `grads_to_wait` is 1, and
            otherwise 0.
        staleness_modulation: Whether to divide a push's learning rate by `max(1, staleness)`.
        sparse_reduction: Whether merged pushes' rows are averaged (`"mean"`), as dense gradients
            are, or added up (`"sum"`).

    Raises:
        TypeError: `model` or `strategy` is of another class.
        ValueError: An argument is not valid, the model was made outside the strategy's scope or has
            another optimizer, or `staleness_modulation` meets `grads_to_wait` or `SparseFtrl`.

    Example:
        The chief runs this, with the cluster in its `TF_CONFIG`.

        >>> import keras, tensorflow as tf, tf_sparse
        >>> resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        >>> strategy = tf.distribute.ParameterServerStrategy(resolver)
        >>> with strategy.scope():
        ...     layer = tf_sparse.DistEmbedding(1000, 1)
        ...     model = keras.Sequential([keras.Input((), dtype="int64"), layer])
        ...     model.compile(tf_sparse.SparseAdagrad(), "mse")
        >>> trainer = tf_sparse.distribute.ParameterServerTrainer(model, strategy)
        >>> def dataset_fn():
        ...     return tf.data.Dataset.range(8).map(lambda id: (id, 1.0)).batch(4)
    """

    def __init__(
        self,
        model: keras.Model,
        strategy: tf.distribute.Strategy,
        grads_to_wait: int = 1,
        max_staleness: int | None = None,
        staleness_modulation: bool = False,
        sparse_reduction: str = "mean",
    ) -> None:
        self._rules = PushRules(**arguments.taken_by(PushRules, locals()))
        _check_model(model, strategy)
        self.model, self.strategy = model, strategy
        self._optimizer = model.optimizer
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        self._training: dict[tuple[int, ...], Training] = {}
        self._eager_push = tf.function(self._push, autograph=False, reduce_retracing=True)
        if model.built:
            _ = self._pushes  # before any thread or graph can ask for them

    @functools.cached_property
    def _pushes(self) -> Pushes:
        """The servers' side of all pushes. Asking for it first builds the optimizer."""
        if not self.model.built:
            raise ValueError(f"Model '{self.model.name}' has no weights yet. Call it on a batch.")
        build_once(self._optimizer, self.model.trainable_weights)
        take_turns_at(self._coordinator, self._tables())
        return Pushes(self._optimizer, self._rules)

    def _tables(self) -> list[Storage]:
        return [table for one in with_owners(self._optimizer) for table in state_of(one).tables()]

    @property
    def version(self) -> int | tf.Tensor:
        """How many updates have been applied: an `int`, or a tensor inside a `tf.function`.

        It is the optimizer's `iterations`, so it resumes with a checkpoint.

        Raises:
            tf.errors.UnavailableError: A parameter server has been lost.

        Example:
            This goes on from the class's example.

            >>> trainer.version == int(model.optimizer.iterations)
            True
        """
        with naming_lost_servers():
            version = version_of(self._optimizer)
            return int(version) if tf.executing_eagerly() else version

    @tf.autograph.experimental.do_not_convert
    def push(
        self, gradients: Sequence[Gradient | None], version: int | tf.Tensor
    ) -> tuple[bool | tf.Tensor, int | tf.Tensor]:
        """Offers gradients to the servers, from the chief or from a function that it schedules.

        Args:
            gradients: A tensor, a `tf.IndexedSlices` or None for each of `model.trainable_weights`,
                as a tape gives them. A shard's ids number that shard's rows.
            version: What `version` was before the weights were read.

        Returns:
            Whether the push was accepted, and the version after it: a `bool` and an `int`, or
            tensors inside a `tf.function`.

        Raises:
            ValueError: The gradients do not fit the weights, or `version` is not an integer.
            tf.errors.InvalidArgumentError: An id is out of range, or the version is yet to come.
            tf.errors.UnavailableError: A parameter server has been lost.

        Example:
            This goes on from the class's example.

            >>> before = trainer.version
            >>> with tf.GradientTape() as tape:
            ...     loss = tf.reduce_sum(model(tf.constant([3, 4], tf.int64), training=True))
            >>> accepted, after = trainer.push(tape.gradient(loss, model.trainable_weights), before)
            >>> accepted, after - before
            (True, 1)
        """
        given = tf.convert_to_tensor(version)
        if not given.dtype.is_integer or given.shape.rank not in (0, None):
            raise ValueError(f"`version` must be an integer. Received: version={version!r}")
        version = tf.cast(given, tf.int64)
        if not tf.executing_eagerly():
            return self._push(list(gradients), version)
        gradients = [_as_tensors(gradient) for gradient in gradients]
        # This names a wrong shape, which the function may no longer know when it is traced.
        for work in works_of(self._optimizer, gradients, self.model.trainable_weights):
            update.standardized(*work)
        with turns.between_steps(self._tables()), naming_lost_servers():
            accepted, version = self._eager_push(gradients, version)
            return bool(accepted), int(version)

    def _push(self, gradients: list[Gradient | None], version: tf.Tensor) -> tuple[Any, Any]:
        """Traces a push, which raises if its version is yet to come."""
        pushes = self._pushes
        works = works_of(self._optimizer, gradients, self.model.trainable_weights)
        accepted, now, staleness = pushes.push(works, version)
        message = ["A push has version ", version, ", but the servers are at ", now, "."]
        is_past = checks.Check(staleness >= 0, lambda: message)
        with tf.control_dependencies(checks.enforce([is_past])):
            return tf.identity(accepted), tf.identity(now)

    @naming_lost_servers()
    def fit(
        self,
        dataset_fn: Callable[..., tf.data.Dataset],
        epochs: int = 1,
        steps_per_epoch: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        validation_data: Any = None,
        *,
        validation_steps: int | None = None,
        initial_epoch: int = 0,
        verbose: int | str = "auto",
    ) -> keras.callbacks.History:
        """Trains as Keras's `fit` does, and also logs the mean `staleness` and the `rejected`.

        Args:
            dataset_fn: Makes one worker's batches, and may take a `tf.distribute.InputContext` that
                says which worker that is. It is traced once. A dataset that ends starts again.
            epochs, callbacks, initial_epoch, verbose: As in Keras.
            steps_per_epoch: How many batches make an epoch, over all workers. It is required.
            validation_data, validation_steps: The `data` and `steps` of `evaluate`.

        Returns:
            Keras's `History`.

        Raises:
            TypeError: `dataset_fn` is not a function that makes a dataset.
            ValueError: `steps_per_epoch` is missing, or the model now has another optimizer.
            tf.errors.UnavailableError: A parameter server has been lost.

        Example:
            This goes on from the class's example.

            >>> history = trainer.fit(dataset_fn, epochs=2, steps_per_epoch=4, verbose=0).history
            >>> sorted(history), history["rejected"]
            (['loss', 'rejected', 'staleness'], [0.0, 0.0])
        """
        steps = arguments.positive_integer("steps_per_epoch", steps_per_epoch)
        model, coordinator = self._checked_model(), self._coordinator

        def of_a_worker() -> tf.data.Dataset:
            index = tf.distribute.coordinator.experimental_get_current_worker_index()
            return make_share(dataset_fn, len(devices_of(self.strategy, "worker")), index).repeat()

        dataset = coordinator.create_per_worker_dataset(of_a_worker)
        tally = Tally(model, dataset.element_spec)
        # Compiling again makes new metrics, and freezing a layer changes what is trained.
        key = tuple(map(id, [*model.metrics_variables, *model.trainable_weights]))
        if key not in self._training:
            self._training = {key: Training(tally, coordinator, self._pushes)}
        validation = None
        if validation_data is not None:
            validation = Evaluation(model, coordinator, validation_data, validation_steps)
        iterator, events = iter(dataset), self._events(callbacks, verbose, epochs, steps)
        self._training[key].fit(iterator, range(initial_epoch, epochs), steps, events, validation)
        return model.history

    @naming_lost_servers()
    def evaluate(
        self,
        data: Any,
        steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        *,
        return_dict: bool = False,
        verbose: int | str = "auto",
    ) -> Any:
        """Evaluates as Keras does. Each batch counts once, even if a worker is lost.

        Args:
            data: A function that makes the whole `tf.data.Dataset`, whose batches the workers
                share. A dataset itself, or a tuple of arrays, is evaluated on the chief.
            steps: At most how many batches to take.
            callbacks, verbose: As in Keras, but the whole is reported as one batch.
            return_dict: Whether to return the results by name.

        Returns:
            The loss, or a list of it and the metrics, or with `return_dict` a dict.

        Raises:
            TypeError: `data` has none of those forms.
            ValueError: `steps` is not a positive integer, or the model now has another optimizer.
            tf.errors.UnavailableError: A parameter server has been lost.

        Example:
            This goes on from the class's example.

            >>> list(trainer.evaluate(dataset_fn, return_dict=True, verbose=0))
            ['loss']
        """
        evaluation = Evaluation(self._checked_model(), self._coordinator, data, steps)
        logs = evaluation.run(self._events(callbacks, verbose, 1, 1))
        values = list(logs.values())
        return logs if return_dict else values[0] if len(values) == 1 else values

    def _events(self, callbacks: Any, verbose: int | str, epochs: int, steps: int) -> Events:
        return keras.callbacks.CallbackList(
            callbacks,
            add_history=True,
            add_progbar=verbose != 0,
            verbose=verbose,
            epochs=epochs,
            steps=steps,
            model=self.model,
        )

    def _checked_model(self) -> keras.Model:
        if self.model.optimizer is not self._optimizer:
            raise ValueError("The model was compiled with another optimizer. Make a new trainer.")
        return self.model


def _as_tensors(gradient: Gradient | None) -> Gradient | None:
    """Converts a gradient's lists and arrays, each of which would cause a new trace."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(*map(tf.convert_to_tensor, (gradient.values, gradient.indices)))
    return None if gradient is None else tf.convert_to_tensor(gradient)


def _check_model(model: keras.Model, strategy: tf.distribute.Strategy) -> None:
    """Raises unless the model and one of our optimizers were made under this strategy."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a keras.Model. Received: {type(model).__name__}")
    if not isinstance(strategy, tf.distribute.ParameterServerStrategy):
        raise TypeError(
            "`strategy` must be a tf.distribute.ParameterServerStrategy. "
            f"Received: {type(strategy).__name__}"
        )
    optimizer = getattr(model, "optimizer", None)
    if not isinstance(optimizer, SparseOptimizer):
        raise ValueError(
            "Compile the model with tf_sparse.SparseAdam, SparseFtrl, SparseAdagrad or SparseSGD, "
            "without a wrapper; under mixed_float16 pass `auto_scale_loss=False`. "
            f"Received: {type(optimizer).__name__}"
        )
    transport = state_of(optimizer).transport
    if model.distribute_strategy is not strategy or transport.topology.strategy is not strategy:
        raise ValueError("Make the model and its optimizer in `strategy.scope()`.")
