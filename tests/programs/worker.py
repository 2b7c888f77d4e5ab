"""One worker of a test cluster: `worker.py FOLDER SETUP SCENARIO...`. Pickles what it finds."""

import functools
import os
import pickle
import runpy
import signal
import sys
import threading
import time
from pathlib import Path

import collection_twins
import compositions
import compressed
import dynamic_twins
import exported
import helpers
import keras
import key_reference
import numpy as np
import row_cases
import tensorflow as tf
import thrift
import twins
import two_towers

import tf_sparse
from tf_sparse.cluster.workers import Workers

thrift.apply()
FOLDER, SETUP, *SCENARIOS = Path(sys.argv[1]), *sys.argv[2:]
PATIENCE = 120
TIMEOUT = 10 if SETUP == "impatient" else PATIENCE


class Subclass(tf_sparse.distribute.MultiWorkerMirroredStrategy):
    def reduce(self, *arguments, **options):
        return super().reduce(*arguments, **options)


def create_strategy():
    if SETUP == "subclass":
        return Subclass(timeout=PATIENCE)
    if SETUP == "tensorflow":
        return tf.distribute.MultiWorkerMirroredStrategy()
    if SETUP == "two_devices":
        # TensorFlow gives a worker several replicas only if they are GPUs.
        from tensorflow.python.distribute.collective_all_reduce_strategy import (
            CollectiveAllReduceExtended,
        )

        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        CollectiveAllReduceExtended._initialize_local_devices = lambda self, resolver, worker: (
            (f"{worker}/device:CPU:0", f"{worker}/device:CPU:1"),
            "CPU",
        )
    return tf_sparse.distribute.MultiWorkerMirroredStrategy(timeout=TIMEOUT)


STRATEGY = create_strategy()
CHIEF = STRATEGY.extended.should_checkpoint


