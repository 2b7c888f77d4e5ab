"""Retrieval, negatives and strings under each strategy. tests/programs/chief_fit.py has servers."""

import clusters
import numpy as np
import pytest
import searched
import shipped
import tensorflow as tf
from helpers import cpus, mirrored
from sampling import EVERY_CASE
from searched import KEYS, WIDTH, WORDS, vectors

import tf_sparse

STRATEGIES = {
    "mirrored": lambda: mirrored(3),
    "one device": lambda: tf.distribute.OneDeviceStrategy("CPU:1"),
    "central": lambda: tf.distribute.experimental.CentralStorageStrategy(cpus(2)),
}


@pytest.mark.parametrize("strategy", STRATEGIES if EVERY_CASE else ["mirrored", "one device"])
def test_in_one_process(strategy):
    searched.assert_right(searched.asked_in_a_step(strategy := STRATEGIES[strategy]()))
    searched.assert_negatives_expired(searched.trained(strategy))


def asked_eagerly(strategy):
    worker = strategy.cluster_resolver.task_id
    return {
        worker: tf.nest.map_structure(np.array, searched.answers(searched.tables(strategy), worker))
    }


def one_asks_badly(strategy):
    layer, is_bad = searched.tables(strategy), strategy.cluster_resolver.task_id == 1
    errors = []
    for call in (
        lambda: layer.top_k("keys", vectors(1, 0), tf.constant(1 - is_bad)),
        lambda: layer.rank("rows", vectors(1, 0), [1 + 99 * is_bad]),
        lambda: layer.contains("keys", [1]) if is_bad else layer.sample("keys", 1),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError) as caught:
            call()
        errors.append(caught.value.message)
    return errors, layer.contains("keys", KEYS[:2]).tolist()


def saved_and_shipped(strategy, folder):
    with strategy.scope():
        layer = tf_sparse.DynamicEmbedding(99, WIDTH, keep_strings=True)
        model = shipped.around(layer)
    layer.set_rows(WORDS[:9], vectors(9, 0))
    best = tf.function(lambda q: layer.top_k(q, 40)[0], [tf.TensorSpec([WIDTH])], autograph=False)
    tf_sparse.export(model, folder / "export", updatable=True, endpoints={"best": best})
    layer.set_rows(WORDS[9:], vectors(31, 0))
    tf_sparse.export_changes(model, folder / "1.npz")
    tf_sparse.save_checkpoint(model, folder / "checkpoint")


def on_a_worker(strategy, folder):
    saved_and_shipped(strategy, folder)
    return [
        f(strategy)
        for f in (searched.asked_in_a_step, asked_eagerly, one_asks_badly, searched.trained)
    ]


def test_across_workers(tmp_path):
    count = 3 if EVERY_CASE else 2
    (workers,) = clusters.on_workers(on_a_worker, count=count, arguments=[tmp_path]).values()
    in_steps, eagerly, refusals, trained = zip(*workers, strict=True)
    for found in in_steps, eagerly:
        searched.assert_right(
            {replica: answers for one in found for replica, answers in one.items()}
        )
    for (bad_k, bad_label, out_of_step), later in refusals:
        assert "`k` must be" in bad_k and "id 100" in bad_label and "not at the same" in out_of_step
        assert later == [True, True]
    for outcome in trained:
        searched.assert_negatives_expired(outcome)

    served = tf.saved_model.load(tmp_path / "export")
    served.signatures["update"](**np.load(tmp_path / "1.npz"))
    layer = tf_sparse.DynamicEmbedding(99, WIDTH, keep_strings=True)
    tf_sparse.load_checkpoint(shipped.around(layer), tmp_path / "checkpoint")
    best = served.best(vectors(1, 1)[0]).numpy()
    assert sorted(best) == sorted(WORDS)
    np.testing.assert_array_equal(layer.top_k(vectors(1, 1)[0], 40)[0], best)
