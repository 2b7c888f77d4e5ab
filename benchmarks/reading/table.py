"""The work that takes a table's memory.

It runs in other processes, because the peak memory of a command begins at that of its parent.
"""

from pathlib import Path

import numpy as np


def rows_of(ids: np.ndarray, width: int) -> np.ndarray:
    """Returns rows that tell their ids apart, so that a file can be checked without the model."""
    return (ids[:, None] % 1_000_003 + np.arange(width) / 8).astype(np.float32)


def save(kind: str, count: int, width: int, shards: int, folder: Path) -> None:
    """Saves a model with one table, which has the ids from 0 on."""
    import keras  # here, so that the parent does not import TensorFlow

    import tf_sparse

    make = tf_sparse.DistEmbedding if kind == "fixed" else tf_sparse.DynamicEmbedding
    capacity = count if kind == "fixed" else 2 * count
    layer = make(capacity, width, "zeros", num_shards=shards, name="users")
    inputs = keras.Input((), dtype="int64")
    model = keras.Model(inputs, layer(inputs))
    for ids in np.array_split(np.arange(count), -(-count * width // 2**24)):
        layer.set_rows(ids, rows_of(ids, width))
    tf_sparse.save_checkpoint(model, folder, verbose=False)


def check(path: Path, count: int, width: int) -> None:
    """Compares every row of a dump with what was saved."""
    if path.suffix == ".npy":
        ids, rows = np.arange(count), np.load(path, mmap_mode="r")
    elif path.suffix == ".npz":
        ids, rows = (np.load(path)[name] for name in ("ids", "rows"))
    else:
        table = np.loadtxt(path, skiprows=1)
        ids, rows = table[:, 0].astype(np.int64), table[:, 1:].astype(np.float32)
    assert np.array_equal(np.sort(ids), np.arange(count)) and rows.shape == (count, width)
    for start in range(0, count, 2**14):
        part = slice(start, start + 2**14)
        assert np.array_equal(rows[part], rows_of(ids[part], width))
