"""Keras's patterns of variable names, where they name a table of a collection."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_sparse import DistEmbeddingCollection, DynamicTable, SparseSGD, Table


def collection(kind=Table, wide_width=2, **options):
    tables = {"wide": kind(9, wide_width, "ones", **options), "deep": kind(9, 2, "ones", **options)}
    layer = DistEmbeddingCollection(tables, name="tables")
    layer.build()
    return layer


def after_a_step(layer, optimizer, xla=False):
    """Returns one value of each table, which had a gradient of 2."""

    def step():
        with tf.GradientTape() as tape:
            found = layer({"wide": [1, 1, 2], "deep": [1, 1, 2]}, training=True)
            loss = sum(map(tf.reduce_sum, found.values()))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    (tf.function(step, jit_compile=True) if xla else step)()
    return [layer.get_rows(name, [1])[0, 0] for name in ("wide", "deep")]


@pytest.mark.parametrize(
    ("options", "xla"),
    [
        ({}, True),
        ({"num_shards": 2}, False),
        ({"kind": DynamicTable}, False),
        ({"wide_width": 1}, False),
    ],
)
def test_a_table_is_excluded_from_weight_decay_by_its_name(options, xla):
    optimizer = SparseSGD(0.25, weight_decay=1.0)
    optimizer.exclude_from_weight_decay(var_names=["bias", "wide"])
    assert after_a_step(collection(**options), optimizer, xla) == [0.5, 0.25]


def test_a_stock_optimizer_refuses_such_an_exclusion():
    optimizer = keras.optimizers.SGD(0.25, weight_decay=1.0)
    optimizer.exclude_from_weight_decay(var_names=["wide"])
    with pytest.raises(ValueError, match=r"names the tables \['wide'\], but SGD sees only"):
        after_a_step(collection(), optimizer)


def mapped(pattern, default=SparseSGD):
    mapping = keras.optimizers.OptimizerMap(default(0.25), {pattern: SparseSGD(0.5)})
    return keras.optimizers.MultiOptimizer(mapping)


@pytest.mark.parametrize("default", [SparseSGD, keras.optimizers.SGD])
def test_a_map_that_would_split_a_stack_is_refused(default):
    layer = collection()
    with pytest.raises(ValueError, match=r"also holds \['deep'\], so move \['wide'\]"):
        after_a_step(layer, mapped(".*wide.*", default))
    np.testing.assert_array_equal(layer.get_table("wide"), 1)


def test_a_map_that_names_a_whole_stack_is_told_the_pattern_that_works():
    with pytest.raises(ValueError, match="Use the pattern") as caught:
        after_a_step(collection(wide_width=1, num_shards=2), mapped("tables/wide.*"))
    pattern = str(caught.value).split("Use the pattern '")[1].split("'")[0]
    assert after_a_step(collection(wide_width=1, num_shards=2), mapped(pattern)) == [0, 0.5]
