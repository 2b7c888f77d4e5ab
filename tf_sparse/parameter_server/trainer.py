"""Keras's `fit` and `evaluate` on parameter servers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.compat.keras.models import build_for, resumed_epoch
from tf_sparse.ops import checks
from tf_sparse.ops.rows import Gradient
from tf_sparse.optimizers.base import SparseOptimizer, plan_of
from tf_sparse.optimizers.gradients import by_weight
from tf_sparse.optimizers.state import build_once, state_of
from tf_sparse.parameter_server import steps
from tf_sparse.parameter_server.datasets import as_dataset, make_in_one_order, make_share
from tf_sparse.parameter_server.failures import naming_lost_servers
from tf_sparse.parameter_server.push_rules import PushRules
from tf_sparse.parameter_server.pushes import Pushes
from tf_sparse.parameter_server.scheduling import take_turns_at
from tf_sparse.parameter_server.tally import Tally
from tf_sparse.step import update
from tf_sparse.step.plan import WeightGradient
from tf_sparse.tables import turns
from tf_sparse.transport.servers import devices_of

Events: TypeAlias = keras.callbacks.CallbackList

# Enough that a worker never waits for the chief, and few enough that callbacks act soon.
_RUNS_AHEAD_PER_WORKER = 4


class ParameterServerTrainer:
    """Trains a Keras model under `tf.distribute.ParameterServerStrategy`. It runs on the chief.

    A worker reads the weights at some version, computes a batch's gradients, and pushes them. The
    push's staleness is the number of updates that were applied meanwhile.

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
        self._rules = PushRules(
            grads_to_wait, max_staleness, staleness_modulation, sparse_reduction
        )
        _check_model(model, strategy)
        self._workers = len(devices_of(strategy, "worker"))
        self.model, self.strategy = model, strategy
        self._optimizer = model.optimizer
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        self._training: dict[tuple[int, ...], tuple[Tally, Callable[..., tf.Tensor]]] = {}
        self._eager_push = tf.function(self._push, autograph=False, reduce_retracing=True)
        if model.built:
            _ = self._pushes  # before any thread or graph can ask for them

    @functools.cached_property
    def _pushes(self) -> Pushes:
        if not self.model.built:
            raise ValueError(f"Model '{self.model.name}' has no weights yet. Call it on a batch.")
        build_once(self._optimizer, self.model.trainable_weights)
        take_turns_at(self._coordinator, state_of(self._optimizer).tables())
        return Pushes(self._optimizer, self._rules)

    @property
    def version(self) -> int | tf.Tensor:
        """How many updates have been applied: an `int`, or a tensor inside a `tf.function`.

        It is the optimizer's `iterations`, so it resumes with a checkpoint.
        """
        with naming_lost_servers():
            version = tf.cast(tf.convert_to_tensor(self._optimizer.iterations), tf.int64)
            return int(version) if tf.executing_eagerly() else version

    @tf.autograph.experimental.do_not_convert
    def push(
        self, gradients: Sequence[Gradient | None], version: int | tf.Tensor
    ) -> tuple[bool | tf.Tensor, int | tf.Tensor]:
        """Offers gradients to the servers, from the chief or from a function that it schedules.

        Args:
            gradients: A tensor, a `tf.IndexedSlices` or None for each of `model.trainable_weights`,
                as a tape gives them. A shard's ids number its own rows.
            version: What `version` was before the weights were read.

        Returns:
            Whether the push was accepted, and the version after it: a `bool` and an `int`, or
            tensors inside a `tf.function`.
        """
        given = tf.convert_to_tensor(version)
        if not given.dtype.is_integer or given.shape.rank not in (0, None):
            raise ValueError(f"`version` must be an integer. Received: version={version!r}")
        version = tf.cast(given, tf.int64)
        if not tf.executing_eagerly():
            return self._push(list(gradients), version)
        gradients = [_as_tensors(gradient) for gradient in gradients]
        # This names a wrong shape, which the function may no longer know when it is traced.
        update.standardized(plan_of(self._optimizer), self._by_weight(gradients))
        with turns.between_steps(state_of(self._optimizer).tables()), naming_lost_servers():
            accepted, version = self._eager_push(gradients, version)
            return bool(accepted), int(version)

    def _by_weight(self, gradients: list[Gradient | None]) -> list[WeightGradient]:
        return by_weight(self._optimizer, gradients, self.model.trainable_weights)

    def _push(
        self, gradients: list[Gradient | None], version: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        accepted, now, staleness = self._pushes.push(self._by_weight(gradients), version)
        message = ["A push has version ", version, ", but the servers are at ", now, "."]
        with tf.control_dependencies(
            checks.enforce([checks.Check(staleness >= 0, lambda: message)])
        ):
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
        """Keras's `fit`. Its logs also have the mean `staleness`, and how many were `rejected`.

        Args:
            dataset_fn: Makes one worker's batches, and may take a `tf.distribute.InputContext` that
                says which worker that is. It is traced once. A dataset that ends starts again.
            epochs, callbacks, initial_epoch, verbose: As in Keras.
            steps_per_epoch: How many batches make an epoch, over all workers. It is required.
            validation_data, validation_steps: The `data` and `steps` of `evaluate`.
        """
        steps_per_epoch = arguments.positive_integer("steps_per_epoch", steps_per_epoch)
        model = self.model

        def of_a_worker() -> tf.data.Dataset:
            index = tf.distribute.coordinator.experimental_get_current_worker_index()
            return make_share(dataset_fn, self._workers, index).repeat()

        dataset = self._coordinator.create_per_worker_dataset(of_a_worker)
        tally, step = self._training_step(dataset.element_spec)
        validate = None
        if validation_data is not None:
            validate = self._evaluation(validation_data, validation_steps)
        iterator = iter(dataset)
        run = 1 if self._rules.in_rounds else model.steps_per_execution
        sizes = [min(run, steps_per_epoch - first) for first in range(0, steps_per_epoch, run)]

        def schedule(size: int) -> tf.distribute.coordinator.RemoteValue:
            count = None if run == 1 else tf.constant(size, tf.int64)
            return self._coordinator.schedule(step, (iterator, count))

        events = self._callback_list(callbacks, verbose, epochs, steps_per_epoch)
        model.stop_training = False
        events.on_train_begin()
        logs = None
        for epoch in range(resumed_epoch(model) or initial_epoch, epochs):
            events.on_epoch_begin(epoch)
            try:
                logs = self._epoch(schedule, sizes, tally, events)
            except tf.errors.OutOfRangeError as error:
                raise ValueError("`dataset_fn` gave a worker a dataset that is empty.") from error
            except tf.errors.OpError:
                raise
            except Exception:
                self._coordinator.join()  # a callback failed, and no step should outlive `fit`
                raise
            if validate:
                logs.update({f"val_{name}": value for name, value in validate(events).items()})
            events.on_epoch_end(epoch, logs)
            if model.stop_training:
                break
        if epochs > 0:
            self._optimizer.finalize_variable_values(model.trainable_weights)
        events.on_train_end(logs)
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
        """Keras's `evaluate`. Each batch counts once, even if a worker is lost.

        Args:
            data: A function that makes the whole `tf.data.Dataset`, whose batches the workers
                share. A dataset itself, or a tuple of arrays, is evaluated on the chief.
            steps: At most how many batches to take.
            callbacks, return_dict, verbose: As in Keras, but the whole is reported as one batch.
        """
        logs = self._evaluation(data, steps)(self._callback_list(callbacks, verbose, 1, 1))
        values = list(logs.values())
        return logs if return_dict else values[0] if len(values) == 1 else values

    def _callback_list(
        self,
        callbacks: Sequence[keras.callbacks.Callback] | None,
        verbose: int | str,
        epochs: int,
        steps: int,
    ) -> Events:
        return keras.callbacks.CallbackList(
            callbacks,
            add_history=True,
            add_progbar=verbose != 0,
            verbose=verbose,
            epochs=epochs,
            steps=steps,
            model=self.model,
        )

    def _build(self, spec: Any) -> Tally:
        if self.model.optimizer is not self._optimizer:
            raise ValueError("The model was compiled with another optimizer. Make a new trainer.")
        with self.strategy.scope():
            build_for(self.model, spec)
        return Tally(self.model)

    def _training_step(self, spec: Any) -> tuple[Tally, Callable[..., tf.Tensor]]:
        tally = self._build(spec)
        # Compiling again makes new metrics, and freezing a layer changes what is trained.
        key = tuple(map(id, [*self.model.metrics_variables, *self.model.trainable_weights]))
        if key not in self._training:
            model, pushes = self.model, self._pushes
            step = tf.function(lambda *inputs: steps.train_on(model, pushes, tally, *inputs))
            self._training = {key: (tally, step)}
        return self._training[key]

    def _epoch(
        self,
        schedule: Callable[[int], steps.RemoteValue],
        sizes: list[int],
        tally: Tally,
        events: Events,
    ) -> dict[str, Any]:
        """After `stop_training`, the steps under way still finish and count."""
        tally.reset()
        done, rejected, staleness, logs = 0, 0, 0, {}
        outcomes = steps.outcomes(self._coordinator, schedule, sizes, self._room)
        for _ in sizes:
            stopping = self.model.stop_training
            if not stopping:
                events.on_train_batch_begin(done)
            if (outcome := next(outcomes, None)) is None:
                break
            done += outcome.steps
            rejected += outcome.rejected
            staleness += outcome.staleness
            tally.add(outcome.counts)
            logs = {**tally.logs(), "staleness": staleness / done, "rejected": rejected}
            if not stopping:
                events.on_train_batch_end(done - 1, logs)
        tally.publish()
        return logs

    def _room(self, under_way: int) -> int:
        if self.model.stop_training:
            return 0
        if self._rules.in_rounds:
            return 0 if under_way else self._rules.grads_to_wait - int(self._pushes.waiting)
        return _RUNS_AHEAD_PER_WORKER * self._workers - under_way

    def _evaluation(self, data: Any, limit: int | None) -> Callable[[Events], dict[str, Any]]:
        limit = -1 if limit is None else arguments.positive_integer("steps", limit)
        model, coordinator = self.model, self._coordinator
        if callable(data):
            whole = tf.function(lambda: make_in_one_order(data).take(limit))
            tally = self._build(whole.get_concrete_function().structured_outputs.element_spec)
            part = tf.function(
                lambda index: steps.test_on(
                    model, tally, make_in_one_order(data).take(limit).shard(self._workers, index)
                )
            )

            def run() -> list[np.ndarray]:
                indices = [tf.constant(index, tf.int64) for index in range(self._workers)]
                values = [coordinator.schedule(part, (index,)) for index in indices]
                return [steps.result_of(coordinator, value) for value in values]
        else:
            dataset = as_dataset(data).take(limit)
            tally = self._build(dataset.element_spec)
            on_chief = tf.function(lambda dataset: steps.test_on(model, tally, dataset))

            def run() -> list[np.ndarray]:
                return [on_chief(dataset).numpy()]

        def evaluate(events: Events) -> dict[str, Any]:
            events.on_test_begin()
            events.on_test_batch_begin(0)
            tally.reset()
            outcomes = [steps.Outcome.unpack(vector) for vector in run()]
            if not any(outcome.steps for outcome in outcomes):
                raise ValueError("The data to evaluate on is empty.")
            for outcome in outcomes:
                tally.add(outcome.counts)
            tally.publish()
            logs = tally.logs()
            events.on_test_batch_end(0, logs)
            events.on_test_end(logs)
            return logs

        return evaluate


def _as_tensors(gradient: Gradient | None) -> Gradient | None:
    """Lists and arrays would each be traced anew."""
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
            "without a "
            "wrapper; under mixed_float16 pass `auto_scale_loss=False`. "
            f"Received: {type(optimizer).__name__}"
        )
    transport = state_of(optimizer).transport
    if model.distribute_strategy is not strategy or transport.topology.strategy is not strategy:
        raise ValueError("Make the model and its optimizer in `strategy.scope()`.")