def failure(action, *arguments, **options):
    try:
        action(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def calls(_):
    """Runs the functions that a test gave to `clusters.on_workers`."""
    functions, arguments = pickle.loads((FOLDER / "calls").read_bytes())
    names_in = functools.cache(runpy.run_path)
    return [names_in(path)[name](STRATEGY, *arguments) for path, name in functions]


def train(case):
    model = twins.build(case, STRATEGY)
    twins.fit(model, case)
    held = sum(shard.shape[0] for shard in model.get_layer("main").weights)
    return (
        twins.outcome(model, case),
        held,
        twins.evaluated(model, case),
    )


def many_tables(case):
    model = collection_twins.build(case, STRATEGY)
    collection_twins.fit(model, 2)
    return collection_twins.outcome(model)


def many_tables_in_files(case):
    """Goes on from the test's checkpoint, refuses bad input, and leaves another and an export."""
    model = collection_twins.build(case, STRATEGY)
    tf_sparse.load_checkpoint(model, FOLDER / "tables")
    collection_twins.fit(model, 1)
    error = failure(collection_twins.fit, model, 1, bad=True)
    tf_sparse.save_checkpoint(model, FOLDER / "tables")
    tf_sparse.export(model, FOLDER / "tables_export")
    return error


def collectives(case):
    """Returns those that a step needs. The ones that report an error are in branches."""
    model = collection_twins.build(case, STRATEGY)
    batch = tf.nest.map_structure(tf.constant, collection_twins.data())
    step = tf.function(lambda: STRATEGY.run(model.train_step, [batch]), autograph=False)
    ops = helpers.ops_of(step.get_concrete_function())
    return sorted(op for op in ops if op.startswith("Collective"))


def towers(optimizer):
    return two_towers.tables(two_towers.fit(two_towers.build(optimizer, STRATEGY)))


def unevenly(_):
    with STRATEGY.scope():
        optimizer = tf_sparse.SparseSGD(0.1, gradient_accumulation_steps=2)
        model = helpers.small_model(optimizer, num_shards=3)
    helpers.fit(model)
    return helpers.whole_weights(model)


def for_another_table(_):
    """One table's gradient is applied to another, whose rows have other owners."""
    with STRATEGY.scope():
        source, target = (
            tf_sparse.DistEmbedding(6, 1, "zeros", partition=p) for p in ("mod", "range")
        )
        source.build(), target.build()
        optimizer = tf_sparse.SparseSGD(1.0)
        optimizer.build(target.weights)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(source(tf.constant([1, 4, 4])))
        optimizer.apply(tape.gradient(loss, source.weights), target.weights)

    tf.function(lambda: STRATEGY.run(step), autograph=False)()
    return target.get_table()[:, 0].tolist()


def in_float64(_):
    with STRATEGY.scope():
        model = helpers.small_model(tf_sparse.SparseSGD(0.1), dtype="float64")
    helpers.fit(model)
    return helpers.whole_weights(model)


def compression(mode):
    return compressed.trajectory(STRATEGY, mode)


def poisoned(mode):
    return compressed.poisoned(STRATEGY, mode)


def wire(dtype):
    return compressed.rows_on_the_wire(STRATEGY, dtype)


def remainders(_):
    """Loads the test's checkpoint, takes a step, and resumes from a checkpoint of its own."""
    run, resumed = (compressed.Run(STRATEGY, compressed.MODES["top"]) for _ in range(2))
    tf_sparse.load_checkpoint(run.model, FOLDER / "remainders")
    run.step(lambda replica: compressed.gradients(replica, 4))
    tf_sparse.save_checkpoint(run.model, FOLDER / "remainders")
    tf_sparse.load_checkpoint(resumed.model, FOLDER / "remainders")
    return run.remainders(), resumed.remainders()


def custom_loop(case):
    return twins.custom_loop(case, STRATEGY)


def fit_error(case):
    return failure(twins.fit, twins.build(case, STRATEGY), case)


def steps_per_execution(case):
    model = twins.build(case, STRATEGY, steps_per_execution=3)
    twins.fit(model, case)
    return twins.outcome(model, case), twins.evaluated(model, case)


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


def files(case):
    """Goes on for one epoch from the test's checkpoint, and leaves another and an export."""
    model = twins.build(case, STRATEGY)
    found = {"damaged": failure(tf_sparse.load_checkpoint, model, FOLDER / "damaged")}
    found["after damaged"] = model.get_layer("main").get_table()
    tf_sparse.load_checkpoint(model, FOLDER / "checkpoint")
    twins.fit(model, case, 1)
    tf_sparse.save_checkpoint(model, FOLDER / "checkpoint")
    with STRATEGY.scope():
        tf_sparse.export(model, FOLDER / "export")
    own = FOLDER / f"own{os.getpid()}"
    found["refusals"] = [
        failure(model.save, f"{own}.keras"),
        failure(model.save_weights, f"{own}.weights.h5"),
        failure(tf.train.Checkpoint(model).write, own),
        failure(model.export, own),
        failure(tf.saved_model.save, model, own),
    ]
    found["unshared"] = failure(tf_sparse.save_checkpoint, model, own)
    model.load_weights(FOLDER / "whole.weights.h5")
    found["loaded"] = model.get_layer("main").get_table()
    model.get_layer("main").set_table(found["loaded"] * 2)
    found["doubled"] = model.get_layer("main").get_table()
    return found


def composed(kind):
    return compositions.one_step(kind, "cond in a loop", STRATEGY)[:2]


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


def replicated_start(_):
    def initializer(shape, dtype=None):
        return np.random.default_rng().normal(size=shape)

    with STRATEGY.scope():
        tables = {"a": tf_sparse.Table(5, 2, initializer, sharding="replicated")}
        layer = tf_sparse.DistEmbeddingCollection(tables)
        layer.build()
    return np.array(layer.weights[0].numpy())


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


def unequal(lengths):
    """Each worker has its own number of batches of two. Returns the table and the losses."""
    own = int(lengths.split(",")[0 if CHIEF else 1])
    with STRATEGY.scope():
        lookup = compositions.KINDS["plain"]()
        model = keras.Sequential([keras.Input((), dtype="int64"), lookup])
        model.compile(tf_sparse.SparseSGD(1.0), lambda _, rows: 4 * tf.reduce_sum(rows, 1))
    ids = np.arange(2 * own) + (0 if CHIEF else 1)
    data = tf.data.Dataset.from_tensor_slices((ids, np.zeros(len(ids)))).batch(2)
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    distributed = STRATEGY.distribute_datasets_from_function(lambda _: data)
    losses = model.fit(distributed, epochs=2, verbose=0, shuffle=False).history["loss"]
    table = lookup.rows()
    return table, [*losses, model.evaluate(data.with_options(options), verbose=0)]


def rows(kind):
    with STRATEGY.scope():
        model = row_cases.model_with(kind)
    found = row_cases.exercise(model)
    return found, failure(row_cases.call, model, "set_rows", [int(CHIEF)], np.ones((1, 4)))


def dynamic(optimizer):
    model = dynamic_twins.build(dynamic_twins.OPTIMIZERS[optimizer], STRATEGY)
    return dynamic_twins.outcome(dynamic_twins.fit(model))


def dynamic_files(_):
    """Goes on from the test's checkpoint, refuses a batch, and leaves another and an export."""
    model = dynamic_twins.churning(STRATEGY)
    tf_sparse.load_checkpoint(model, FOLDER / "dynamic")
    dynamic_twins.train_on(model, 1)
    crowd = np.array([key for key in range(200) if key_reference.owner(key, 2)])
    crowd, ones = np.stack([crowd, crowd, crowd, 0 * crowd], 1), np.ones((len(crowd), 4), "float32")
    errors = [
        failure(model.fit, crowd, ones[:, :1], len(crowd), verbose=0),
        failure(model.get_layer("bags").set_rows, crowd[:, 0], ones),
        failure(model.save_weights, FOLDER / f"{os.getpid()}.weights.h5"),
    ]
    tf_sparse.save_checkpoint(model, FOLDER / "dynamic")
    tf_sparse.export(model, FOLDER / "dynamic_export")
    return dynamic_twins.contents(model), errors


def ships(_):
    exported.ship_for_two_days(exported.changing(STRATEGY), FOLDER / "shipped")


def keeps_checkpoints(_):
    model = twins.build("sgd", STRATEGY)
    stock = keras.callbacks.ModelCheckpoint(FOLDER / "stock.keras")
    error = (
        failure(twins.fit, model, "sgd", callbacks=[stock]),
        int(model.optimizer.iterations.numpy()),
    )
    keeper = tf_sparse.callbacks.ModelCheckpoint(FOLDER / "run", "loss", max_to_keep=1)
    twins.fit(model, "sgd", callbacks=[keeper])
    return error, keeper.latest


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


results = {}
for scenario in SCENARIOS:
    name, argument = scenario.split(":")
    results[scenario] = globals()[name](argument)
resolver = STRATEGY.cluster_resolver
(FOLDER / f"{resolver.task_type}{resolver.task_id}.pickle").write_bytes(pickle.dumps(results))
