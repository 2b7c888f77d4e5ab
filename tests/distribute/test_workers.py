"""Two workers that differ: in what they differentiate, in how they shuffle, or by running out."""

import clusters
import idle_models
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse

COUNT = 24


def index_of(strategy):
    return strategy.cluster_resolver.task_id


def gradients(strategy, _):
    """Returns each case's first rows, or else its error and whether anything was written."""
    worker = index_of(strategy)
    with strategy.scope():
        tables = [tf_sparse.DistEmbedding(16, 1, "zeros") for _ in range(2)]
        for table in tables:
            table.build()
        weights = [weight for table in tables for weight in table.weights]
        optimizer = tf_sparse.SparseSGD(1.0)
        optimizer.build(weights)

    def run(*updates, second=(0, [4, 5]), traced=True, scale=None):
        """Each update takes the first lookup or the second, which is a table and its ids."""

        def step():
            with tf.GradientTape(persistent=True) as tape:
                asked = filter(None, [(0, [0, 1]), second])
                rows = [tables[t](tf.constant(ids) + 2 * worker) for t, ids in asked]
                losses = [-tf.reduce_sum(rows[lookup]) for lookup in updates]
            for loss in losses:
                found = zip(tape.gradient(loss, weights), weights, strict=True)
                found = [(g, weight) for g, weight in found if g is not None]
                if scale:
                    found = [(tf.IndexedSlices(g.values * scale, g.indices), w) for g, w in found]
                optimizer.apply_gradients(found)

        tables[0].set_table(np.zeros([16, 1]))
        try:
            (tf.function(strategy.run, autograph=False) if traced else strategy.run)(step)
        except tf.errors.InvalidArgumentError as error:
            return error.message, any(table.get_table().any() for table in tables)
        return tables[0].get_table()[:8, 0].tolist()

    return {
        "another lookup": run(worker),
        "another table, with more ids": run(worker, second=(1, [0, 1, 2, 3, 4, 5])),
        "another order": run(worker, 1 - worker),
        "a changed gradient": run(0, second=None, scale=2.0 * worker),
        "eagerly": run(0, second=None, traced=bool(worker)),
        "alike": run(0, 1, 1),
    }


def orders(strategy, folder):
    """Returns the examples that this worker gets in two epochs of each dataset."""
    worker, data = index_of(strategy), tf.data.Dataset
    numbers, pattern = data.range(COUNT), str(folder / "*.txt")
    shuffled = numbers.shuffle(COUNT)
    names = tf.constant([str(number) for number in range(COUNT)])
    vocabulary = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(names, tf.range(COUNT)), -1
    )
    generated = data.from_generator(lambda: range(COUNT), tf.int64, [])
    whole = {
        "shuffle": shuffled,
        "other seeds": numbers.shuffle(COUNT, seed=worker),
        "generator": generated.cache().shuffle(COUNT),
        "vocabulary": data.from_tensor_slices(names).shuffle(COUNT).map(vocabulary.lookup),
        "files read whole": data.list_files(pattern).map(tf.io.read_file).map(tf.strings.to_number),
        "files dealt out": tf.data.TextLineDataset(data.list_files(pattern))
        .map(tf.strings.to_number)
        .shuffle(COUNT),
        "sample": data.sample_from_datasets([numbers.take(10), numbers.skip(10)]),
        "in a function": data.range(2).flat_map(lambda i: numbers.shard(2, i).shuffle(COUNT)),
        "captured": data.range(1).flat_map(lambda _: shuffled),
        "tensor": data.from_tensors(tf.range(COUNT)).map(tf.random.shuffle).unbatch(),
    }
    options = tf.data.Options()
    options.autotune.enabled = False
    spread = {
        name: strategy.experimental_distribute_dataset(dataset.batch(COUNT).with_options(options))
        for name, dataset in whole.items()
    }
    spread["shard"] = strategy.distribute_datasets_from_function(
        lambda _: shuffled.shard(2, worker).batch(COUNT).with_options(options)
    )

    def epoch(dataset):
        parts = [strategy.experimental_local_results(batch)[0] for batch in dataset]
        return [int(number) for part in parts for number in part.numpy()]

    found = {name: [epoch(dataset), epoch(dataset)] for name, dataset in spread.items()}
    offset = tf.Variable(0, dtype=tf.int64)
    with pytest.raises(ValueError, match=r"variables it reads.*`shuffle`"):
        strategy.experimental_distribute_dataset(shuffled.map(lambda i: i + offset).batch(4))
    strategy.experimental_distribute_dataset(
        numbers.shuffle(COUNT, seed=1).map(lambda i: i + offset).batch(4)
    )
    return found


def idling(strategy, _):
    """The second worker has one batch fewer."""
    worker = index_of(strategy)
    data = idle_models.batches([0, 1, 2, 3] if worker == 0 else [4, 5], 2)
    return idle_models.outcome(strategy, strategy.distribute_datasets_from_function(lambda _: data))


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for number in range(COUNT):
        (folder / f"{number}.txt").write_text(str(number))
    return clusters.on_workers(gradients, orders, idling, arguments=(folder,))


def test_workers_may_differentiate_other_lookups_but_not_other_tables(found):
    """Worker 0 looks up [0, 1] and [4, 5], and worker 1 looks up [2, 3] and [6, 7]."""
    for cases in map(dict, found[gradients]):
        message, has_written = cases.pop("another table, with more ids")
        assert "not at the same lookup or update" in message and not has_written
        assert cases == {
            "another lookup": [1, 1, 0, 0, 0, 0, 1, 1],
            "another order": [1] * 8,
            "a changed gradient": [1, 1, 2, 2, 0, 0, 0, 0],
            "eagerly": [1, 1, 1, 1, 0, 0, 0, 0],
            "alike": [1, 1, 1, 1, 2, 2, 2, 2],
        }


def test_each_example_comes_once_in_an_epoch(found):
    first, second = found[orders]
    for name in first:
        for ours, theirs in zip(first[name], second[name], strict=True):
            assert sorted(ours + theirs) == list(range(COUNT)), name
        assert first[name][0] != sorted(first[name][0]), name
    assert first["shuffle"][0] != first["shuffle"][1]


def test_a_worker_that_has_run_out_spoils_nothing(found):
    for outcome in found[idling]:
        idle_models.assert_sound(outcome, [[[0, 1], [4, 5]], [[2, 3]]])
