"""Times requests to each kind of export, in turns with a stock Keras export of the same model."""

import dataclasses
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_sparse
from benchmarks.serving.model import IDS_AN_EXAMPLE, WORKLOAD, around

ROUNDS, REQUESTS_A_TURN = 40, 100
EXPORTS: dict[str, dict[str, Any]] = {
    "float32": {},
    "bfloat16": {"table_dtype": "bfloat16"},
    "int8": {"table_dtype": "int8"},
    "int4": {"table_dtype": "int4"},
    "int8, updatable": {"table_dtype": "int8", "updatable": True},
}


def load_all(folder: Path) -> dict[str, Any]:
    shape = WORKLOAD.rows, WORKLOAD.width
    around(keras.layers.Embedding(*shape)).export(folder / "stock", verbose=False)
    model = around(tf_sparse.DistEmbedding(*shape, num_shards=4, track_changes=True))
    for name, options in EXPORTS.items():
        tf_sparse.export(model, folder / name, **options)
    return {name: tf.saved_model.load(folder / name) for name in ("stock", *EXPORTS)}


def compare(servers: dict[str, Any], examples: int) -> None:
    """Each request has new ids, and every export gets the same ones."""
    count = ROUNDS * REQUESTS_A_TURN * examples * IDS_AN_EXAMPLE
    ids = np.concatenate(dataclasses.replace(WORKLOAD, ids=count // 10).id_batches())[:count]
    times: dict[str, list[float]] = {name: [] for name in servers}
    for batches in ids.reshape(ROUNDS, REQUESTS_A_TURN, examples, IDS_AN_EXAMPLE):
        requests = list(map(tf.constant, batches))
        for name, server in servers.items():
            serve = server.signatures["serving_default"]
            for request in requests:
                start = time.perf_counter()
                serve(ids=request)
                times[name].append(1000 * (time.perf_counter() - start))
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    cells = (f"{name} {ms:.3f} ms ({ms / medians['stock']:.2f}x)" for name, ms in medians.items())
    print(f"{examples} examples: {'; '.join(cells)}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        servers = load_all(Path(directory))
    for examples in (1, 512):
        compare(servers, examples)


if __name__ == "__main__":
    main()
