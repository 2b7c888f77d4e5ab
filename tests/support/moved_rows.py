"""Rows that enter a table from a file and leave it again. They must do so under any strategy."""

import numpy as np

import tf_sparse

ROWS = np.arange(60, dtype=np.float32).reshape(20, 3)
IDS = {
    "sharded": list(range(20)),
    "replicated": list(range(20)),
    "keys": list(range(-7, 13)),
    "words": [f"word {number}".encode() for number in range(20)],
}


def collection():
    """Its dynamic tables are just large enough, so their shards' limits have to move."""
    tables = {
        "sharded": tf_sparse.Table(20, 3, sharding="rows"),
        "replicated": tf_sparse.Table(20, 3, sharding="replicated"),
        "keys": tf_sparse.DynamicTable(20, 3, sharding="rows"),
        "words": tf_sparse.DynamicTable(20, 3, sharding="rows", keep_strings=True),
    }
    layer = tf_sparse.DistEmbeddingCollection(tables)
    layer.build(None)
    return layer


def write_files(folder):
    for name, ids in IDS.items():
        np.savez(folder / f"{name}.npz", ids=ids, rows=ROWS)


def move(layer, folder):
    for name, ids in IDS.items():
        assert layer.import_rows(name, folder / f"{name}.npz") == 20
        np.testing.assert_array_equal(layer.get_rows(name, ids), ROWS)
        assert layer.export_rows(name, folder / f"{name}-again.npz") == 20


def assert_moved(folder):
    for name, ids in IDS.items():
        file = np.load(folder / f"{name}-again.npz")
        found = zip(file["ids"].tolist(), file["rows"].tolist(), strict=True)
        assert sorted(found) == sorted(zip(ids, ROWS.tolist(), strict=True))
