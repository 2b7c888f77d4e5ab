"""Trains a retrieval model on MovieLens's raw ids, and serves each user's best movies.

A user is described by their id and by the movies that they rated just before. One dynamic table
serves both that history and the candidates. Each user's latest ratings are held out. At the end a
new movie comes out, and a change file brings it to the running server, which then recommends it.
"""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from ratings import Ratings, load
from shipping import Server
from text_files import TextError

import tf_sparse

WIDTH, BATCH, NEGATIVES, HISTORY, TOP = 64, 512, 512, 20, 100
HELD_OUT = 0.1  # of each user's ratings


class Examples(NamedTuple):
    queries: dict[str, Any]  # "user", and the ragged "history"
    movies: np.ndarray


def split(ratings: Ratings) -> tuple[Examples, Examples]:
    """Takes ratings in order of time, and returns those to train on and those to test on."""
    ratings = ratings.take(np.argsort(ratings.users, kind="stable"))
    _, firsts, counts = np.unique(ratings.users, return_index=True, return_counts=True)
    first, count, places = *np.repeat([firsts, counts], counts, 1), np.arange(counts.sum())
    history = tf.gather(
        ratings.movies, tf.ragged.range(np.maximum(first, places - HISTORY), places)
    )
    is_late = places - first >= (1 - HELD_OUT) * count
    train, test = (
        Examples(
            {"user": ratings.users[chosen], "history": tf.gather(history, chosen)},
            ratings.movies[chosen],
        )
        for chosen in (places[~is_late], places[is_late])
    )
    return train, test


class Recommender(keras.Model):
    """Answers a query with the best movies that are not in its history. Trains on its vector."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = tf_sparse.DistEmbeddingCollection(
            tables={
                "users": tf_sparse.DynamicTable(1_000_000, WIDTH, learning_rate_scale=0.2),
                "movies": tf_sparse.DynamicTable(1_000_000, WIDTH),
            },
            features={"user": "users", "history": tf_sparse.Feature("movies", combiner="sqrtn")},
        )

    def call(self, query: dict[str, Any], training: bool = False) -> tf.Tensor:
        found = self.tables(query)
        vectors = found["user"] + found["history"]
        if training:
            return vectors
        return self.tables.top_k("movies", vectors, TOP, exclude=query["history"])[0]

    def compute_loss(self, x: Any, y: tf.Tensor, y_pred: tf.Tensor, *_: Any, **__: Any) -> Any:
        losses = tf_sparse.sampled_softmax_loss(
            self.tables, y_pred, y, NEGATIVES, power=0.5, table="movies"
        )
        return tf.reduce_mean(losses)


def fit(model: Recommender, examples: Examples, epochs: int, verbose: int = 2) -> None:
    data = tf.data.Dataset.from_tensor_slices(tuple(examples)).shuffle(100_000).ragged_batch(BATCH)
    model.fit(data, epochs=epochs, verbose=verbose, shuffle=False)


def recommended(server: Server, queries: dict[str, Any]) -> np.ndarray:
    """Returns the server's movies for each query."""
    found = []
    for batch in tf.data.Dataset.from_tensor_slices(queries).ragged_batch(BATCH):
        history = batch["history"]
        parts = {"history_values": history.values, "history_row_splits": history.row_splits}
        found.append(server.predict({"user": batch["user"], **parts}))
    return np.concatenate(found)


def most_popular(train: Examples, queries: dict[str, Any]) -> list[list[int]]:
    """Returns for each query the most often rated movies that are not in its history."""
    movies, counts = np.unique(train.movies, return_counts=True)
    best = movies[np.argsort(-counts, kind="stable")[: TOP + HISTORY]].tolist()
    return [[m for m in best if m not in seen][:TOP] for seen in queries["history"].to_list()]


def recall(found: Any, movies: np.ndarray) -> float:
    """Returns the share of the movies that are in their row of `found`."""
    return float(np.mean([movie in row for row, movie in zip(found, movies, strict=True)]))


def release_a_sequel(model: Recommender, server: Server, later: Examples, sequel: int) -> None:
    """Trains on later ratings, in which whoever has just seen the latest hit rates its sequel."""
    history = later.queries["history"]
    movies, counts = np.unique(history.values, return_counts=True)
    is_fan = tf.reduce_any(history == movies[counts.argmax()], 1).numpy()

    def report(when: str) -> None:
        is_offered = np.any(recommended(server, later.queries)[:, :10] == sequel, 1)
        fans, everyone = is_offered[is_fan].mean(), is_offered.mean()
        print(
            f"{when}, the sequel is in the top 10 for {fans:.0%} of fans and {everyone:.0%} of all."
        )

    report("Before it comes out")
    fit(model, later._replace(movies=np.where(is_fan, sequel, later.movies)), 3, verbose=0)
    report(f"After a change file of {server.ship(model) / 1000:,.0f} kB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "ratings",
        nargs="?",
        type=Path,
        help="a MovieLens file with times (default: a sample of 100,004)",
    )
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("retrieval_output"))
    arguments = parser.parse_args()
    try:
        ratings = load(arguments.ratings, by_time=True)
    except TextError as error:
        sys.exit(str(error))
    train, test = split(ratings)
    if not len(test.movies):
        sys.exit(f"No user has {1 / HELD_OUT:.0f} ratings, so there are none to test on.")

    keras.utils.set_random_seed(0)
    model = Recommender()
    model({"user": test.queries["user"][:1], "history": test.queries["history"][:1]})
    model.compile(tf_sparse.SparseAdam(0.005, bias_correction="per_row"), steps_per_execution=20)
    fit(model, train, arguments.epochs)

    specs = {"user": tf.TensorSpec([None], tf.int64)}
    specs["history"] = tf.RaggedTensorSpec([None, None], tf.int64)
    with contextlib.closing(Server(arguments.output, input_signature=[specs])) as server:
        server.ship(model)
        served = recall(recommended(server, test.queries), test.movies)
        popular = recall(most_popular(train, test.queries), test.movies)
        print(
            f"Recall at {TOP} of the server: {served:.3f} (the most popular movies: {popular:.3f})"
        )
        release_a_sequel(model, server, test, int(ratings.movies.max()) + 1)


if __name__ == "__main__":
    main()
