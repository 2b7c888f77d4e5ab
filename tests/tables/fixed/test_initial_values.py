import numpy as np
import pytest
from keras import initializers

from tf_sparse import DistEmbedding
from tf_sparse.tables.fixed import initializer as initializers_module

SHAPE = (9001, 70)  # three blocks, the last one partial
RANDOM = [
    initializers.RandomUniform(-1, 3, seed=1),
    initializers.RandomNormal(2, 3, seed=1),
    initializers.TruncatedNormal(1, 2, seed=1),
    initializers.GlorotUniform(1),
    initializers.HeNormal(1),
    initializers.VarianceScaling(3, "fan_out", "untruncated_normal", seed=1),
]


def table(initializer, shape=SHAPE, **options):
    return DistEmbedding(*shape, initializer, **options).get_table()


@pytest.mark.parametrize("initializer", RANDOM, ids=lambda i: type(i).__name__)
def test_one_table_at_any_sharding_with_the_distribution_of_keras(initializer):
    whole = table(initializer)
    np.testing.assert_array_equal(table(initializer, num_shards=7), whole)
    np.testing.assert_array_equal(table(initializer, partition=[5, 4000]), whole)
    assert len(np.unique(whole, axis=0)) == len(whole)
    stock, quantiles = np.asarray(initializer(SHAPE)), [0.01, 0.2, 0.5, 0.8, 0.99]
    np.testing.assert_allclose(
        np.quantile(whole, quantiles), np.quantile(stock, quantiles), atol=0.03 * stock.std()
    )


def test_tables_differ_without_a_seed():
    assert not np.array_equal(table("uniform", (5, 2)), table("uniform", (5, 2)))


@pytest.mark.parametrize(
    "initializer",
    [
        initializers.Ones(),
        initializers.Constant(0.3),
        initializers.Orthogonal(seed=1),
        initializers.Identity(),
    ],
)
def test_other_initializers_give_what_keras_gives(initializer):
    np.testing.assert_array_equal(table(initializer, (9, 4), num_shards=2), initializer((9, 4)))


def test_whole_table_initializer_warns_when_large(monkeypatch):
    monkeypatch.setattr(initializers_module, "_LARGE_BYTES", 100)
    with pytest.warns(UserWarning, match="once on the whole table"):
        table(lambda shape, dtype: np.ones(shape), (9, 4))
