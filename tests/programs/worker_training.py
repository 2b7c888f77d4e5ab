"""Scenarios of worker.py that train or read tables, for a test to compare with one process."""

import collection_twins
import compositions
import dynamic_twins
import fused_twins
import helpers
import keras
import numpy as np
import own_twins
import row_cases
import tensorflow as tf
import twins
import two_towers
from worker_setup import CHIEF, FOLDER, STRATEGY, failure

import tf_sparse


def train(case):
    model = twins.build(case, STRATEGY)
    twins.fit(model, case)
    held = sum(shard.shape[0] for shard in model.get_layer("main").weights)
    return (
        twins.outcome(model, case),
        held,
        twins.evaluated(model, case),
    )


def steps_per_execution(case):
    model = twins.build(case, STRATEGY, steps_per_execution=3)
    twins.fit(model, case)
    return twins.outcome(model, case), twins.evaluated(model, case)


def custom_loop(case):
    return twins.custom_loop(case, STRATEGY)


def many_tables(case):
    model = collection_twins.build(case, STRATEGY)
    collection_twins.fit(model, 2)
    return collection_twins.outcome(model)


def fused(_):
    return fused_twins.trained(fused_twins.build(STRATEGY))


def own_optimizers(kind):
    """Trains for two steps, and saves for one process to take the third."""
    heads = {
        "stock": lambda: keras.optimizers.Adam(0.1),
        "skipping": lambda: tf_sparse.SparseAdam(0.1, skip_non_finite=True),
    }
    model = own_twins.fit(own_twins.build(heads[kind], STRATEGY), 2)
    if kind == "skipping":
        (ids,), (labels,) = own_twins.batches(1)
        labels[-1] = np.nan  # on the last worker alone
        model.fit(ids, labels, own_twins.BATCH, shuffle=False, verbose=0)
    tf_sparse.save_checkpoint(model, FOLDER / kind)
    return own_twins.outcome(model), FOLDER / kind


def collectives(case):
    """Returns the collective ops of a step, without those in branches, which report errors."""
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


def composed(kind):
    return compositions.one_step(kind, "cond in a loop", STRATEGY)[:2]


def unequal(lengths):
    """The workers have different numbers of batches of two. Returns the table and the losses."""
    batches = int(lengths.split(",")[0 if CHIEF else 1])
    with STRATEGY.scope():
        lookup = compositions.KINDS["plain"]()
        model = keras.Sequential([keras.Input((), dtype="int64"), lookup])
        model.compile(tf_sparse.SparseSGD(1.0), lambda _, rows: 4 * tf.reduce_sum(rows, 1))
    ids = np.arange(2 * batches) + (0 if CHIEF else 1)
    data = tf.data.Dataset.from_tensor_slices((ids, np.zeros(len(ids)))).batch(2)
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    distributed = STRATEGY.distribute_datasets_from_function(lambda _: data)
    losses = model.fit(distributed, epochs=2, verbose=0, shuffle=False).history["loss"]
    table = lookup.rows()
    return table, [*losses, model.evaluate(data.with_options(options), verbose=0)]


def dynamic(optimizer):
    model = dynamic_twins.build(dynamic_twins.OPTIMIZERS[optimizer], STRATEGY)
    return dynamic_twins.outcome(dynamic_twins.fit(model))


def replicated_start(_):
    def initializer(shape, dtype=None):
        return np.random.default_rng().normal(size=shape)

    with STRATEGY.scope():
        tables = {"a": tf_sparse.Table(5, 2, initializer, sharding="replicated")}
        layer = tf_sparse.DistEmbeddingCollection(tables)
        layer.build()
    return np.array(layer.weights[0].numpy())


def rows(kind):
    with STRATEGY.scope():
        model = row_cases.model_with(kind)
    found = row_cases.exercise(model)
    return found, failure(row_cases.call, model, "set_rows", [int(CHIEF)], np.ones((1, 4)))
