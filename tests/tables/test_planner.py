import hypothesis
import hypothesis.strategies as st
import numpy as np
import tensorflow as tf

from tf_sparse.tables.layout import Layout
from tf_sparse.tables.partition import Partition
from tf_sparse.tables.planner import Demand, Plan, section_of

SHARDINGS = ["auto", "replicated", "whole", "rows"]


def plan_of(rows, devices, shardings=None, scheme="mod"):
    shardings = shardings or {}
    requests = {
        name: Demand(shardings.get(name, "auto"), Partition.create(count, devices, scheme), 64, 4)
        for name, count in rows.items()
    }
    return Plan(requests, devices)


def test_plan_follows_sizes_and_prints():
    rows = {"days": 7, "shops": 40_960, "cities": 20_480, "users": 4_096_000, "pinned": 8}
    assert str(plan_of(rows, 2, {"pinned": "whole"})).splitlines() == [
        "table        rows  width       MiB  sharding    devices",
        "cities     20,480     64      5.00  whole       1",
        "days            7     64      0.00  replicated  all",
        "pinned          8     64      0.00  whole       1",
        "shops      40,960     64     10.00  whole       0",
        "users   4,096,000     64  1,000.00  rows        all",
        "MiB by device: 510.00, 505.00",
    ]
    assert {placement.sharding for placement in plan_of(rows, 1).values()} == {"whole"}


@hypothesis.given(st.lists(st.floats(3.1, 8), min_size=1, max_size=60), st.integers(2, 16))
def test_memory_is_balanced(exponents, devices):
    loads = plan_of({str(i): int(10**e) for i, e in enumerate(exponents)}, devices).loads()
    assert sum(loads) == 256 * sum(int(10**e) for e in exponents)
    assert max(loads) <= 1.15 * np.mean(loads)


@hypothesis.given(
    st.lists(st.tuples(st.integers(1, 9), st.sampled_from(SHARDINGS)), min_size=1, max_size=5),
    st.integers(1, 4),
    st.sampled_from(["mod", "range"]),
)
def test_every_way_to_find_a_row_agrees(tables, devices, scheme):
    rows, shardings = ({str(i): table[k] for i, table in enumerate(tables)} for k in (0, 1))
    plan = plan_of(rows, devices, shardings, scheme)
    layout = Layout([section_of(plan, name) for name in plan])
    table_of = np.repeat(np.arange(len(rows)), list(rows.values()))
    shards = [np.full(layout.size_of(shard), -1) for shard in range(layout.shards)]
    for index, shard in enumerate(shards):
        for local, places in layout.overlap(index, range(layout.rows)):
            shard[local.start : local.stop : local.step] = np.arange(layout.rows)[places]
        assert len(set(shard)) == len(shard) and np.all(shard >= 0)
        assert list(layout.section_of(index, tf.range(len(shard)))) == list(table_of[shard])
        assert list(shard[: layout.copied_rows]) == list(shards[0][: layout.copied_rows])
    places = layout.locate(tf.range(layout.rows, dtype=tf.int64), reader=devices - 1)
    found = [shards[shard][local] for shard, local in np.stack(places, 1)]
    assert found == list(range(layout.rows))
