"""Scenarios of worker.py in which a call is refused, a step fails or a worker is lost."""

import os
import signal
import threading
import time

import compositions
import helpers
import keras
import numpy as np
import tensorflow as tf
import twins
from worker_setup import CHIEF, FOLDER, PATIENCE, STRATEGY, failure

import tf_sparse
from tf_sparse.cluster.workers import Workers


def fit_error(case):
    return failure(twins.fit, twins.build(case, STRATEGY), case)


def faults(case):
    """Only the last example, and so only the last worker, is bad. Training then goes on."""
    model = twins.build(case, STRATEGY)
    ids, labels = (column[: twins.BATCH].copy() for column in twins.data(case))
    before = twins.outcome(model, case)
    labels[-1] = np.inf
    model.fit(ids, labels, twins.BATCH, shuffle=False, verbose=0)
    ids[-1, -1] = 99
    error = failure(model.fit, ids, labels, twins.BATCH, shuffle=False, verbose=0)
    return error, before, twins.outcome(model, case), model.optimizer.dynamic_scale.numpy()


def differing(_):
    """Each time the workers' tables differ in one way, and at last in none."""

    def table(rows=40, width=2, **options):
        return tf_sparse.DistEmbedding(rows, width, **options)

    def collection(*names):
        return tf_sparse.DistEmbeddingCollection({name: tf_sparse.Table(9, 2) for name in names})

    layers = [
        lambda: table(40 if CHIEF else 48, partition="range"),
        lambda: table(width=2 if CHIEF else 3),
        lambda: table(partition="mod" if CHIEF else "range"),
        lambda: table(wire_dtype=None if CHIEF else "float16"),
        lambda: collection("a", "b" if CHIEF else "c"),
        lambda: collection("a", "b") if CHIEF else collection("a"),
        lambda: collection("a", "b") if CHIEF else collection("b", "a"),
    ]
    with STRATEGY.scope():
        return [failure(lambda make=make: make().build()) for make in layers]


def concurrent(_):
    """What cannot work is refused, and the cluster goes on."""
    with STRATEGY.scope():
        lookup = compositions.KINDS["plain"]()
    batches = tf.data.Dataset.from_tensor_slices(compositions.IDS)
    errors = [
        failure(lambda: list(batches.map(lookup, num_parallel_calls=4))),
        failure(tf.vectorized_map, lookup, tf.constant(compositions.IDS)),
    ]
    return errors, np.array(list(batches.map(lookup)))


def idle_after_a_failed_step(_):
    """A step that fails in the middle of an exchange must not look like one that waits."""
    with STRATEGY.scope():
        lookup = compositions.KINDS["plain"]()
    traced, watchdog = tf.function(lookup), Workers.of(STRATEGY).watchdog
    error = failure(traced, compositions.IDS + 5)
    watchdog.seconds = 1
    time.sleep(6)
    watchdog.seconds = PATIENCE
    return error, traced(compositions.IDS).numpy()


def terminated(_):
    """Only the worker that is not the chief gets the signal."""

    def strike(batch, logs):
        if batch == 5 and not CHIEF:
            os.kill(os.getpid(), signal.SIGTERM)

    with STRATEGY.scope():
        model = helpers.small_model(tf_sparse.SparseSGD())
    data = tf.data.Dataset.from_tensor_slices(helpers.examples()).batch(8).repeat()
    backup = tf_sparse.callbacks.BackupAndRestore(FOLDER / "terminated")
    striking = keras.callbacks.LambdaCallback(on_train_batch_end=strike)
    try:
        model.fit(
            data, steps_per_epoch=10**6, callbacks=[backup, striking], verbose=0, shuffle=False
        )
    except SystemExit as stop:
        return (
            stop.code,
            int(model.optimizer.iterations.numpy()),
            model.get_layer("table").get_table(),
        )


def backed_up(fate):
    """The worker that is not the chief dies, or falls silent, in the middle of a step."""

    def strike():
        if fate != "lives" and not CHIEF and model.optimizer.iterations.numpy() == 6:
            (FOLDER / "struck").write_text(str(time.time()))
            if fate == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(600)
        return np.float32(0)

    def wait_for_the_strike(watchdog):
        """Until then a busy machine may hold one worker back for longer than the timeout."""
        timeout, watchdog.seconds = watchdog.seconds, PATIENCE
        while not (FOLDER / "struck").exists():
            time.sleep(0.1)
        watchdog.seconds = timeout

    watchdog = Workers.of(STRATEGY).watchdog
    threading.Thread(target=wait_for_the_strike, args=[watchdog], daemon=True).start()

    class Loss(keras.losses.MeanSquaredError):
        def call(self, labels, predicted):
            with tf.control_dependencies([predicted]):
                nothing = tf.ensure_shape(tf.numpy_function(strike, [], tf.float32), [])
            return super().call(labels, predicted + nothing)

    model = twins.build("adam", STRATEGY)
    with STRATEGY.scope():
        model.compile(model.optimizer, Loss(reduction="sum"))
    history = twins.fit(
        model, "adam", callbacks=[tf_sparse.callbacks.BackupAndRestore(FOLDER / "backup")]
    )
    return twins.outcome(model, "adam"), history.epoch
