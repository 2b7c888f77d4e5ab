"""Trains a DLRM click model on the raw categories of a Criteo file, or on generated clicks."""

import argparse
import statistics
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import clicks
import keras
import numpy as np
import tensorflow as tf
from clicks import CATEGORIES, COUNTS, Clicks
from text_files import TextError

import tf_sparse

BOTTOM, TOP = (512, 256), (512, 256)
LEARNING_RATE = 0.02
GENERATED_EXAMPLES = 200_000
MIN_EXAMPLES = 20
NAMES = [f"C{index + 1}" for index in range(CATEGORIES)]
CAPACITY = 10_000_000  # of each table; only the categories that it holds take memory
# Until training has met a category this often, it has no row and reads zeros.
MIN_OCCURRENCES = 3


def tables_of(width: int) -> tf_sparse.DistEmbeddingCollection:
    """Returns tables that take a matrix of the file's categories. An empty one reads zeros."""
    table = tf_sparse.DynamicTable(
        CAPACITY, width, min_count=MIN_OCCURRENCES, combiner="sum", mask_zero=True
    )
    return tf_sparse.DistEmbeddingCollection(
        dict.fromkeys(NAMES, table), output="stack", name="tables"
    )


class PairProducts(keras.Layer):
    """The dot product of each pair of an example's vectors."""

    def call(self, vectors: tf.Tensor) -> tf.Tensor:
        count = vectors.shape[1]
        pairs = np.flatnonzero(np.tri(count, k=-1))
        # For each cell of the square, its pair's place. The diagonal points past the last.
        places = np.full((count, count), len(pairs))
        places.flat[pairs] = np.arange(len(pairs))
        places = np.minimum(places, places.T)

        # TensorFlow's own gradient takes two products, a scatter and transposes. By symmetry one
        # product does.
        @tf.custom_gradient
        def products(x: tf.Tensor) -> Any:
            def gradient(upstream: tf.Tensor) -> tf.Tensor:
                return tf.gather(tf.pad(upstream, [[0, 0], [0, 1]]), places, axis=1) @ x

            square = tf.reshape(tf.matmul(x, x, transpose_b=True), [-1, count**2])
            return tf.gather(square, pairs, axis=1), gradient

        return products(vectors)


def build_model(ids: Mapping[str, keras.KerasTensor], vectors: keras.KerasTensor) -> keras.Model:
    """The counts become one more vector, and the dot products of all pairs give the logit.

    This is the DLRM of Naumov et al. (2019). `vectors` are the ids' rows: [batch, features, width].
    """
    width = vectors.shape[-1]
    bottom = counts = keras.Input((COUNTS,), name="counts")
    for units in (*BOTTOM, width):
        bottom = keras.layers.Dense(units, "relu")(bottom)
    stacked = keras.ops.concatenate([keras.ops.expand_dims(bottom, 1), vectors], 1)
    top = keras.ops.concatenate([bottom, PairProducts()(stacked)], 1)
    for units in TOP:
        top = keras.layers.Dense(units, "relu")(top)
    return keras.Model({"counts": counts, **ids}, keras.layers.Dense(1)(top))


def features(data: Clicks, examples: slice) -> dict[str, Any]:
    """Keras takes a matrix of strings only as a tensor."""
    counts = np.arcsinh(np.nan_to_num(data.counts[examples]))
    return {"counts": counts, "categories": tf.constant(data.categories[examples])}


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """How often a click outscores an impression without one. Ties count half."""
    others = np.sort(scores[labels == 0])
    below = sum(np.searchsorted(others, scores[labels == 1], side) for side in ("left", "right"))
    return float(np.mean(below) / (2 * len(others)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="tab-separated, or CSV with a header")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--width", type=int, default=16, help="of the tables")
    parser.add_argument(
        "--batch", type=int, help="default: a fiftieth of the examples, up to 1,024"
    )
    parser.add_argument("--examples", type=int, help="how many to generate, or to read at most")
    arguments = parser.parse_args()
    for name in ("epochs", "width", "batch", "examples"):
        if (value := getattr(arguments, name)) is not None and value < 1:
            parser.error(f"--{name} must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.file is None:
        print("No file was given, so these clicks are generated. They say nothing of real ones.")
        data = clicks.generate(arguments.examples or GENERATED_EXAMPLES)
    else:
        try:
            data = clicks.load(arguments.file, arguments.examples or sys.maxsize)
        except TextError as error:
            sys.exit(str(error))
    total = len(data.labels)
    training = total * 4 // 5  # Criteo's files are in order of time, so the test is the future
    if total < MIN_EXAMPLES or len(set(data.labels[training:])) < 2:
        sys.exit(
            f"There are {total} impressions. At least {MIN_EXAMPLES} are needed, and the last "
            "fifth must have some with a click and some without."
        )
    print(f"{total:,} impressions, {data.labels.mean():.1%} clicked")

    keras.utils.set_random_seed(0)
    tables = tables_of(arguments.width)
    categories = keras.Input((CATEGORIES,), dtype="string", name="categories")
    model = build_model({"categories": categories}, tables(categories))
    model.compile(
        tf_sparse.SparseAdagrad(LEARNING_RATE, initial_accumulator_value=1e-4, row_wise=True),
        keras.losses.BinaryCrossentropy(from_logits=True),
    )
    batch, ends = arguments.batch or min(max(total // 50, 1), 1024), [time.perf_counter()]
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
    )
    train = features(data, slice(training))
    model.fit(train, data.labels[:training], batch, arguments.epochs, callbacks=[clock])
    held = [tables.stats(name)["held"] for name in NAMES]
    print(f"The {len(held)} tables hold {min(held):,} to {max(held):,} categories each.")

    scores = model.predict(features(data, slice(training, None)), 4096, verbose=0)
    area = auc(data.labels[training:], scores[:, 0])
    print(f"\nTest AUC: {area:.4f} on the last {total - training:,}")
    speed = min(batch, training) / statistics.median(np.diff(ends))
    print(f"Training: {speed:,.0f} examples a second, in the median step of {batch}")


if __name__ == "__main__":
    main()
