"""Ids in the containers that people have them in."""

import collections
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tf_sparse import DistEmbedding, DistEmbeddingCollection, DynamicEmbedding, DynamicTable

CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "generator": lambda ids: (id for id in ids),
    "dict keys": lambda ids: dict.fromkeys(ids).keys(),
    "deque": collections.deque,
    "objects": lambda ids: np.array(ids, object),
    "series": lambda ids: pd.Series(ids, dtype=object),
    "nested": lambda ids: [(id,) for id in ids],
    "column of lists": lambda ids: pd.Series([[id] for id in ids]),
}
every_container = pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)


@every_container
def test_every_container_keeps_keys_apart(container):
    for keys, tensor in [
        ([b"a\0", b"a", b"\0"], tf.constant([b"a\0", b"a", b"\0"])),
        (["é\0", "é", b"x"], tf.constant(["é\0", "é", "x"])),
        ([2**64 - 2, 2**62 + 1, -5], tf.constant([-2, 2**62 + 1, -5], tf.int64)),
    ]:
        layer = DynamicEmbedding(9, 1)
        layer.set_rows(tensor, [[1], [2], [3]])
        assert np.ravel(layer(container(keys))).tolist() == [1, 2, 3]


@every_container
def test_every_container_serves_a_fixed_table(container):
    layer = DistEmbedding(3, 1, weights=[[5], [6], [7]])
    assert np.ravel(layer(container([2, 0]))).tolist() == [7, 5]


def test_buffers_and_scalar_tensors_are_keys():
    layer = DynamicEmbedding(9, 1)
    layer.set_rows(tf.constant([b"ab\0"]), [[1]])
    keys = [bytearray(b"ab\0"), memoryview(b"ab\0"), tf.constant(b"ab\0")]
    assert layer(keys).numpy().tolist() == [[1]] * 3
    assert layer(tf.constant(b"ab\0").numpy()).numpy().tolist() == [1]


def test_one_long_key_does_not_pad_the_others():
    keys = [*map(str, range(2000)), "x" * 20_000]  # 153 MiB when padded
    layer, collection = DynamicEmbedding(9, 1), DistEmbeddingCollection({"a": DynamicTable(9, 1)})
    layer(["a"]), collection({"a": ["a"]})
    tracemalloc.start()
    try:
        layer(keys), layer([tuple(keys)]), collection({"a": keys})
        with pytest.raises(TypeError, match="all strings"):
            layer([1, *keys])
        with pytest.raises(TypeError, match="ids must be integers"):
            DistEmbedding(3, 1)(keys)
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({1, 2}, TypeError, "a set has no order"),
        (["a", None], TypeError, "Received: NoneType and str"),
        (pd.Series(["a", None]), TypeError, "missing value"),
        ([-1, 2**64], TypeError, "fit in 64 bits"),
        (np.array(["2024-01-01"], "datetime64[ns]"), TypeError, "Received: datetime64"),
        ([["a"], "b"], ValueError, "differ in length"),
        ([np.float32([2**24 + 1])], tf.errors.InvalidArgumentError, r"below 2\^24"),
    ],
)
def test_what_cannot_be_keys(keys, error, message):
    with pytest.raises(error, match=message):
        DynamicEmbedding(9, 1)(keys)
