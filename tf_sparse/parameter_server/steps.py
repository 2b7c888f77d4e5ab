"""What the workers of a parameter-server cluster run, and how the chief hands it out."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.ops import checks
from tf_sparse.optimizers.base import handing_gradients_to
from tf_sparse.parameter_server.push_rules import Answer
from tf_sparse.parameter_server.pushes import Pushes
from tf_sparse.parameter_server.tally import Tally

Coordinator: TypeAlias = tf.distribute.coordinator.ClusterCoordinator
RemoteValue: TypeAlias = tf.distribute.coordinator.RemoteValue

_ANY_LENGTH = tf.TensorShape([None])


class Outcome(NamedTuple):
    """The push counts and metric sums that one call of a worker returns."""

    steps: int | tf.Tensor
    rejected: int | tf.Tensor
    staleness: int | tf.Tensor  # the sum over the accepted pushes
    counts: np.ndarray | tf.Tensor  # as a `Tally` packs them

    def packed(self) -> tf.Tensor:
        """Returns one tensor, so that the chief makes one fetch."""
        numbers = [tf.cast(number, tf.float64) for number in self[:3]]
        return tf.concat([numbers, self.counts], 0)

    @classmethod
    def unpack(cls, vector: np.ndarray) -> "Outcome":
        return cls(int(vector[0]), int(vector[1]), int(vector[2]), vector[3:])


def train_on(
    model: keras.Model,
    pushes: Pushes,
    tally: Tally,
    iterator: tf.data.Iterator,
    steps: tf.Tensor | None,
) -> tf.Tensor:
    """Takes that many batches, or one, and computes each until its push is accepted."""
    zero, scalar = tf.zeros([], tf.int64), tf.TensorShape([])
    start, shapes = (
        Outcome(zero, zero, zero, tally.nothing()),
        Outcome(scalar, scalar, scalar, _ANY_LENGTH),
    )

    def attempt(batch: Any, before: Outcome) -> Outcome:
        version, answers = pushes.version(), []
        # No weight is read before the version, so with a limit on staleness none is older than it.
        with (
            tf.control_dependencies([version]),
            tally.starting_from(before.counts),
            handing_gradients_to(lambda weights: answers.append(pushes.push(weights, version))),
        ):
            counts = tally.counts(model.train_step(batch))
        accepted, _, staleness = _only(answers)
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


def _only(answers: list[Answer]) -> Answer:
    if len(answers) != 1:
        raise ValueError(
            "Under ParameterServerTrainer, `train_step` must apply gradients with the model's "
            f"optimizer once, but it did so {len(answers)} times."
        )
    return answers[0]


def test_on(model: keras.Model, tally: Tally, dataset: tf.data.Dataset) -> tf.Tensor:
    """Returns a packed `Outcome`."""
    endless = tf.equal(dataset.cardinality(), tf.data.INFINITE_CARDINALITY)
    advice = "The data to evaluate on never ends. Pass `steps`, or `validation_steps` to `fit`."
    with tf.control_dependencies(checks.enforce([checks.Check(~endless, lambda: [advice])])):
        iterator = iter(dataset)

    def step(
        batch: tf.experimental.Optional, steps: tf.Tensor, counts: tf.Tensor
    ) -> tuple[Any, ...]:
        with tally.starting_from(counts):
            counts = tally.counts(model.test_step(batch.get_value()))
        return iterator.get_next_as_optional(), steps + 1, counts

    first = iterator.get_next_as_optional()
    _, steps, counts = tf.while_loop(
        lambda batch, *_: batch.has_value(),
        step,
        (first, tf.constant(0), tally.nothing()),
        (tf.type_spec_from_value(first), tf.TensorShape([]), _ANY_LENGTH),
        parallel_iterations=1,
    )
    return Outcome(steps, 0, 0, counts).packed()


def result_of(coordinator: Coordinator, value: RemoteValue) -> np.ndarray:
    try:
        return value.fetch()
    except tf.errors.OpError:
        # Either a step failed, and this raises its error; or the worker was lost with the result,
        # and this waits until another has done the step again.
        coordinator.join()
        return value.fetch()


def outcomes(
    coordinator: Coordinator,
    schedule: Callable[[int], RemoteValue],
    sizes: list[int],
    room: Callable[[int], int],
) -> Iterator[Outcome]:
    """Schedules runs of steps of these sizes, as there is `room` beside those under way.

    They are yielded as they end, so that a slow worker holds no other back.
    """
    ended: queue.SimpleQueue[RemoteValue] = queue.SimpleQueue()

    def watch(value: RemoteValue) -> None:
        with contextlib.suppress(Exception):  # `result_of` meets it again
            value.get()
        ended.put(value)

    waiting, under_way = iter(sizes), 0
    while True:
        for size in itertools.islice(waiting, room(under_way)):
            threading.Thread(target=watch, args=[schedule(size)], daemon=True).start()
            under_way += 1
        if not under_way:
            return
        yield Outcome.unpack(result_of(coordinator, ended.get()))
        under_way -= 1
