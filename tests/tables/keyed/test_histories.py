"""Long random histories, held to tests/support/key_reference.py."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from dynamic_twins import step
from key_reference import Reference
from sampling import also_in_ci

import tf_sparse
from tf_sparse.cluster.processes import Processes

pytestmark = pytest.mark.filterwarnings("ignore:.* is full")


class Run:
    """A held key's row is minus its occurrences since it was admitted."""

    def __init__(self, capacity, shards, **rules):
        self.layer = tf_sparse.DynamicEmbedding(capacity, 2, "zeros", num_shards=shards, **rules)
        self.model = keras.Sequential([keras.Input((), dtype="int64"), self.layer])
        self.model.compile(tf_sparse.SparseSGD(1.0))
        self.model.optimizer.build(self.model.trainable_weights)
        self.update = tf.function(
            lambda keys: step(self.layer, self.model.optimizer, keys),
            input_signature=[tf.TensorSpec([None], tf.int64)],
        )

    def limits(self):
        return self.layer.weights[0].storage.span(0).all_statistics(Processes()).limits

    def assert_same(self, reference):
        keys = sorted(reference.held)
        assert (self.layer.keys().tolist(), self.layer.stats()) == (keys, reference.stats())
        assert self.layer.get_rows(keys)[:, 0].tolist() == [-reference.applied[k] for k in keys]


def move(run, other, folder, through_keras):
    if through_keras:
        run.model.save_weights(folder / "model.weights.h5")
        other.model.load_weights(folder / "model.weights.h5")
    else:
        tf_sparse.save_checkpoint(run.model, folder)
        tf_sparse.load_checkpoint(other.model, folder)


@pytest.mark.parametrize(
    ("min_count", "ttl", "eviction", "ttl_unit"),
    [
        (1, None, "lru", "updates"),
        (1, 7, "lfu", "updates"),
        (3, 12, "lru", "updates"),
        (1, 1, "lru", "periods"),
        (2, 4, "lfu", "periods"),
        *also_in_ci((2, None, "lfu", "updates"), (5, None, "lru", "updates")),
    ],
)
def test_admission_ttl_and_eviction(tmp_path, min_count, ttl, eviction, ttl_unit):
    random = np.random.default_rng([min_count, ttl or 0])
    rules = {"min_count": min_count, "ttl": ttl, "eviction": eviction, "ttl_unit": ttl_unit}
    capacity = 40
    run = Run(capacity, 1, **rules)
    reference, refusals = Reference([capacity], **rules), 0
    for number in range(1, 401):
        size = random.choice([0, 5, 25, 60, 200], p=[0.1, 0.4, 0.3, 0.17, 0.03])
        keys = ((random.zipf(1.3, size) % 150 + number // 20) * -(7**20)).tolist()
        if reference.fits(keys):
            reference.update(keys)
            run.update(keys)
        else:
            refusals += 1
            with pytest.raises(tf.errors.InvalidArgumentError, match="Raise its `capacity`"):
                run.update(keys)
        if number % 23 == 0:
            assert run.layer.reset_rows([*keys[:4], 1]) == reference.drop([*keys[:4], 1])
        while ttl_unit == "periods" and random.random() < 0.25:  # so some have no update
            assert run.layer.next_period() == reference.next_period()
        if number % 80 == 0:
            capacity += random.choice([0, 0, 7])
            before, run = run, Run(capacity, int(random.integers(1, 4)), **rules)
            move(before, run, tmp_path, through_keras=number % 160)
            held, reference.limits = len(reference.held), run.limits()
            reference.trim()
            assert sum(reference.limits) == capacity and len(reference.held) == held
        if number % 4 == 0:
            run.assert_same(reference)
    assert refusals and reference.tallies["evicted"] and (reference.tallies["expired"] or not ttl)
