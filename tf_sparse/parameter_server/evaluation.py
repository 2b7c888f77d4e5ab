"""Evaluates a model on parameter servers, for `evaluate` and for the validation in `fit`."""

from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.ops import checks
from tf_sparse.parameter_server.coordination import Coordinator, result_of
from tf_sparse.parameter_server.datasets import as_dataset, make_seeded
from tf_sparse.parameter_server.tally import Outcome, Tally
from tf_sparse.transport.servers import devices_of

Events: TypeAlias = keras.callbacks.CallbackList


class Evaluation:
    """A model's evaluation on at most `steps` batches, which is traced once and can run often.

    If `data` is a function, the workers share its batches. Any other data stays on the chief.
    """

    def __init__(
        self, model: keras.Model, coordinator: Coordinator, data: Any, steps: int | None
    ) -> None:
        limit = -1 if steps is None else arguments.positive_integer("steps", steps)
        if callable(data):
            whole = tf.function(lambda: make_seeded(data).take(limit))
            tally = Tally(model, whole.get_concrete_function().structured_outputs.element_spec)
            count = len(devices_of(coordinator.strategy, "worker"))
            test_share = tf.function(
                lambda index: _test_on(tally, make_seeded(data).take(limit).shard(count, index))
            )

            def results() -> list[Any]:
                indices = [tf.constant(index, tf.int64) for index in range(count)]
                values = [coordinator.schedule(test_share, (index,)) for index in indices]
                return [result_of(coordinator, value) for value in values]
        else:
            dataset = as_dataset(data).take(limit)
            tally = Tally(model, dataset.element_spec)
            test_all = tf.function(lambda dataset: _test_on(tally, dataset))

            def results() -> list[Any]:
                return [test_all(dataset).numpy()]

        self._tally, self._results = tally, results

    def run(self, events: Events) -> dict[str, Any]:
        """Evaluates the model as it is now, and returns the logs. Callbacks see one batch."""
        events.on_test_begin()
        events.on_test_batch_begin(0)
        self._tally.reset()
        if not sum(self._tally.add(result).steps for result in self._results()):
            raise ValueError("The data to evaluate on is empty.")
        self._tally.publish()
        logs = self._tally.logs()
        events.on_test_batch_end(0, logs)
        events.on_test_end(logs)
        return logs


def _test_on(tally: Tally, dataset: tf.data.Dataset) -> tf.Tensor:
    """Traces the model's `test_step` on every batch, and returns a packed `Outcome`."""
    endless = tf.equal(dataset.cardinality(), tf.data.INFINITE_CARDINALITY)
    advice = "The data to evaluate on never ends. Pass `steps`, or `validation_steps` to `fit`."
    with tf.control_dependencies(checks.enforce([checks.Check(~endless, lambda: [advice])])):
        iterator = iter(dataset)

    def step(batch: Any, steps: tf.Tensor, counts: tf.Tensor) -> tuple[Any, ...]:
        with tally.starting_from(counts):
            counts = tally.counts(tally.model.test_step(batch.get_value()))
        return iterator.get_next_as_optional(), steps + 1, counts

    first = iterator.get_next_as_optional()
    _, steps, counts = tf.while_loop(
        lambda batch, *_: batch.has_value(),
        step,
        (first, tf.constant(0), tally.nothing()),
        (tf.type_spec_from_value(first), tf.TensorShape([]), tf.TensorShape([None])),
        parallel_iterations=1,
    )
    return Outcome(steps, 0, 0, counts).packed()
