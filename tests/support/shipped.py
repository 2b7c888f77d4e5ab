"""Small models with updatable exports, and their servers."""

import exported
import keras
import numpy as np
from session import Session

import tf_sparse


def server_of(model, folder, **options):
    tf_sparse.export(model, folder / "export", updatable=True, **options)
    return Session(folder / "export")


def around(*layers, name=None):
    """Returns a model that passes its input, `id`, through the layers."""
    ids = outputs = keras.Input((), dtype="int64", name="id")
    for layer in layers:
        outputs = layer(outputs)
    model = keras.Model(ids, outputs, name=name)
    model.compile(tf_sparse.SparseSGD(1.0), "mse")
    return model


def rows_of(server, ids):
    return exported.predict(server, {"id": np.int64(ids)})["output_0"]


def train(model, day):
    """Takes the steps of `exported.train`, without the cost of `fit`."""
    for start in (0, 16, 32):
        part = slice(start, start + 16)
        model.train_on_batch(*keras.tree.map_structure(lambda x: x[part], exported.examples(day)))  # noqa: B023


def holds(folder, value):
    """Whether any file in a folder has the bytes of a NumPy value."""
    return any(value.tobytes() in file.read_bytes() for file in folder.rglob("*") if file.is_file())
