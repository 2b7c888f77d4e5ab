import pytest
import tensorflow as tf

from tf_sparse.compat.tf import datasets

probes = pytest.mark.probes
Dataset = tf.data.Dataset


@probes("stages", "is_shard")
def test_each_stage_is_listed_once():
    source = Dataset.range(4)
    shard = source.shard(2, 0)
    both = Dataset.zip(source, shard)
    assert sorted(map(id, datasets.stages(both))) == sorted(map(id, [source, shard, both]))
    assert list(map(datasets.is_shard, [source, shard, both])) == [False, True, False]


@probes("is_opaque")
def test_a_function_hides_the_stages_of_its_result():
    returned = tf.function(lambda: Dataset.range(4).shard(2, 0), autograph=False)()
    assert datasets.is_opaque(returned) and len(datasets.stages(returned)) == 1
    assert not datasets.is_opaque(Dataset.range(4))


@probes("seeds_of")
@pytest.mark.parametrize("make", [lambda seed: Dataset.range(4).shuffle(4, seed), Dataset.random])
def test_a_stage_without_a_seed_has_zeros(make):
    tf.random.set_seed(None)
    assert datasets.seeds_of(make(None)) == (0, 0)
    assert datasets.seeds_of(make(7))[1] == 7
    assert datasets.seeds_of(Dataset.range(4)) is None


@probes("functions_of")
def test_the_function_of_a_map_is_found():
    square = tf.autograph.experimental.do_not_convert(lambda x: tf.square(x))
    (function,) = datasets.functions_of(Dataset.range(4).map(square))
    assert "Square" in [op.type for op in function.graph.get_operations()]
    assert list(datasets.functions_of(Dataset.range(4))) == []
