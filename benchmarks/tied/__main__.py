"""Times a whole `fit` step with a tied output beside stock Keras's, in turns. Needs 3 GiB."""

import argparse
import statistics
import time

import keras
import numpy as np
import tensorflow as tf

import tf_sparse
from benchmarks.common.contender import REST_SECONDS

ROWS, WIDTH = 50_000, 128
# Each has 1,024 positions.
SHAPES = {"one logit row an example": (1024,), "32 sequences of 32": (32, 32)}


def compiled(table: keras.Layer, optimizer: keras.Optimizer, shape: tuple[int, ...]) -> keras.Model:
    ids = keras.Input(shape[1:], dtype="int64")
    hidden = keras.layers.Dense(WIDTH)(table(ids))
    model = keras.Model(ids, table(hidden, reverse=True))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def dataset(shape: tuple[int, ...], steps: int) -> tf.data.Dataset:
    """With autotuning, closing an iterator can block for seconds."""
    ids, labels = np.random.default_rng(0).zipf(1.1, (2, steps, *shape)) % ROWS
    options = tf.data.Options()
    options.autotune.enabled = False
    return tf.data.Dataset.from_tensor_slices((ids, labels)).with_options(options)


def milliseconds(model: keras.Model, data: tf.data.Dataset) -> float:
    """Returns the mean time of a step in one epoch."""
    time.sleep(REST_SECONDS)
    start = time.perf_counter()
    model.fit(data, shuffle=False, verbose=0)
    return 1000 * (time.perf_counter() - start) / len(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=3, help="in each turn")
    arguments = parser.parse_args()
    print(f"Median milliseconds a step, at {ROWS:,} x {WIDTH}.\n")
    print("| batch | ReversibleEmbedding, Adam | DistEmbedding, SparseAdam | stock / ours |")
    print("|" + " --- |" * 4)
    for name, shape in SHAPES.items():
        data = dataset(shape, arguments.steps)
        models = [
            compiled(keras.layers.ReversibleEmbedding(ROWS, WIDTH), keras.optimizers.Adam(), shape),
            compiled(tf_sparse.DistEmbedding(ROWS, WIDTH), tf_sparse.SparseAdam(), shape),
        ]
        rounds = [[milliseconds(m, data) for m in models] for _ in range(1 + arguments.rounds)]
        stock, ours = map(statistics.median, zip(*rounds[1:], strict=True))  # the first traces
        print(f"| {name} | {stock:.0f} | {ours:.0f} | {stock / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
