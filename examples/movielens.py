"""Trains a factorisation model on MovieLens ratings, exports it, and serves it from the export."""

import argparse
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import ratings
import tensorflow as tf
from ratings import Ratings
from text_files import TextError

import tf_sparse

WIDTH = 64
BATCH = 512
LEARNING_RATE = 0.05
# Each example pulls its user's and its movie's vector towards zero with this weight.
SHRINKAGE = 0.08
MIN_RATINGS = 20


def build_model(
    users: int, movies: int, mean: float, embedding: Any = tf_sparse.DistEmbedding
) -> keras.Model:
    """rating = mean + user's bias + movie's bias + user's vector . movie's vector"""
    inputs, vectors, biases = {}, [], []
    for name, rows in (("user", users), ("movie", movies)):
        ids = inputs[name] = keras.Input((), dtype="int64", name=name)
        shrink = keras.regularizers.L2(SHRINKAGE)
        vectors.append(
            embedding(rows, WIDTH, activity_regularizer=shrink, name=f"{name}_vector")(ids)
        )
        biases.append(embedding(rows, 1, "zeros", name=f"{name}_bias")(ids))
    return keras.Model(inputs, keras.layers.Dot(axes=1)(vectors) + biases[0] + biases[1] + mean)


def compile_model(model: keras.Model, optimizer: Any = tf_sparse.SparseAdagrad) -> None:
    rmse = keras.metrics.RootMeanSquaredError("rmse")
    model.compile(
        optimizer(LEARNING_RATE, initial_accumulator_value=1e-5, epsilon=1e-10),
        "mse",
        metrics=[rmse],
    )


def features(data: Ratings) -> dict[str, np.ndarray]:
    return {"user": data.users, "movie": data.movies}


