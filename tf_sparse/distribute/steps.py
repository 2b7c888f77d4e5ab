"""What the workers of a parameter-server cluster run, and how the chief hands it out."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.distribute.push_rules import Answer
from tf_sparse.distribute.tally import Tally
from tf_sparse.ops import checks

_ANY_LENGTH = tf.TensorShape([None])


def train_on(model: keras.Model, pushes: Any, tally: Tally, batch: Any, retries: bool) -> tf.Tensor:
    """Returns the rejections, the accepted push's staleness, and then its counts."""

    def attempt() -> tuple[tf.Tensor, tf.Tensor]:
        version, answers = pushes.version(), []

        def push(updates: Any) -> None:
            answers.append(pushes.push(updates, version))

        # No weight is read before the version, so none is older than it.
        with (
            tf.control_dependencies([version]),
            tally.starting_from(tally.nothing()),
            model.optimizer._handing_updates_to(push),
        ):
            counts = tally.counts(model.train_step(batch))
        answer = _only(answers)
        return answer.accepted, tf.concat([[tf.cast(answer.staleness, tf.float64)], counts], 0)

    if not retries:
        return tf.concat([tf.zeros([1], tf.float64), attempt()[1]], 0)
    rejections, _, result = tf.while_loop(
        lambda _, accepted, __: ~accepted,
        lambda rejections, *_: (rejections + 1, *attempt()),
        (tf.constant([-1], tf.float64), tf.constant(False), tf.zeros([0], tf.float64)),
        (tf.TensorShape([1]), tf.TensorShape([]), _ANY_LENGTH),
        parallel_iterations=1,
    )
    return tf.concat([rejections, result], 0)


def _only(answers: list[Answer]) -> Answer:
    if len(answers) != 1:
        raise ValueError(
            "Under ParameterServerTrainer, `train_step` must apply gradients with the model's "
            f"optimizer once, but it did so {len(answers)} times."
        )
    return answers[0]


def test_on(model: keras.Model, tally: Tally, dataset: tf.data.Dataset) -> tf.Tensor:
    """Returns the counts of all the batches."""
    endless = tf.equal(dataset.cardinality(), tf.data.INFINITE_CARDINALITY)
    advice = "The data to evaluate on never ends. Pass `steps`, or `validation_steps` to `fit`."
    with tf.control_dependencies(checks.enforce([checks.Check(~endless, lambda: [advice])])):
        iterator = iter(dataset)

    def step(batch: Any, counts: tf.Tensor) -> tuple[Any, tf.Tensor]:
        with tally.starting_from(counts):
            counts = tally.counts(model.test_step(batch.get_value()))
        return iterator.get_next_as_optional(), counts

    first = iterator.get_next_as_optional()
    return tf.while_loop(
        lambda batch, _: batch.has_value(),
        step,
        (first, tally.nothing()),
        (tf.type_spec_from_value(first), _ANY_LENGTH),
        parallel_iterations=1,
    )[1]


def result_of(coordinator: Any, value: Any) -> np.ndarray:
    try:
        return value.fetch()
    except tf.errors.OpError:
        # Either a step failed, and this raises its error; or the worker was lost with the result,
        # and this waits until another has done the step again.
        coordinator.join()
        return value.fetch()


def results(
    coordinator: Any, schedule: Callable[[], Any], wanted: Callable[[int, int], int]
) -> Iterator[np.ndarray]:
    """Schedules as many steps as are `wanted`, given how many are done and under way."""
    under_way: collections.deque[Any] = collections.deque()
    done = 0
    while True:
        under_way.extend(schedule() for _ in range(wanted(done, len(under_way))))
        if not under_way:
            return
        yield result_of(coordinator, under_way.popleft())
        done += 1
