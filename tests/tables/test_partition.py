import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tf_sparse.tables.layout import Layout, Section
from tf_sparse.tables.partition import Partition, overlap


@st.composite
def partitions(draw):
    rows = draw(st.integers(1, 40))
    scheme = draw(
        st.sampled_from(["mod", "range"]) | st.lists(st.integers(0, rows), max_size=5).map(sorted)
    )
    return Partition.create(
        rows, draw(st.integers(1, 9)) if isinstance(scheme, str) else None, scheme
    )


@given(partitions(), st.integers(0, 40), st.integers(0, 40), st.integers(1, 7))
def test_every_row_has_one_place_and_all_views_agree(partition, start, length, step):
    held = [list(partition.rows_of(shard)) for shard in range(partition.shards)]
    everything = list(range(partition.rows))
    assert sorted(row for rows in held for row in rows) == everything
    shards, numbers = map(
        np.array, Layout([Section(partition)]).locate(tf.range(partition.rows, dtype=tf.int64))
    )
    assert [
        held[shard][number] for shard, number in zip(shards, numbers, strict=True)
    ] == everything

    asked = range(partition.rows)[start : start + length : step]
    window = list(asked)
    for shard, rows in enumerate(held):
        local, within = overlap(partition.rows_of(shard), asked)
        assert [rows[i] for i in local] == window[within] == [r for r in rows if r in window]


def test_range_shards_differ_by_at_most_one_row():
    assert Partition.create(10, 4, "range").boundaries == (0, 3, 6, 8, 10)