def split(data: Ratings) -> tuple[Ratings, Ratings]:
    """Nine tenths to train on and one to test on, at random."""
    order = np.random.default_rng(0).permutation(len(data.stars))
    return data.take(order[len(order) // 10 :]), data.take(order[: len(order) // 10])


def shape_of(data: Ratings, train: Ratings) -> tuple[int, int, float]:
    """The arguments of `build_model`."""
    return int(data.users.max()) + 1, int(data.movies.max()) + 1, float(train.stars.mean())


def report(predicted: np.ndarray, test: Ratings, output: Path) -> None:
    print(f"Test RMSE: {rmse(predicted, test):.4f}")
    print(f"The checkpoint and the export are in {output}")


def rmse(predicted: np.ndarray, data: Ratings) -> float:
    return float(np.sqrt(np.mean((np.ravel(predicted) - data.stars) ** 2)))


def bias_only_rmse(train: Ratings, test: Ratings, users: int, movies: int) -> float:
    """Mean plus a damped bias for each user and movie, fitted by alternating least squares."""
    mean, damping = train.stars.mean(), 5.0
    user_bias, movie_bias = np.zeros(users), np.zeros(movies)
    for _ in range(15):
        for bias, ids, other, other_ids in (
            (movie_bias, train.movies, user_bias, train.users),
            (user_bias, train.users, movie_bias, train.movies),
        ):
            residual = np.bincount(ids, train.stars - mean - other[other_ids], len(bias))
            bias[:] = residual / (np.bincount(ids, minlength=len(bias)) + damping)
    return rmse(mean + user_bias[test.users] + movie_bias[test.movies], test)


def step_milliseconds(models: list[keras.Model], train: Ratings) -> list[float]:
    """Each model's median training step, taking turns on the same batches."""
    random = np.random.default_rng(0)
    times: list[list[float]] = [[] for _ in models]
    for _ in range(30):
        batch = train.take(random.integers(len(train.stars), size=BATCH))
        for model, samples in zip(models, times, strict=True):
            start = time.perf_counter()
            model.train_on_batch(features(batch), batch.stars)
            samples.append(time.perf_counter() - start)
    return [1000 * statistics.median(samples) for samples in times]


def new_figure(width: float, height: float) -> Any:
    """Returns None without matplotlib."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print('For a plot, install matplotlib: pip install ".[examples]"')
        return None
    return Figure(figsize=(width, height), layout="tight")


def plot(history: dict[str, list[float]], baseline: float, path: Path) -> None:
    if (figure := new_figure(6, 4)) is None:
        return
    axes = figure.subplots()
    epochs = range(1, len(history["rmse"]) + 1)
    axes.plot(epochs, history["rmse"], marker=".", label="training")
    axes.plot(epochs, history["val_rmse"], marker=".", label="test")
    axes.axhline(baseline, color="grey", linestyle="--", label="bias-only baseline, test")
    axes.set(xlabel="epoch", ylabel="RMSE (stars)", title="Factorisation of MovieLens ratings")
    axes.legend()
    figure.savefig(path, dpi=120)
    print(f"Learning curve: {path}")


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "ratings",
        nargs="?",
        type=Path,
        help="ratings.csv, ratings.dat or u.data (default: a sample)",
    )
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument(
        "--output", type=Path, default=Path("movielens_output"), help="folder for the results"
    )
    return parser


def load(arguments: argparse.Namespace, by_time: bool = False) -> Ratings:
    if arguments.epochs < 1:
        sys.exit("--epochs must be at least 1.")
    try:
        data = ratings.load(arguments.ratings, by_time)
    except TextError as error:
        sys.exit(str(error))
    if len(data.stars) < MIN_RATINGS:
        sys.exit(
            f"{arguments.ratings} has {len(data.stars)} ratings; at least {MIN_RATINGS} are needed."
        )
    return data


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--table-dtype", choices=["float32", "float16", "bfloat16"])
    arguments = options.parse_args()
    data = load(arguments)
    train, test = split(data)
    users, movies, _ = shape = shape_of(data, train)
    print(f"{len(data.stars):,} ratings; tables of {users:,} users and {movies:,} movies")
    arguments.output.mkdir(parents=True, exist_ok=True)

    keras.utils.set_random_seed(0)
    model = build_model(*shape, partial(tf_sparse.DistEmbedding, table_dtype=arguments.table_dtype))
    compile_model(model)
    history = model.fit(
        features(train),
        train.stars,
        BATCH,
        arguments.epochs,
        validation_data=(features(test), test.stars),
    ).history
    predicted = model.predict(features(test), BATCH, verbose=0)
    baseline = bias_only_rmse(train, test, users, movies)
    print(f"\nTest RMSE: {rmse(predicted, test):.4f} (bias-only baseline: {baseline:.4f})")
    plot(history, baseline, arguments.output / "learning_curve.png")

    serving = arguments.output / "serving"
    tf_sparse.export(model, serving)
    reloaded = tf.saved_model.load(str(serving))
    served = reloaded.serve(features(test)).numpy()
    np.testing.assert_allclose(served, predicted, atol=1e-5)
    print(f"Exported to {serving}; reloaded, its test RMSE is {rmse(served, test):.4f}")
    for dtype in ("int8", "int4"):
        folder = arguments.output / f"serving_{dtype}"
        tables = tf_sparse.export(model, folder, table_dtype=dtype).tables.values()
        reloaded = tf.saved_model.load(str(folder))
        error = rmse(reloaded.serve(features(test)), test)
        size = sum(table.bytes for table in tables)
        print(f"In {dtype}, the tables take {size / 1e6:.1f} MB and the RMSE is {error:.4f}")

    stock = build_model(*shape, embedding=keras.layers.Embedding)
    compile_model(stock, keras.optimizers.Adagrad)
    ours, theirs = step_milliseconds([model, stock], train)
    print(f"Step time: {ours:.1f} ms (stock Keras: {theirs:.1f} ms, {theirs / ours:.1f}x as long)")


if __name__ == "__main__":
    main()
