"""Models to export, and ways to run their exports."""

import contextlib
import pickle
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from helpers import run_python
from session import Session

import tf_sparse
from tf_sparse import DistEmbedding, DynamicEmbedding, DynamicTable, Feature, Table

ROWS = 50
KEYS = np.array([0, -1, 2**63 - 1, -(2**63), *(np.arange(1, 397) * 3**30)])


def predict(server, inputs, signature="predict"):
    """Calls a signature of a `Session`, or of a model that Python has loaded."""
    if isinstance(server, Session):
        return server.run(signature, inputs)
    outputs = server.signatures[signature](**{k: tf.constant(v) for k, v in inputs.items()})
    return {name: output.numpy() for name, output in outputs.items()}


def update(server, path):
    with np.load(path) as entries:
        answer = predict(server, entries, "update")
    return bool(answer["applied"]), int(answer["number"])


def without_the_plugin(folder, jobs):
    """Each job is an export, its change files, and inputs for `predict`. Returns their outputs."""
    (folder / "jobs").write_bytes(pickle.dumps(jobs))
    run_python(Path(__file__).parents[1] / "programs/plain_server.py", folder / "jobs")
    return pickle.loads((folder / "jobs").read_bytes())


def changing(strategy=None, shards=None):
    """Has every kind of weight that a change file holds. Files in fixtures/formats depend on it."""

    def start(seed):
        return keras.initializers.RandomNormal(0, 0.5, seed)

    sharding = {} if shards is None else {"num_shards": shards}
    with strategy.scope() if strategy else contextlib.nullcontext():
        inputs = {name: keras.Input((), dtype="int64", name=name) for name in ("id", "key")}
        ids, keys = inputs.values()
        tables = {
            "a": Table(ROWS, 12, start(1), track_changes=True, **sharding),
            "whole": Table(ROWS, 12, start(2), **sharding),
            "b": Table(ROWS + 1, 12, start(3), track_changes=True, **sharding),
            "expiring": DynamicTable(200, 12, start(4), ttl=5, min_count=2, **sharding),
        }
        features = {"a": "a", "whole": "whole", "b": Feature("b", "mean"), "expiring": "expiring"}
        many = tf_sparse.DistEmbeddingCollection(tables, features, name="many")
        outputs = many({"a": ids, "whole": ids, "b": ids[:, None], "expiring": keys})
        half = {"table_dtype": "bfloat16", "track_changes": True, **sharding}
        outputs["half"] = DistEmbedding(ROWS, 13, start(5), name="half", **half)(ids)
        outputs["full"] = DynamicEmbedding(48, 11, start(6), name="full", **sharding)(keys)
        joined = keras.layers.Concatenate()(list(outputs.values()))
        joined = keras.layers.BatchNormalization(name="norm")(joined)
        outputs["score"] = keras.layers.Dense(1, kernel_initializer=start(7), name="head")(joined)
        model = keras.Model(inputs, outputs)
        model.compile(tf_sparse.SparseAdagrad(0.1), {"score": "mse"})
    return model


def examples(day):
    """Keys drift from day to day, so that some are new, some expire and some are evicted."""
    random = np.random.default_rng(day)
    keys = KEYS[(20 * day + random.integers(30, size=48)) % len(KEYS)]
    inputs = {"id": (3 * day + random.integers(5, size=48)) % ROWS, "key": keys}
    return inputs, {"score": random.normal(size=(48, 1)).astype("float32")}


def train(model, day):
    model.fit(*examples(day), 16, verbose=0, shuffle=False)


EVERY_ID = {"id": np.arange(len(KEYS)) % ROWS, "key": KEYS}


def ship_for_two_days(model, folder, train=train):
    """Every worker calls this. `assert_shipped` checks what it leaves in the folder."""
    train(model, 0)
    tf_sparse.export(model, folder / "first", table_dtype="int8", updatable=True)
    for day in (1, 2):
        train(model, day)
        assert tf_sparse.export_changes(model, folder / f"{day}.npz") == day
    tf_sparse.save_checkpoint(model, folder / "checkpoint")


def assert_shipped(folder):
    """A lone process goes on from the checkpoint, and the server must end as a fresh export."""
    model, server = changing(), Session(folder / "first")
    tf_sparse.load_checkpoint(model, folder / "checkpoint")
    tf_sparse.export_changes(model, folder / "3.npz")
    assert not any(ids.size for name, ids in np.load(folder / "3.npz").items() if "_ids" in name)
    assert [update(server, folder / f"{day}.npz")[0] for day in (1, 2, 3)] == [True] * 3
    assert_as_fresh(server, model, folder, "int8")


def assert_as_fresh(server, model, folder, table_dtype):
    tf_sparse.export(model, folder / "fresh", table_dtype=table_dtype)
    fresh = Session(folder / "fresh")
    np.testing.assert_equal(predict(server, EVERY_ID), predict(fresh, EVERY_ID))
