"""A model under `TableMonitor`, and the figures that plain dictionaries give for it."""

import collections
import csv
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from key_reference import Reference, owner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tf_sparse

WIDTH, SHARDS, BATCH, PROJECTED = 4, 2, 8, 5
SIZES = {"items": 31, "hours": 6, "users": 24}
RULES = {"min_count": 2, "ttl": 1, "eviction": "lru", "ttl_unit": "periods"}
# With Adam, a row has two more of state.
ROW_BYTES = 3 * 4 * WIDTH


def build(strategy=None, **options):
    """Each table has two features, so ids repeat within a feature, across them and the replicas."""
    tables = {
        "items": tf_sparse.Table(SIZES["items"], WIDTH, num_shards=SHARDS),
        "hours": tf_sparse.Table(SIZES["hours"], WIDTH, sharding="replicated"),
        "users": tf_sparse.DynamicTable(SIZES["users"], WIDTH, num_shards=SHARDS, **RULES),
    }
    with (strategy or tf.distribute.get_strategy()).scope():
        features = {f"{table}{number}": table for table in tables for number in (1, 2)}
        layer = tf_sparse.DistEmbeddingCollection(tables, features, output="concat")
        ids = keras.Input((len(features),), dtype="int64")
        model = keras.Model(ids, keras.ops.sum(layer(ids), 1))
        model.compile(tf_sparse.SparseAdam(0.1, **options), "mse")
    return model, layer


def batches(day, count):
    """Returns [count, BATCH, features] ids. Few of a day's users come again on the next."""
    ids = np.random.default_rng(day).zipf(1.3, [count, BATCH, 3, 2]) % [[31], [6], [20]]
    ids[:, :, 2] = (ids[:, :, 2] + 15 * day) * -(7**20)
    return ids.reshape(count, BATCH, -1)


def dataset(ids):
    return tf.data.Dataset.from_tensor_slices((ids, np.ones(ids.shape[:2], "float32")))


class Dictionary:
    """Follows the same batches."""

    def __init__(self, copies=1):
        self.users = Reference([SIZES["users"] // SHARDS] * SHARDS, **RULES)
        self.copies = copies

    def figures_after(self, ids, layer):
        """Trains on some batches, and returns what a monitor should say of those."""
        self.updates_with = {name: collections.Counter() for name in ("items", "hours")}
        by_shard, unknown = collections.defaultdict(collections.Counter), 0
        for batch in ids:
            items, hours, users = (batch[:, 2 * i : 2 * i + 2].ravel().tolist() for i in range(3))
            unknown += sum(key not in self.users.held for key in users)
            self.users.update(users)
            by_shard["users"].update(owner(key, SHARDS) for key in set(users))
            by_shard["items"].update(item % SHARDS for item in set(items))
            by_shard["hours"][0] += len(set(hours))
            self.updates_with["items"].update(set(items))
            self.updates_with["hours"].update(set(hours))
        stats = self.users.stats()
        del stats["periods"]
        held = collections.Counter(owner(key, SHARDS) for key in self.users.held)
        figures = {f"users/{name}": value for name, value in stats.items()} | {
            "users/fill": stats["held"] / SIZES["users"],
            "users/unknown_share": unknown / (2 * BATCH * len(ids)),
            "users/held_imbalance": max(held.values()) * SHARDS / held.total(),
        }
        for name, counts in by_shard.items():
            known = sorted(self.users.held) if name == "users" else range(SIZES[name])
            norms = [math.hypot(*row) for row in layer.get_rows(name, list(known)).tolist()]
            figures |= {
                f"{name}/distinct_ids": counts.total() / len(ids),
                f"{name}/bytes": len(known) * ROW_BYTES * (self.copies if name == "hours" else 1),
                f"{name}/norm_mean": sum(norms) / len(norms),
                f"{name}/norm_max": max(norms),
            }
            if name != "hours":
                figures[f"{name}/traffic_imbalance"] = (
                    max(counts.values()) * SHARDS / counts.total()
                )
        return figures

    def most_frequent(self, name):
        counts = self.updates_with.get(name) or {k: n for k, (_, n) in self.users.held.items()}
        return sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))[:PROJECTED]


def events_in(folder):
    """Returns the figures by step, as TensorBoard reads them."""
    events, by_step = EventAccumulator(str(folder / "tables")).Reload(), {}
    for tag in events.Tags()["scalars"]:
        for event in events.Scalars(tag):
            assert tag not in by_step.setdefault(event.step, {}), "It was written twice."
            by_step[event.step][tag] = event.value
    return by_step


def projected(folder):
    """Returns each table's labels, counts and rows."""
    found, run = {}, folder / "tables"
    fields = (run / "projector_config.pbtxt").read_text().split('"')[1::2]
    for name, rows, labels in zip(*[iter(fields)] * 3, strict=True):
        with (run / labels).open(newline="") as file:
            _, *cells = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        found[name] = cells, np.loadtxt(run / rows, np.float32, ndmin=2)
    return found


def check_days(layer, fit, folder, make_batches=batches, copies=1, is_chief=True):
    """Runs `fit(ids, monitor)` for three days, and holds every figure to the dictionary."""
    dictionary, expected, steps = Dictionary(copies), {}, 0
    for day in range(3):
        ids = make_batches(day, 6)
        monitor = tf_sparse.callbacks.TableMonitor(folder, projector=PROJECTED)
        logs = {name: value for name, (value,) in fit(ids, monitor).history.items() if "/" in name}
        expected[steps := steps + len(ids)] = dictionary.figures_after(ids, layer)
        assert logs == pytest.approx(expected[steps], rel=1e-12)
        for name in SIZES if day == 2 else []:
            best = dictionary.most_frequent(name)
            rows = layer.get_rows(name, [key for key, _ in best])
            if is_chief:
                cells, written = projected(folder)[name]
                assert [tuple(map(int, pair)) for pair in cells] == best
                np.testing.assert_array_equal(written, rows)
        assert layer.next_period("users") == dictionary.users.next_period()
        some = [*sorted(dictionary.users.held)[:2], *sorted(dictionary.users.waiting)[:1], 1]
        assert layer.reset_rows("users", some) == dictionary.users.drop(some)
    assert dictionary.users.tallies["expired"]
    if is_chief:
        assert events_in(folder) == {step: pytest.approx(x) for step, x in expected.items()}
    else:
        assert not folder.exists()
    return dictionary
