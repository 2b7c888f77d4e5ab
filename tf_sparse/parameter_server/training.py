"""The loop of `ParameterServerTrainer.fit`: the chief's epochs, and the steps that workers run."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_sparse.compat.keras.models import resumed_epoch
from tf_sparse.optimizers.base import handing_gradients_to
from tf_sparse.parameter_server.coordination import Coordinator, as_they_end
from tf_sparse.parameter_server.evaluation import Evaluation, Events
from tf_sparse.parameter_server.pushes import Pushes, version_of
from tf_sparse.parameter_server.tally import Outcome, Tally
from tf_sparse.transport.servers import devices_of

# Enough that a worker never waits for the chief, and few enough that callbacks act soon.
_CALLS_AHEAD_PER_WORKER = 4


class Training:
    """Trains a model for as long as its metrics and its trainable weights stay the same."""

    def __init__(self, tally: Tally, coordinator: Coordinator, pushes: Pushes) -> None:
        self._model, self._tally = tally.model, tally
        self._coordinator, self._pushes = coordinator, pushes
        workers = devices_of(coordinator.strategy, "worker")
        self._calls_ahead = _CALLS_AHEAD_PER_WORKER * len(workers)
        self._step = tf.function(lambda *inputs: _train_on(tally, pushes, *inputs))

    def fit(
        self, batches: Any, epochs: range, steps: int, events: Events, validation: Evaluation | None
    ) -> None:
        """Runs epochs of `steps` steps. `batches` is a per-worker iterator."""
        model, logs = self._model, None
        model.stop_training = False
        events.on_train_begin()
        for epoch in range(resumed_epoch(model) or epochs.start, epochs.stop):
            events.on_epoch_begin(epoch)
            try:
                logs = self._epoch(batches, steps, events)
            except tf.errors.OutOfRangeError as error:
                raise ValueError("`dataset_fn` gave a worker a dataset that is empty.") from error
            except tf.errors.OpError:
                raise
            except Exception:
                self._coordinator.join()  # a callback failed, and no step should outlive `fit`
                raise
            if validation:
                logs |= {f"val_{name}": value for name, value in validation.run(events).items()}
            events.on_epoch_end(epoch, logs)
            if model.stop_training:
                break
        if epochs.stop > 0:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        events.on_train_end(logs)

    def _epoch(self, batches: Any, steps: int, events: Events) -> dict[str, Any]:
        """Runs an epoch and returns its logs. After `stop_training`, steps under way count."""
        per_call = 1 if self._pushes.rules.in_rounds else self._model.steps_per_execution
        sizes = [min(per_call, steps - first) for first in range(0, steps, per_call)]
        counts = (None if per_call == 1 else tf.constant(size, tf.int64) for size in sizes)
        calls = (self._coordinator.schedule(self._step, (batches, count)) for count in counts)
        results, tally = as_they_end(self._coordinator, calls, self._room), self._tally
        tally.reset()
        done, rejected, staleness, logs = 0, 0, 0, {}
        for _ in sizes:
            stopping = self._model.stop_training
            if not stopping:
                events.on_train_batch_begin(done)
            if (result := next(results, None)) is None:
                break
            outcome = tally.add(result)
            done += outcome.steps
            rejected += outcome.rejected
            staleness += outcome.staleness
            logs = {**tally.logs(), "staleness": staleness / done, "rejected": rejected}
            if not stopping:
                events.on_train_batch_end(done - 1, logs)
        tally.publish()
        return logs

    def _room(self, under_way: int) -> int:
        """Returns how many more calls may be scheduled now."""
        if self._model.stop_training:
            return 0
        if self._pushes.rules.in_rounds:
            return 0 if under_way else self._pushes.rules.grads_to_wait - int(self._pushes.waiting)
        return self._calls_ahead - under_way


def _train_on(
    tally: Tally, pushes: Pushes, iterator: tf.data.Iterator, steps: tf.Tensor | None
) -> tf.Tensor:
    """Traces a worker's call on `steps` batches, or on one, and returns a packed `Outcome`.

    Each batch is computed again until its push is accepted.
    """
    zero, scalar = tf.zeros([], tf.int64), tf.TensorShape([])
    start = Outcome(zero, zero, zero, tally.nothing())
    shapes = Outcome(scalar, scalar, scalar, tf.TensorShape([None]))

    def attempt(batch: Any, before: Outcome) -> Outcome:
        version, answers = version_of(tally.model.optimizer), []
        # No weight is read before the version, so with a limit on staleness none is older than it.
        with (
            tf.control_dependencies([version]),
            tally.starting_from(before.counts),
            handing_gradients_to(lambda works: answers.append(pushes.push(works, version))),
        ):
            counts = tally.counts(tally.model.train_step(batch))
        if len(answers) != 1:
            raise ValueError(
                "Under ParameterServerTrainer, `train_step` must apply gradients with the model's "
                f"optimizer once, but it did so {len(answers)} times."
            )
        accepted, _, staleness = answers[0]
        after = Outcome(before.steps + 1, before.rejected, before.staleness + staleness, counts)
        if pushes.rules.limit is None:
            return after
        return tf.cond(
            accepted, lambda: after, lambda: before._replace(rejected=before.rejected + 1)
        )

    def until(steps: tf.Tensor, body: Callable[[Outcome], Outcome], start: Outcome) -> Outcome:
        return tf.while_loop(
            lambda now: now.steps < steps, lambda now: (body(now),), (start,), (shapes,), 1
        )[0]

    def step(before: Outcome) -> Outcome:
        batch = next(iterator)
        if pushes.rules.limit is None:
            return attempt(batch, before)
        return until(before.steps + 1, lambda now: attempt(batch, now), before)

    return (step(start) if steps is None else until(steps, step, start)).packed()
