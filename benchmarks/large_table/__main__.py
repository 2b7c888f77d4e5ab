"""Builds a large table with its optimizer, reports the peak memory, and updates the last row.

`--rows 34000000 --optimizer sgd` makes more than 2^31 elements, and needs 9 GiB.
"""

import argparse
import time

import keras
import numpy as np

import tf_sparse
from benchmarks.common import memory

WIDTH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2 * memory.GIB // (4 * WIDTH))
    parser.add_argument("--shards", type=int, default=1)
    parser.add_argument("--optimizer", choices=["adam", "sgd"], default="adam")
    arguments = parser.parse_args()
    adam = arguments.optimizer == "adam"

    keras.ops.zeros(1)  # starts the runtime
    bare, start = memory.resident(), time.perf_counter()
    ids = keras.Input((), dtype="int64")
    layer = tf_sparse.DistEmbedding(arguments.rows, WIDTH, num_shards=arguments.shards)
    model = keras.Model(ids, keras.ops.sum(layer(ids), axis=1))
    model.compile(tf_sparse.SparseAdam(0.5) if adam else tf_sparse.SparseSGD(0.5), "mae")
    model.optimizer.build(model.trainable_weights)
    seconds = time.perf_counter() - start

    # The gradient of each element of the last row is -1, so either rule adds the learning rate.
    last, watched = arguments.rows - 1, [0, arguments.rows - 2]
    before = layer([last, *watched]).numpy()
    model.train_on_batch(np.array([last, last]), np.array([100.0, 100.0]))
    change = layer([last, *watched]).numpy() - before
    np.testing.assert_allclose(change[0], 0.5, atol=1e-5)
    np.testing.assert_array_equal(change[1:], 0)

    size, added = arguments.rows * WIDTH * 4 * (3 if adam else 1), memory.peak() - bare
    print(
        f"{arguments.rows * WIDTH:,} elements; table and state {size / memory.GIB:.2f} GiB, "
        f"built in {seconds:.1f} s"
    )
    print(f"peak above the bare process: {added / memory.GIB:.2f} GiB, {added / size:.3f}x")
    print("the last row was updated correctly")


if __name__ == "__main__":
    main()
